"""Budgets for SRAM and flash, which bound the whole program."""

import re
from itertools import pairwise

import pytest
import torch
from torch import nn, randn

import tosakit
from tests.support import INT, U55, U85, sqnr
from tosa_ref import DType, Op, TargetError
from tosakit import Precision, Target
from tosakit.backends import BuildError
from tosakit.backends.ethos_u import VelaError

M4 = "cortex-m4"


def draws(*shape, count=8):
    return [(randn(shape),) for _ in range(count)]


def compiled(model, data, target, precision=None, min_sqnr="auto", **settings):
    options = {"precision": precision, "min_sqnr": min_sqnr, "nhwc_io": True}
    target = Target.parse(target, **settings)
    return tosakit.compile(model.eval(), data[0], target, calibration=data, **options)


def largest_weights(program):
    """For each layer that has weights, in order."""
    nodes = program.delegates[0].graph().nodes
    return [abs(node.inputs[1].array.astype(int)).max() for node in nodes if node.op == Op.CONV2D]


def least(error, memory):
    return int(re.search(rf"{memory}=(\d+)", str(error.value))[1])


class TwoBranches(nn.Module):
    """Two layers of one size. The second hardly counts."""

    def __init__(self):
        super().__init__()
        self.loud, self.quiet = nn.Linear(256, 256), nn.Linear(256, 256)

    def forward(self, x):
        return self.loud(x) + self.quiet(x).tanh() / 100


@pytest.mark.parametrize("target", [U55, U85, M4, f"{U55}+cortex-m55"])
def test_flash_is_saved_in_the_layer_that_matters_least(target):
    model, data = TwoBranches(), draws(4, 256)
    free = compiled(model, data, target)
    budget = int(free.footprint.flash_bytes * 0.85)
    program = compiled(model, data, target, flash_bytes=budget)
    assert program.footprint.flash_bytes <= budget
    quiet, loud = sorted(largest_weights(program))
    assert loud == 127 and quiet <= 31
    assert list(program.accuracy.narrowed) == ["quiet"]
    x = randn(4, 256)
    assert sqnr(model(x), program(x)) > sqnr(model(x), free(x)) - 1
    assert all(build.verified for build in program.npu or ())


def test_a_larger_budget_is_more_accurate_and_is_used():
    model, data = nn.Sequential(*(nn.Linear(128, 128) for _ in range(6))), draws(8, 128)
    whole = compiled(model, data, U55).footprint.flash_bytes
    x, decibels = randn(8, 128), []
    for budget in (int(whole * share) for share in (0.6, 0.75, 0.9)):
        program = compiled(model, data, U55, min_sqnr=None, flash_bytes=budget)
        assert 0.92 * budget < program.footprint.flash_bytes <= budget
        decibels.append(sqnr(model(x), program(x)))
    assert decibels == sorted(decibels)


def test_a_budget_that_is_met_changes_nothing():
    model, data = TwoBranches(), draws(4, 256)
    free = compiled(model, data, M4)
    sizes = {"sram_bytes": free.footprint.sram_bytes, "flash_bytes": free.footprint.flash_bytes}
    assert compiled(model, data, M4, **sizes).delegates[0].tosa == free.delegates[0].tosa


def test_a_layer_that_precision_names_keeps_its_weights():
    model, data = TwoBranches(), draws(4, 256)
    budget = int(compiled(model, data, U55).footprint.flash_bytes * 0.85)
    program = compiled(model, data, U55, {"quiet": 8}, flash_bytes=budget)
    assert list(program.accuracy.narrowed) == ["loud"]


@pytest.mark.parametrize(("target", "error"), [(U55, VelaError), (M4, BuildError)])
def test_the_least_flash_that_an_error_states_is_enough(target, error):
    model, data = nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 16)), draws(4, 256)
    with pytest.raises(error, match=r"1,000 bytes of flash.*layers are '0'") as caught:
        compiled(model, data, target, flash_bytes=1000)
    enough = least(caught, "flash_bytes")
    program = compiled(model, data, target, min_sqnr=None, flash_bytes=enough)
    assert program.footprint.flash_bytes == enough
    with pytest.raises(error):
        compiled(model, data, target, min_sqnr=None, flash_bytes=enough - 1)


class Pooled(nn.Module):
    """Its one large tensor stays whole while its mean is taken, so that no strips can help."""

    def __init__(self):
        super().__init__()
        self.stem, self.mix, self.head = nn.Conv2d(2, 32, 1), nn.Conv2d(32, 4, 1), nn.Linear(4, 4)

    def forward(self, x):
        large = self.stem(x).relu()
        large = large - large.mean((2, 3), keepdim=True)
        return self.head(self.mix(large).relu().amax((2, 3)))


@pytest.mark.parametrize("target", [U55, M4])
def test_widenings_at_the_peak_are_given_up_and_the_others_kept(target):
    model, data = Pooled(), draws(1, 2, 40, 40)
    plain, wide = (compiled(model, data, target, min_sqnr=goal) for goal in (None, 52))
    budget = int(plain.footprint.sram_bytes * 1.05)
    assert wide.footprint.sram_bytes > budget
    with pytest.raises(tosakit.AccuracyError, match="More room in sram_bytes") as caught:
        compiled(model, data, target, min_sqnr=100, sram_bytes=budget)
    best = caught.value.program
    assert best.footprint.sram_bytes <= budget
    assert "head" in {layer.name for layer in best.accuracy.widened}


