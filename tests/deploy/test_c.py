"""The C format: its text, and what it computes on QEMU's Cortex-M55."""

import re
import subprocess

import numpy as np
import pytest
import torch

import tosakit
from tests.deploy import ports, programs, qemu
from tests.support import U55, Net
from tosakit.deploy.c.text import model_identifier

HOSTILE = 'a*/ #error "x"\n??/\\ /* ünï'


def call_on_board(program, header, calls, tolerance=0):
    """Statements for the calls, the bytes that they read, and a check of what they report."""
    functions = dict(zip(["forward", *program.variants], qemu.functions_of(header), strict=True))
    statements, given, expected = [], [], []
    for call in calls:
        run, inputs, outputs = functions[programs.method_for(program, call)]
        by_name = dict(zip((spec.name for spec in program.signature.tensors), call))
        for port in inputs:
            statements.append(f"read_input({port.accessor}(), {port.accessor.upper()}_BYTES);")
            grid = port.scale, port.zero_point, port.nhwc
            given.append(ports.to_bytes(by_name[port.name], port.dtype, *grid))
        statements.append(f"if ({run}()) return 1;")
        statements += [f"report({p.accessor}(), {p.accessor.upper()}_BYTES);" for p in outputs]
        expected += zip(outputs, programs.results_of(program, call), strict=True)

    def check(reports):
        for data, (port, tensor) in zip(reports, expected, strict=True):
            array = np.frombuffer(data, port.dtype).reshape(port.shape)
            ports.assert_holds(array, tensor, port.scale, port.zero_point, port.nhwc, tolerance)

    return statements, given, check


@pytest.mark.system
@pytest.mark.parametrize("case", programs.WHOLLY_ON_THE_NPU)
def test_the_firmware_gives_the_programs_bits(case, tmp_path):
    program, calls = programs.CASES[case]()
    program.to_c(tmp_path, "net")
    statements, given, check = call_on_board(program, tmp_path / "net.h", calls)
    # The calls come at start-up, after a reset, and after a self-test.
    resets = ["net_reset();", *statements, "if (net_self_test()) return 2;"]
    reports = qemu.run(qemu.build(tmp_path, [*statements, *resets, *statements]), given * 3)
    third = len(reports) // 3
    check(reports[:third])
    assert reports == reports[:third] * 3


@pytest.mark.system
def test_the_self_test_notices_a_wrong_idle_or_failing_npu(tmp_path):
    program, _ = programs.recurrent()
    program.to_c(tmp_path, "net")
    firmware = qemu.build(tmp_path, ["STATUS(net_self_test());"])
    build = program.npu[0]

    def spoiling(port):
        def npu(commands, regions):
            qemu.simulated_npu(commands, regions)
            regions[1][port.offset + port.size_bytes - 1] ^= 64
            return 0

        return npu

    # Among the outputs is the state, whose fault shows only in the next call.
    for npu in (*map(spoiling, build.outputs.values()), lambda *_: 0):
        assert qemu.statuses(qemu.run(firmware, npu=npu)) == [1]
    assert qemu.statuses(qemu.run(firmware, npu=lambda *_: -1)) == [-1]


def hostile_program():
    model = Net(lambda m, parts: sum(parts.values()) * 2)
    calls = [({k: torch.randn(n) for k in (HOSTILE, "X", "x", "x_", "int")},) for n in (4, 2, 3)]
    variants = {HOSTILE: calls[1], "input x": calls[2]}
    options = {"calibration": calls, "variants": variants, "min_sqnr": None}
    return tosakit.compile(model, calls[0], U55, **options)


