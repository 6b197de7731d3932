"""C for a Cortex-M, alone and beside an NPU, and for any TOSA 1.0 program or file."""

import re
import subprocess

import numpy as np
import pytest
import torch
from torch import nn

import tosa_ref
import tosakit
from tests.deploy import programs, qemu
from tests.deploy.test_c import call_on_board
from tests.support import FP, INT, U55, U85, Net
from tests.tosakit.conftest import cli  # noqa: F401
from tosa_ref import DType, Graph, Op, TargetError, const, make, placeholder
from tosakit import Target
from tosakit.backends import Refusal
from tosakit.backends.ethos_u import EthosU

M55, BOTH = "cortex-m55", f"{U55}+cortex-m55"
INPUT_ERROR = -12
once = programs.compiled_once


def detect(m, image):
    maps = m.body(image).flatten(2).transpose(1, 2)
    scores, classes = maps[..., 4:].sigmoid().max(-1)
    best, places = scores.topk(3)
    boxes = maps[..., :4].gather(1, places[..., None].expand(-1, -1, 4))
    return boxes.sigmoid() * 2 - 0.5, best, classes.gather(1, places)


@once
def detector(target=BOTH):
    body = nn.Sequential(nn.Conv2d(3, 8, 3, 2), nn.ReLU(), nn.Conv2d(8, 7, 3))
    model = Net(detect, body=body)
    return programs.compiled(model, lambda: [(torch.randn(1, 3, 16, 16),)], target, nhwc_io=True)


@once
def language(target=BOTH, dtype=torch.float32):
    """State and a variant, with an embedding before the NPU's work and another after it."""

    def forward(m, ids, tag):
        m.memory.copy_(0.5 * m.memory + m.layer(m.table(ids + 1)).sum(0))
        return m.memory.gather(0, tag), m.memory * 2

    def draw():
        return [(torch.randint(299, (n,)), torch.randint(300, (2,))) for n in (3, 1)]

    parts = {"table": nn.Embedding(300, 16), "layer": nn.Linear(16, 300)}
    model = Net(forward, memory=torch.ones(300), **parts).to(dtype)
    return programs.compiled(model, draw, target, variants={"step": draw()[1]})


@once
def partly_in_float(target=BOTH):
    layers = nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 4), nn.Softmax(1)
    model, precision = nn.Sequential(*layers).eval(), dict.fromkeys("235", "float")
    return programs.compiled(model, lambda: [(torch.randn(1, 8),)], target, precision=precision)


@once
def counting():
    def draw():
        return [(torch.randn(4),)]

    model = Net(lambda m, x: m.total.add_(x.sin()) * 2, total=torch.ones(4))
    program = tosakit.compile(model, draw()[0], f"{FP}+variable")
    assert program.delegates[0].variables
    return program, draw


def devices(program):
    return ["cpu" if str(target) == M55 else "npu" for target in program.delegate_targets]


def test_the_targets():
    for name in ("m55", "m85", "m33", "m7", "m4", "m0plus"):
        assert str(Target.cortex_m(f"Cortex-{name}")) == f"cortex-{name}"
    both = Target.ethos_u(BOTH, memory_mode="Sram_Only")
    assert both == Target.parse(BOTH, memory_mode="Sram_Only") and str(both) == BOTH
    with pytest.raises(TargetError, match="the processors are cortex-m55, "):
        Target.parse("cortex-m3")
    with pytest.raises(TargetError, match="memory_mode is for an NPU"):
        Target.parse(M55, memory_mode="Sram_Only")


def test_a_processor_needs_calibration_and_a_model_in_eval_mode():
    with (
        pytest.warns(UserWarning, match="training mode"),
        pytest.raises(tosakit.CalibrationError, match=r"needs calibration.*TOSA-1\.0\+FP"),
    ):
        tosakit.compile(nn.Linear(2, 2), (torch.ones(2),), M55)


def test_a_processor_takes_a_whole_model_in_integers(tmp_path):
    program, calls = detector(M55)
    [delegate] = program.delegates
    assert not program.fallbacks and not any(n.dtype.is_float for n in delegate.graph().nodes)
    program.save(tmp_path)
    assert tosakit.load(tmp_path).target == Target.cortex_m(M55)
    torch.testing.assert_close(tosakit.load(tmp_path)(*calls[0]), program(*calls[0]))


def test_small_steps_between_the_processors_operators_stay_with_it():
    assert devices(detector()[0]) == ["npu", "cpu"]
    assert devices(language()[0]) == ["cpu", "npu", "cpu"]
    assert devices(partly_in_float()[0]) == ["npu", "cpu", "npu", "cpu"]
    assert devices(programs.recurrent(BOTH)[0]) == ["npu"]


