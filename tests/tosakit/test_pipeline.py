"""Every entry point runs the same passes, and a failure says where it happened."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

import lowering
import tosa_ref
import tosakit
from lowering import registry
from partitioner import partition
from tests.support import FP, INT, INT16, U55, U85, Net, module_of, source_of, sqnr
from tosakit.compiling import claiming, debugging, emitting
from tosakit.testing import ArmTester

aten = torch.ops.aten


def small_cnn():
    def forward(m, x):
        y = m.stem(x)
        return m.head((m.body(y) + y).mean((2, 3)))

    norm = nn.BatchNorm2d(16)
    norm.weight.data.uniform_(0.2, 3)
    return Net(
        forward,
        stem=nn.Sequential(nn.Conv2d(3, 16, 3), norm, nn.ReLU()),
        body=nn.Sequential(nn.Conv2d(16, 16, 3, padding=1, groups=16), nn.Conv2d(16, 16, 1)),
        head=nn.Linear(16, 10),
    )


def images(count):
    return [(torch.randn(1, 3, 12, 12),) for _ in range(count)]


def test_lower_partition_and_compile_write_the_same_file():
    exported = torch.export.export(small_cnn(), *images(1))
    compiled = tosakit.compile(exported).delegates[0].tosa
    assert partition(exported, FP).delegates[0].tosa == compiled
    assert tosa_ref.write(lowering.lower(exported)) == compiled


def test_lower_leaves_out_a_result_that_is_none():
    graph = lowering.lower(torch.export.export(module_of(lambda x: (x + 1, None)), *images(1)))
    assert len(graph.outputs) == 1


@pytest.mark.parametrize("target", [INT, INT16, U55, U85])
def test_the_tester_and_compile_give_the_same_integers(target):
    model, (x, *data) = small_cnn(), images(17)
    program = tosakit.compile(model, data[0], target, calibration=data)
    tester = ArmTester(model, data[0], target).quantize(data).export().to_edge().partition()
    tested = tester.to_executorch().run_method_and_compare_outputs(x).get_artifact()
    assert tested.delegates[0].tosa == program.delegates[0].tosa
    assert sqnr(model(*x), tested(*x)) > 25


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x / 3).floor() + x.remainder(0.7),
        lambda x: torch.hypot(x, x.flip(0)).cumsum(-1).logsumexp(0),
        lambda x: nn.functional.interpolate(x, (7, 9), mode="bicubic").half() * 2,
    ],
)
def test_the_float_ir_is_the_same_whether_or_not_it_will_be_quantized(function):
    data = images(2)
    sources = [source_of(module_of(function), data[0], "TOSA-1.0+INT+FP", d) for d in (None, data)]
    shapes = [claiming.claim(source, source.traces[0]) for source in sources]
    assert [shape.quantizes for shape in shapes] == [False, True]
    in_float, for_integers = (tosa_ref.listing(shape.parts[0].graph) for shape in shapes)
    assert in_float == for_integers


def test_the_switch_dumps_the_ir_after_each_pass(tmp_path, monkeypatch):
    monkeypatch.setenv("TOSAKIT_DUMP_IR", str(tmp_path))
    data = images(2)
    tosakit.compile(small_cnn(), data[0], U55, calibration=data)
    dumps = {path.stem[3:]: path.read_text() for path in sorted(tmp_path.iterdir())}
    assert list(dumps) == list(debugging.PASSES)
    assert "aten.conv2d" in dumps["capture"] and "MEAN" in dumps["optimize"]
    assert "RESCALE" in dumps["quantize"] and "fp32" not in dumps["quantize"]


def test_the_switch_catches_the_pass_that_broke_the_ir(tmp_path, monkeypatch):
    def break_a_shape(shape):
        shape.parts[0].graph.outputs[0].shape = (5,)
        return shape

    monkeypatch.setenv("TOSAKIT_DUMP_IR", str(tmp_path))
    monkeypatch.setattr(emitting, "tune", break_a_shape)
    with pytest.raises(tosakit.CompilerError, match=r"in pass 'tune'.*should be fp32\[3\]"):
        tosakit.compile(nn.Tanh(), (torch.randn(3),))


@pytest.mark.parametrize(
    ("raised", "seen"), [(KeyError, tosakit.CompilerError), (ValueError, ValueError)]
)
def test_an_unexpected_failure_names_the_pass_and_the_node(monkeypatch, raised, seen):
    def broken(x):
        raise raised("oops")

    monkeypatch.setitem(registry.LOWERINGS, aten.tanh.default, registry.Lowering(broken, False))
    with pytest.raises(seen) as caught:
        tosakit.compile(Net(lambda m, x: m.squash(x), squash=nn.Tanh()), (torch.randn(3),))
    for words in ("oops", "pass 'claim'", "aten.tanh.default 'squash'", "support.py"):
        assert words in str(caught.value)


def test_concurrent_compiles_give_what_one_at_a_time_does():
    models, data = [small_cnn() for _ in range(4)], images(2)

    def compiled(model):
        program = tosakit.compile(model, data[0], INT, calibration=data)
        return program(*data[1]).numpy()

    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(compiled, models))
    np.testing.assert_array_equal(together, [compiled(model) for model in models])


def test_the_tester_checks_calibration_data_as_compile_does():
    zeros = (torch.zeros(2, 4),)
    with pytest.raises(tosakit.CalibrationError, match="all zeros"):
        ArmTester(nn.Linear(4, 4), zeros, INT).quantize([zeros])
    ArmTester(nn.Linear(4, 4), zeros, INT).quantize([zeros], min_sqnr=None)


def test_a_tester_that_is_calibrated_on_its_example_alone_is_warned_at_the_users_line():
    with pytest.warns(tosakit.AccuracyWarning, match="all zeros") as caught:
        ArmTester(nn.Linear(4, 4), (torch.zeros(2, 4),), INT).quantize()
    assert caught.pop(tosakit.AccuracyWarning).filename == __file__


def test_the_tester_holds_a_program_to_its_accuracy_as_compile_does():
    data = images(2)
    tester = ArmTester(small_cnn(), data[0], INT).quantize(data, min_sqnr=150)
    with pytest.raises(tosakit.AccuracyError, match="below 150 dB"):
        tester.export().to_edge_transform_and_lower().to_executorch()