@pytest.mark.system
def test_models_with_hostile_names_link_together(tmp_path):
    names = [HOSTILE, "模型", "сеть", "3d-net", "string", "int"]
    hostile_program().to_c(tmp_path, names[0])
    for name in names[1:]:
        programs.recurrent()[0].to_c(tmp_path, name)
    tests = [f"STATUS({model_identifier(name)}_self_test());" for name in names]
    assert qemu.statuses(qemu.run(qemu.build(tmp_path, tests))) == [0] * len(names)
    as_cpp = ["arm-none-eabi-gcc", "-x", "c++", "-fsyntax-only", *qemu.STRICT]
    subprocess.run([*as_cpp, *tmp_path.glob("*.h")], check=True)


@pytest.mark.system
def test_sections_can_be_named_and_the_self_test_left_out(tmp_path):
    programs.dedicated_sram()[0].to_c(tmp_path, "net")
    qemu.build(tmp_path, [], ["-DNET_NO_SELF_TEST", '-DNET_WEIGHTS_SECTION=".rodata.flash"'])
    listing = ["arm-none-eabi-objdump", "-ht", tmp_path / "build" / "net.o"]
    listed = subprocess.check_output(listing, text=True)
    aligned = set(re.findall(r"^ +\d+ (\S+) .* 2\*\*5$", listed, re.M))
    assert aligned == {
        ".rodata.flash",
        ".rodata.ethosu_commands.net",
        ".bss.ethosu_arena.net",
        ".bss.ethosu_fast_arena.net",
    }
    assert "net_run" in listed and "net_self_test" not in listed


def test_the_header_describes_the_ports_that_the_npu_has(tmp_path):
    program, _ = programs.recurrent()
    program.to_c(tmp_path / "My Net")
    header, build = tmp_path / "My Net" / "my_net.h", program.npu[0]
    [(run, inputs, outputs)] = qemu.functions_of(header)
    assert run == "my_net_run" and [port.name for port in inputs] == ["image", "bias"]
    assert [port.shape for port in outputs] == [(1, 4, 3, 4), (1, 4)]
    for port in inputs:
        built = build.inputs[port.name]
        assert (port.scale, port.zero_point) == (np.float32(built.scale), built.zero_point)
        assert f"{port.accessor.upper()}_OFFSET {built.offset}\n" in header.read_text()
    # With one delegate, the ports take no memory beyond the NPU's own.
    arena = int(re.search(r"MY_NET_ARENA_BYTES (\d+)", header.read_text())[1])
    assert 0 <= arena - build.stream.arena_bytes < 32


def test_names_never_leave_their_comments(tmp_path):
    hostile_program().to_c(tmp_path, HOSTILE)
    for path in tmp_path.iterdir():
        text = "" if path.suffix == ".bin" else path.read_text()
        assert text.isascii() and "??" not in text and re.fullmatch(r"[a-z]\w*\.\w+", path.name)
        assert not re.search(r"#error ..?x", re.sub(r"/\*.*?\*/", "", text, flags=re.S))
    [header] = tmp_path.glob("*.h")
    accessors = [p.accessor for _, inputs, _ in qemu.functions_of(header) for p in inputs]
    assert len(set(accessors)) == 15


def test_any_name_gives_its_own_identifier():
    names = ["", "_", "模型", "网络", "7", "int", "math", "../up", "a" * 999, "a" * 998, "\ud800"]
    found = [model_identifier(name) for name in names]
    assert all(re.fullmatch("[a-z][a-z0-9_]{0,99}", name) and "__" not in name for name in found)
    assert len(set(found)) == len(names) and "math" not in found


@pytest.mark.parametrize("file", ["main.c", "main.ld", "main_weights.bin"])
def test_only_generated_files_are_replaced(file, tmp_path):
    program, _ = programs.recurrent()
    program.to_c(tmp_path, "net")
    program.to_c(tmp_path, "net")
    (tmp_path / file).write_text("the user's")
    with pytest.raises(tosakit.DeployError, match=f"overwrite .*{file}"):
        program.to_c(tmp_path, "main")
    assert [path.name for path in tmp_path.glob("main*")] == [file]
    assert (tmp_path / file).read_text() == "the user's"