@pytest.mark.parametrize("target", [M55, BOTH])
def test_what_integers_would_ruin_runs_in_float(target):
    model = Net(lambda m, x: torch.linalg.inv(m.layer(x) + 4 * torch.eye(3)), layer=nn.Linear(3, 3))
    program, draw = programs.compiled(model, lambda: [(torch.randn(3, 3),)], target, whole=True)
    assert program.evaluate(model, draw()).sqnr > 30


def test_what_the_npus_compiler_refuses_goes_to_the_processor(monkeypatch):
    def build(self, delegate, build=EthosU.build):
        for node in delegate.graph().nodes:
            if node.op == Op.TABLE:
                raise Refusal("no tables", node.origins)
        return build(self, delegate)

    monkeypatch.setattr(EthosU, "build", build)
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh()).eval()
    program, _ = programs.compiled(model, lambda: [(torch.randn(1, 8),)], BOTH)
    assert devices(program) == ["npu", "cpu"] and not program.fallbacks


def test_the_refusals_for_an_npu_alone_point_to_its_processor(tmp_path):
    with pytest.raises(tosakit.DeployError, match=f"(?s)topk.*{re.escape(BOTH)}"):
        detector(U55)[0].to_c(tmp_path)
    with pytest.raises(tosakit.DelegationError, match=re.escape(BOTH)):
        tosakit.compile(Net(lambda m, x: x.topk(2)), (torch.arange(999),), U55, whole=True)


ON_THE_BOARD = {
    "detector": (detector, 0),
    "detector without an NPU": (lambda: detector(M55), 0),
    "language": (language, 0),
    "language in bfloat16": (lambda: language(BOTH, torch.bfloat16), 0),
    "language in float16": (lambda: language(BOTH, torch.float16), 0),
    "language without an NPU": (lambda: language("cortex-m0plus"), 0),
    "partly in float": (partly_in_float, 1e-5),
    "partly in float without an NPU": (lambda: partly_in_float(M55), 1e-5),
    "plain integers": (lambda: programs.recurrent(INT), 0),
    "plain floats": (lambda: programs.passing_through(FP), 1e-5),
    "variables": (counting, 1e-5),
}


@pytest.mark.system
@pytest.mark.parametrize("case", ON_THE_BOARD)
def test_the_firmware_gives_the_programs_results(case, tmp_path):
    make_program, tolerance = ON_THE_BOARD[case]
    program, calls = make_program()
    program.to_c(tmp_path, "net")
    statements, given, check = call_on_board(program, tmp_path / "net.h", calls, tolerance)
    check(qemu.run(qemu.build(tmp_path, ["if (net_self_test()) return 2;", *statements]), given))


@pytest.mark.system
def test_an_index_out_of_range_is_an_error_and_leaves_the_state(tmp_path):
    program, calls = language()
    program.to_c(tmp_path, "net")
    statements, given, check = call_on_board(program, tmp_path / "net.h", calls)
    failing = [
        "for (int i = 0; i < 3; i++) net_input_args_0()[i] = 5;",
        "net_input_args_1()[0] = net_input_args_1()[1] = 300;",
        f"if (net_run() != {INPUT_ERROR}) return 2;",
    ]
    check(qemu.run(qemu.build(tmp_path, [*failing, *statements]), given))


def self_test_on_this_computer(folder, compiler="gcc"):
    (folder / "main.c").write_text('#include "net.h"\nint main(void) { return net_self_test(); }\n')
    command = [compiler, "-std=c99", "-O1", *qemu.STRICT, "main.c", "net.c", "-lm"]
    subprocess.run(command, cwd=folder, check=True)
    return subprocess.run([folder / "a.out"]).returncode


@pytest.mark.system
@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_the_self_test_of_floats_allows_the_last_bits_and_no_more(compiler, tmp_path):
    counting()[0].to_c(tmp_path, "net")
    text = (tmp_path / "net.c").read_text()
    for factor, status in (("1.0f", 0), ("1.000001f", 0), ("1.01f", 1)):
        (tmp_path / "net.c").write_text(text.replace("sinf(", f"{factor} * sinf("))
        assert self_test_on_this_computer(tmp_path, compiler) == status


@pytest.mark.system
def test_the_self_test_checks_an_npu_before_a_float_layer(tmp_path):
    partly_in_float()[0].to_c(tmp_path, "net")
    firmware = qemu.build(tmp_path, ["STATUS(net_self_test());"])
    assert qemu.statuses(qemu.run(firmware, npu=lambda *_: 0)) == [1]


