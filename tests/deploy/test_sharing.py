"""Weights that several operators or variants read are stored once, or else reported."""

from dataclasses import replace

import pytest
import torch
from torch import nn

from tests.deploy import programs
from tests.deploy.test_processor import self_test_on_this_computer
from tests.deploy.test_tflite import assert_gives_the_programs_bits
from tests.support import INT, U55, U85, Net
from tests.tosakit.conftest import cli  # noqa: F401
from tosakit import Target
from tosakit.backends.ethos_u import linking
from tosakit.backends.ethos_u.build import NpuBuild
from tosakit.backends.ethos_u.schedules import schedule

pytestmark = pytest.mark.filterwarnings("error:each delegate keeps")
DEDICATED = Target.ethos_u("ethos-u65-512", memory_mode="Dedicated_Sram")


def builds_of(program):
    return [build for own in (program, *program.variants.values()) for build in own.npu]


def assert_links_into_one_copy(program, most=1.1):
    builds = builds_of(program)
    linked = NpuBuild.linked(builds)
    (weights,) = {build.stream.weights for build in linked}
    assert len(weights) < most * max(len(build.stream.weights) for build in builds)
    for build in linked:
        assert not build.verified and build.checked().verified


@pytest.mark.parametrize("target", [U55, "ethos-u55-32", DEDICATED, U85, "ethos-u85-2048"], ids=str)
def test_convolutions_at_three_shapes_read_one_copy(target):
    assert_links_into_one_copy(programs.three_shapes(target)[0])


@pytest.mark.parametrize("target", [U55, U85])
def test_a_table_and_linear_layers_at_three_lengths_read_one_copy(target):
    def forward(m, ids, x):
        x = x + m.table(ids) if target == U85 else x
        return x + m.down(m.up(x * m.gain).relu())

    def draw():
        return [(torch.randint(500, (n,)), torch.randn(n, 96)) for n in (16, 1, 48)]

    parts = {"table": nn.Embedding(500, 96), "up": nn.Linear(96, 250), "down": nn.Linear(250, 96)}
    model = Net(forward, gain=torch.rand(96), **parts)
    variants = dict(zip(("one", "many"), draw()[1:]))
    assert_links_into_one_copy(programs.compiled(model, draw, target, variants=variants)[0])


def test_a_layer_takes_up_the_fast_decoder_to_share_its_weights():
    calls = [(torch.randn(1, 16, 4, 4),)]
    program, _ = programs.compiled(nn.Conv2d(16, 40, 3, padding=1), lambda: calls, U85)
    (fast,) = program.npu
    arguments = [fast.vela_arguments[0], "--disable-fwd"]
    slow = schedule(fast.tosa, program.target.backend.board, arguments)
    assert slow.stream.weights != fast.stream.weights
    for build in NpuBuild.linked([replace(fast, command_stream=slow.output.npz), fast]):
        assert len(build.checked().stream.weights) < 1.1 * len(fast.stream.weights)


def test_a_shape_that_loses_its_stride_reads_the_same_copy():
    def draw():
        return [(torch.randn(1, 56, *size),) for size in ((16, 24), (2, 2))]

    model = nn.Sequential(nn.Conv2d(56, 64, 3, 2, 1), nn.ReLU(), nn.Conv2d(64, 64, 1))
    options = {"variants": {"small": draw()[1]}, "nhwc_io": True}
    assert_links_into_one_copy(programs.compiled(model, draw, U55, **options)[0])


def pyramid():
    """One layer at three sizes in one graph."""

    def forward(m, *images):
        return tuple(m.layer(x) for x in images)

    def draw():
        return [tuple(torch.randn(1, 48, n, n) * n for n in (24, 8, 2))]

    model = Net(forward, layer=nn.Conv2d(48, 48, 3, padding=1))
    return programs.compiled(model, draw, U55, nhwc_io=True)[0]


def test_a_layer_at_three_sizes_is_stored_once_in_every_format(tmp_path):
    program, weights = pyramid(), 48 * 48 * 9
    assert program.npu[0].flash_bytes > 3 * weights
    assert program.footprint.flash_bytes < 1.4 * weights and not program.footprint.repeated_bytes
    program.to_pte(tmp_path / "m.pte")
    program.to_tflite(tmp_path / "m.tflite")
    assert all(path.stat().st_size < 2 * weights for path in tmp_path.iterdir())
    call = tuple(torch.randn(1, 48, n, n) for n in (24, 8, 2))
    assert_gives_the_programs_bits((tmp_path / "m.tflite").read_bytes(), program, [call], nhwc=True)