@pytest.mark.parametrize("target", [U55, M4])
def test_an_error_names_the_layers_at_the_peak_and_the_least_sram(target):
    model, data = Pooled(), draws(1, 2, 40, 40)
    with pytest.raises(BuildError, match=r"2,000 bytes of SRAM.*peak.*(stem|relu|sub)") as caught:
        compiled(model, data, target, sram_bytes=2000)
    enough = least(caught, "sram_bytes")
    assert compiled(model, data, target, sram_bytes=enough).footprint.sram_bytes <= enough


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(16, 32, 3), nn.Conv2d(32, 32, 3))
        self.register_buffer("mean", torch.zeros(1, 32, 8, 8))

    def forward(self, x):
        self.mean.copy_((self.mean + self.layers(x)) / 2)
        return self.mean.amax((2, 3))


def test_state_counts_so_a_delegate_gets_only_what_is_left():
    model, data = Remembering(), draws(1, 16, 12, 12)
    free = compiled(model, data, U55)
    budget = free.footprint.sram_bytes - 64
    assert free.npu[0].sram_bytes < budget
    program = compiled(model, data, U55, sram_bytes=budget)
    assert program.footprint.sram_bytes <= budget and program.footprint.state_bytes


def test_weights_that_lie_in_sram_are_narrowed_to_fit_it():
    model, data = TwoBranches(), draws(4, 256)
    budget = int(compiled(model, data, U55, memory_mode="Sram_Only").footprint.sram_bytes * 0.85)
    program = compiled(model, data, U55, memory_mode="Sram_Only", sram_bytes=budget)
    assert program.footprint.sram_bytes <= budget and program.accuracy.narrowed


def test_with_operators_on_the_host_the_delegates_are_held_to_the_budget():
    model, data = nn.Sequential(nn.Linear(256, 256), nn.Sigmoid()), draws(4, 256)
    target = Target.ethos_u(U55, flash_bytes=50_000)
    program = tosakit.compile(model.eval(), data[0], target, calibration=data, keep_on_host=["1"])
    assert program.fallbacks and program.npu[0].flash_bytes <= 50_000


def test_a_student_trains_with_the_widths_that_fit():
    model, data = TwoBranches(), draws(4, 256)
    target = Target.cortex_m(M4, flash_bytes=110_000)
    student = tosakit.prepare_qat(model, data[0], target, calibration=data)
    program = tosakit.compile(student.eval(), data[0], target)
    assert program.footprint.flash_bytes <= 110_000 and sorted(largest_weights(program)) == [7, 127]


def test_a_saved_program_keeps_its_budget_and_its_narrowed_layers(tmp_path):
    program = compiled(TwoBranches(), draws(4, 256), M4, flash_bytes=110_000)
    program.save(tmp_path)
    loaded = tosakit.load(tmp_path)
    assert loaded.target.budget == {"flash_bytes": 110_000}
    assert loaded.accuracy.narrowed == {"quiet": 4}
    assert "narrowed: quiet (4-bit weights)" in str(loaded)


@pytest.mark.parametrize("target", [U55, M4])
@pytest.mark.parametrize("size", [0, -1, 1.5, "64K", True])
def test_a_budget_is_a_whole_number(target, size):
    with pytest.raises(TargetError, match="flash_bytes must be a whole number above zero"):
        Target.parse(target, flash_bytes=size)


@pytest.mark.parametrize("bits", [8, 16])
@pytest.mark.parametrize("target", [U55, f"{INT}+int16+int4"])
def test_each_bit_of_a_weight_is_worth_about_six_decibels(target, bits):
    model, data, x = nn.Linear(128, 128), draws(8, 128), randn(8, 128)
    decibels, sizes = [], []
    for weight_bits in (3, 4, 5, 6):
        program = compiled(model, data, target, {"": Precision(bits, weight_bits)}, None)
        assert set(largest_weights(program)) == {2 ** (weight_bits - 1) - 1}
        decibels.append(sqnr(model(x), program(x)))
        sizes += [build.flash_bytes for build in program.npu or ()]
    assert all(3 < finer - coarser < 9 for coarser, finer in pairwise(decibels))
    assert sizes == sorted(set(sizes))


def test_an_npu_takes_narrow_weights_beside_16_bit_activations_in_one_product():
    program = compiled(nn.Linear(64, 64), draws(8, 64), U55, {"": Precision(16, 4)}, None)
    (product,) = (node for node in program.delegates[0].graph().nodes if node.op == Op.CONV2D)
    assert [x.dtype for x in product.inputs[:2]] == [DType.INT16, DType.INT8]


@pytest.mark.parametrize("bits", [2, 9, 4.0, "4"])
def test_other_widths_of_weights_are_refused(bits):
    with pytest.raises(ValueError, match="from 3 to 8 bits"):
        Precision(weight_bits=bits)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.mix = nn.Embedding(1024, 128), nn.Linear(128, 128)

    def forward(self, tokens):
        return nn.functional.linear(self.mix(self.table(tokens)), self.table.weight)


def test_an_output_layer_that_reads_the_embeddings_table_is_not_narrowed():
    model, data = Tied(), [(torch.randint(1024, (1, 8)),) for _ in range(8)]
    budget = compiled(model, data, M4, min_sqnr=None).footprint.flash_bytes - 4096
    assert compiled(model, data, M4, None, None, flash_bytes=budget).accuracy.narrowed == {"mix": 4}