@pytest.mark.system
def test_the_command_takes_a_bare_file(cli, tmp_path):  # noqa: F811
    x, ids = placeholder("x", DType.INT8, (1, 5, 2)), placeholder("my ids", DType.INT32, (1, 3))
    graph = Graph((x, ids), (make(Op.GATHER, x, ids), x), ("picked", "same"))
    (tmp_path / "m.tosa").write_bytes(tosa_ref.write(graph, "1.0"))
    assert "SRAM" in cli("deploy", "m.tosa", "--format", "c", "-o", "net").out
    [(_, inputs, outputs)] = qemu.functions_of(tmp_path / "net" / "net.h")
    assert [port.name for port in (*inputs, *outputs)] == ["x", "my ids", "picked", "same"]
    statements = [
        "for (int8_t i = 0; i < 10; i++) net_input_x()[i] = i;",
        "for (int i = 0; i < 3; i++) net_input_my_ids()[i] = 4 - i;",
        "if (net_run()) return 1; report(net_output_picked(), 6); STATUS(net_self_test());",
    ]
    assert qemu.run(qemu.build(tmp_path / "net", statements)) == [b"\x08\x09\6\7\4\5", bytes(4)]
    assert "saved program" in cli("deploy", "m.tosa", "-o", "m.pte", status=2).err


@pytest.mark.system
def test_a_files_variables_are_state(cli, tmp_path):  # noqa: F811
    (tmp_path / "m.tosa").write_bytes(counting()[0].delegates[0].tosa)
    cli("deploy", "m.tosa", "--format", "c", "-o", "net")
    step = "memset(net_input_args_0(), 0, 16); net_input_args_0()[0] = asinf(1); net_run();"
    statements = ["#include <string.h>", step, step, "report(net_output_0(), 16);"]
    [report] = qemu.run(qemu.build(tmp_path / "net", statements))
    np.testing.assert_allclose(np.frombuffer(report, np.float32), [6, 2, 2, 2], rtol=1e-6)


@pytest.mark.system
def test_a_file_that_no_made_up_input_suits_gets_a_self_test_that_fails(cli, tmp_path):  # noqa: F811
    x = placeholder("x", DType.INT32, (1, 1))
    far = make(Op.SUB, x, const([[1000]], DType.INT32))
    graph = Graph((x,), (make(Op.GATHER, const([[[7]]], DType.INT8), far),))
    (tmp_path / "m.tosa").write_bytes(tosa_ref.write(graph, "1.0"))
    assert "cannot pass" in cli("deploy", "m.tosa", "--format", "c", "-o", "net").err
    assert self_test_on_this_computer(tmp_path / "net") == INPUT_ERROR % 256


@pytest.mark.system
def test_the_self_test_finds_indices_that_all_differ(cli, tmp_path):  # noqa: F811
    old, new = (placeholder(name, DType.INT8, (1, 16, 2)) for name in ("old", "new"))
    places = placeholder("places", DType.INT32, (1, 16))
    graph = Graph((old, places, new), (make(Op.SCATTER, old, places, new),))
    (tmp_path / "m.tosa").write_bytes(tosa_ref.write(graph, "1.0"))
    cli("deploy", "m.tosa", "--format", "c", "-o", "net")
    assert self_test_on_this_computer(tmp_path / "net") == 0


def test_variants_share_their_weights():
    whole = language(M55)[0].footprint.constant_bytes
    assert 2 * 300 * 16 < whole < 1.1 * language(M55)[0].variants["step"].footprint.constant_bytes


@pytest.mark.system
@pytest.mark.parametrize(
    ("make_program", "targets"),
    [
        (language, [BOTH]),
        (language, [M55]),
        (language, [U85]),
        (detector, []),
        (programs.three_shapes, []),
        (programs.dedicated_sram, []),
    ],
)
def test_the_footprint_is_what_the_compiler_lays_out(make_program, targets, tmp_path):
    program, _ = make_program(*targets)
    program.to_c(tmp_path, "net")
    built = qemu.build(tmp_path, [], ["-DNET_NO_SELF_TEST"]).with_name("net.o")
    listed = subprocess.check_output(["arm-none-eabi-size", "-A", built], text=True)
    bss, rodata = (
        sum(map(int, re.findall(rf"^\.{kind}\S* +(\d+)", listed, re.M)))
        for kind in ("bss", "rodata")
    )
    found = program.footprint
    ram = found.arena_bytes + found.fast_arena_bytes + found.state_bytes
    # The code's own variables take under 100 bytes.
    assert 0 <= bss - ram < 100 and rodata == pytest.approx(found.flash_bytes, rel=0.02)
    # A U85's usual board has DRAM for the constants, and Dedicated_Sram moves the arena there too.
    arena_in_dram = found.arena_bytes * bool(found.fast_arena_bytes)
    copied = found.constant_bytes * bool(arena_in_dram or targets == [U85])
    assert found.dram_bytes == arena_in_dram + copied
    assert found.sram_bytes == ram - arena_in_dram