@pytest.mark.parametrize("case", ["three_shapes", "three_shapes_and_the_host"])
def test_the_methods_of_a_pte_share_their_weights(case, tmp_path):
    if "host" in case:
        pytest.importorskip("executorch")
    program, _ = programs.CASES[case]()
    program.to_pte(tmp_path / "m.pte")
    builds = builds_of(program)
    commands = sum(len(build.stream.commands) for build in builds)
    assert (tmp_path / "m.pte").stat().st_size - commands < 1.4 * len(builds[0].stream.weights)


def test_weights_that_cannot_be_shared_are_reported(cli):  # noqa: F811
    """The NPU takes weights in another order for 16-bit inputs than for 8-bit ones."""

    def draw():
        return [(torch.randn(1, 48, 4, 4), torch.randn(1, 48, 4, 4))]

    layer = nn.Conv2d(48, 48, 3)
    model = Net(lambda m, a, b: (m.first(a), m.second(b)), first=layer, second=nn.Conv2d(48, 48, 3))
    model.second.weight = layer.weight
    precision = {"first": 16, "second": 8}
    program, _ = programs.compiled(model, draw, U55, precision=precision)
    repeated = program.footprint.repeated_bytes
    assert repeated == pytest.approx(48 * 48 * 9, rel=0.15) and "repeated" in str(program.footprint)
    program.save("saved")
    for form in ("c", "pte", "tflite"):
        shown = cli("deploy", "saved", "-f", form, "-o", form).out
        assert any(f"{repeated:,}" in line and "repeated" in line for line in shown.splitlines())


def test_a_variant_with_other_integers_is_reported():
    """With one row, the constant is a factor for each channel, and is folded into the layer."""

    def draw():
        return [(torch.randn(n, 64, 2, 2),) for n in (4, 1)]

    def forward(m, x):
        return m.layer(x.relu() * m.gain[: len(x)])

    model = Net(forward, layer=nn.Conv2d(64, 64, 1), gain=torch.rand(4, 64, 1, 1) + 0.5)
    program, _ = programs.compiled(
        model, draw, "cortex-m4", nhwc_io=True, variants={"one": draw()[1]}
    )
    assert program.footprint.repeated_bytes == 64 * 64 < program.footprint.flash_bytes / 2


def test_a_table_that_is_read_twice_is_in_the_file_once():
    def draw():
        return [(torch.randint(2000, (8,)), torch.randint(2000, (4,)))]

    model = Net(lambda m, a, b: m.table(a).sum(0) + m.table(b).sum(0), table=nn.Embedding(2000, 64))
    assert len(programs.compiled(model, draw, INT)[0].delegates[0].tosa) < 1.1 * 2000 * 64


@programs.compiled_once
def tied_head(target="cortex-m55"):
    def draw():
        return [(torch.randint(499, (n,)),) for n in (6, 1)]

    model = Net(lambda m, ids: m.table(ids).tanh() @ m.table.weight.T, table=nn.Embedding(499, 72))
    return programs.compiled(model, draw, target, variants={"step": draw()[1]})


def test_on_a_processor_a_tied_output_layer_reads_the_table():
    program, _ = tied_head()
    assert program.footprint.flash_bytes < 1.35 * 499 * 72 and program.accuracy.sqnr > 35
    assert not program.footprint.repeated_bytes


@pytest.mark.parametrize("target", [INT, U85, f"{U55}+cortex-m55"])
def test_elsewhere_a_tied_output_layer_is_reported(target):
    assert tied_head(target)[0].footprint.repeated_bytes == 499 * 72


@pytest.mark.system
def test_the_c_of_a_tied_output_layer_passes_its_self_test(tmp_path):
    tied_head()[0].to_c(tmp_path, "net")
    assert self_test_on_this_computer(tmp_path) == 0


def test_the_steps_of_a_recurrent_layer_share_their_scales_and_tables():
    model = Net(lambda m, x: m.lstm(x)[0][:, -1], lstm=nn.LSTM(16, 32, batch_first=True))

    def constants(steps, target):
        program, _ = programs.compiled(model, lambda: [(torch.randn(1, steps, 16),)], target)
        return program.footprint.flash_bytes - sum(
            len(b.stream.commands) for b in program.npu or ()
        )

    for target in (U55, "cortex-m4"):
        assert constants(20, target) < 1.05 * constants(10, target)


def test_commands_that_linking_gets_wrong_are_not_deployed(tmp_path, monkeypatch):
    def spoiled(streams):
        return tuple(replace(x, weights=x.weights[16:] + bytes(16)) for x in streams)

    monkeypatch.setattr(linking, "link", spoiled)
    program, _ = programs.three_shapes()
    with pytest.warns(UserWarning, match="keeps its own weights"):
        program.to_c(tmp_path, "net")
    stored = (tmp_path / "net_weights.bin").read_bytes()
    assert all(build.stream.weights in stored for build in builds_of(program))
