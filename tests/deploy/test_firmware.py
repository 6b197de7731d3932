"""The C as part of a product: the driver, the caller's memory, started runs, and the build."""

import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

import tosakit
from examples.firmware import models
from tests.deploy import programs, qemu
from tests.deploy.test_c import call_on_board

MEMORY, ORDER = -10, -11


def small(npu, mode):
    target, x = tosakit.Target.ethos_u(npu, memory_mode=mode), torch.randn(1, 3, 8, 8)
    return tosakit.compile(nn.Conv2d(3, 4, 3).eval(), (x,), target, calibration=[(x,)])


def compile_errors(folder, *flags):
    command = ["gcc", "-fsyntax-only", "-I", qemu.DRIVER, *flags, folder / "net.c"]
    return subprocess.run(command, capture_output=True, text=True).stderr


# The values are those of Arm's driver for Shared_Sram, and of ExecuTorch's build for the others.
@pytest.mark.parametrize(
    ("npu", "mode", "values", "memories"),
    [
        ("ethos-u55-128", "Sram_Only", [1, 1, 0, 0], "SRAM, and the arena in SRAM"),
        ("ethos-u65-256", "Shared_Sram", [2, 3, 0, 1], "DRAM, and the arena in SRAM"),
        ("ethos-u85-256", "Dedicated_Sram_384KB", [3, 3, 3, 0], "DRAM, and the arena in DRAM"),
    ],
)
def test_the_header_gives_the_drivers_settings(npu, mode, values, memories, tmp_path):
    small(npu, mode).to_c(tmp_path, "net")
    header = (tmp_path / "net.h").read_text()
    assert mode in header and memories in header
    found = re.findall(r"#define NET_NPU_(?:QCONFIG|REGIONCFG_\d) (\d)", header)
    assert list(map(int, found)) == values


@pytest.mark.system
def test_a_driver_that_is_built_wrongly_stops_the_compile(tmp_path):
    programs.recurrent()[0].to_c(tmp_path, "net")
    assert not compile_errors(tmp_path, "-DETHOSU55", "-DETHOSU_MACS=128", "-DNPU_REGIONCFG_1=1")
    for flag in ("-DETHOSU85", "-DETHOSU_MACS=256"):
        assert "another NPU than ethos-u55-128" in compile_errors(tmp_path, flag)
    for flag in ("-DNPU_QCONFIG=1", "-DNPU_REGIONCFG_0=0", "-DNPU_REGIONCFG_1=2"):
        assert "wrong bus port" in compile_errors(tmp_path, flag)
        assert not compile_errors(tmp_path, flag, "-DNET_NO_DRIVER_CHECK")


_SEVERAL_NPUS = """
#include "ethosu_driver.h"
#include "net.h"
static int u65_256, runs;
struct ethosu_driver *ethosu_reserve_driver(void) { return NULL; }
struct ethosu_driver *ethosu_reserve_driver_ex(uint32_t product, uint32_t log2_macs) {
    return product == 1 && log2_macs == 8 ? (void *)&u65_256 : NULL;
}
void ethosu_release_driver(struct ethosu_driver *driver) {}
int ethosu_invoke_v3(struct ethosu_driver *driver, const void *commands, const int bytes,
                     uint64_t *const bases, const size_t *sizes, const int count, void *argument) {
    runs += argument == &runs && bases[2] == (uintptr_t)net_fast_arena;
    return 0;
}
int main(void) {
    net_set_user_arg(&runs);
    return net_run() != 0 || runs != 1 || net_start() != NET_ERROR_DRIVER;
}
"""


@pytest.mark.system
def test_a_driver_for_several_npus_is_asked_for_the_right_one(tmp_path):
    """This driver also lacks the functions that do not block, so only `start` fails."""
    programs.dedicated_sram()[0].to_c(tmp_path, "net")
    (tmp_path / "main.c").write_text(_SEVERAL_NPUS)
    command = ["gcc", "-DETHOSU_MULTI_VARIANT", "-I", qemu.DRIVER, "main.c", "net.c"]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert subprocess.run([tmp_path / "a.out"]).returncode == 0


@pytest.mark.system
def test_the_caller_supplies_every_memory(tmp_path):
    programs.dedicated_sram()[0].to_c(tmp_path, "net")
    kinds = "ARENA", "FAST_ARENA", "WEIGHTS"
    statements = [
        *(f"static uint8_t {k}[NET_{k}_BYTES] __attribute__((aligned(16)));" for k in kinds),
        "read_input(WEIGHTS, sizeof WEIGHTS);",
        "STATUS(net_set_arena(ARENA + 8, sizeof ARENA));",
        "STATUS(net_set_arena(ARENA, sizeof ARENA - 1));",
        *(
            f"STATUS(net_run()); STATUS(net_self_test()); net_set_{k.lower()}({k}, sizeof {k});"
            for k in kinds
        ),
        "STATUS(net_self_test());",
        "STATUS((uint8_t *)net_output_0() - ARENA - NET_OUTPUT_0_OFFSET);",
    ]
    firmware = qemu.build(tmp_path, statements, [f"-DNET_EXTERNAL_{kind}" for kind in kinds])
    weights = (tmp_path / "net_weights.bin").read_bytes()
    assert qemu.statuses(qemu.run(firmware, [weights])) == [MEMORY] * 8 + [0, 0]
    listed = subprocess.check_output(["arm-none-eabi-size", "-A", firmware.parent / "net.o"])
    assert b"ethosu_commands" in listed and not re.search(rb"ethosu_\w*(arena|weights)", listed)


@pytest.mark.system
def test_a_started_run_of_several_delegates_gives_the_programs_bits(tmp_path):
    program, calls = programs.in_a_row()
    program.to_c(tmp_path, "net")
    statements, given, check = call_on_board(program, tmp_path / "net.h", calls)
    misuses = "net_run()", "net_start()", "net_self_test()", "net_set_arena(net_arena, 1 << 20)"
    polling = "while (net_poll() == NET_RUNNING) polls++;"
    ways = iter([polling, "", f"if ({' || '.join(f'{m} != {ORDER}' for m in misuses)}) return 2;"])
    started = [
        f"if (net_start()) return 1; {next(ways)} if (net_wait()) return 1;"
        if "net_run" in line
        else line
        for line in statements
    ]
    first = [f"int polls = 0; if (net_wait() != {ORDER}) return 2;"]
    *reports, polls = qemu.run(qemu.build(tmp_path, [*first, *started, "STATUS(polls);"]), given)
    check(reports)
    assert qemu.statuses([polls]) == [len(program.delegates)]


@pytest.mark.system
def test_a_started_run_reports_a_failing_npu_and_frees_the_driver(tmp_path):
    programs.recurrent()[0].to_c(tmp_path, "net")
    firmware = qemu.build(tmp_path, ["STATUS(net_start()); STATUS(net_wait());"] * 2)
    assert qemu.statuses(qemu.run(firmware, npu=lambda *_: -1)) == [0, -1, 0, -1]


@pytest.mark.system
def test_values_are_quantized_and_dequantized_as_the_program_does(tmp_path):
    program, _ = programs.recurrent()
    program.to_c(tmp_path, "net")
    given, taken = program.delegates[0].inputs[1], program.delegates[0].outputs[1]
    reals = np.float32([*np.arange(-300, 300, 0.5) * given.scale, -np.inf, np.inf])
    statements = [
        f"static float reals[{reals.size}]; read_input(reals, sizeof reals);",
        f"for (int i = 0; i < {reals.size}; i++) STATUS(net_quantize_input_bias(reals[i]));",
        "for (int i = -128; i < 128; i++) reals[i + 128] = net_dequantize_output_1(i);",
        "report(reals, 1024);",
    ]
    *levels, values = qemu.run(qemu.build(tmp_path, statements), [reals.tobytes()])
    with pytest.warns(tosakit.AccuracyWarning):
        assert qemu.statuses(levels) == given.to_array(torch.from_numpy(reals)).tolist()
    assert values == taken.to_tensor(np.arange(-128, 128)).numpy().tobytes()


def cmake(source, build, *options):
    toolchain = f"-DCMAKE_TOOLCHAIN_FILE={qemu.EXAMPLE / 'cortex-m55.cmake'}"
    subprocess.run(["cmake", "-S", source, "-B", build, toolchain, *options], check=True)
    return subprocess.run(["cmake", "--build", build, "-v"], capture_output=True, text=True)


def symbols(firmware):
    listed = subprocess.check_output(["arm-none-eabi-nm", firmware], text=True)
    return {name: int(at, 16) for at, name in re.findall(r"^(\w+) \w (\w+)$", listed, re.M)}


@pytest.mark.system
def test_the_example_builds_with_cmake_and_passes_both_self_tests(tmp_path):
    models.main(folder := tmp_path / "generated models")
    built = cmake(qemu.EXAMPLE, tmp_path, f"-DMODELS={folder}")
    assert built.returncode == 0 and not built.stderr, built.stderr
    assert re.search(r"-DNPU_REGIONCFG_0=3 .*driver\.c", built.stdout)
    command = [sys.executable, qemu.EXAMPLE / "run_on_qemu.py", tmp_path / "firmware"]
    printed = subprocess.run(command, check=True, capture_output=True, text=True).stderr
    assert "keywords self-test: ok" in printed and "spots self-test: ok" in printed
    found = symbols(tmp_path / "firmware")
    assert not {"keywords_arena", "spots_arena"} & found.keys()
    assert found["keywords_weights"] >> 24 == found["spots_weights"] >> 24 == 0x28


@pytest.mark.system
def test_the_build_files_follow_the_memory_mode(tmp_path):
    """The constants are copied to SRAM, and a model of another mode cannot share the driver."""
    shutil.copytree(qemu.EXAMPLE, source := tmp_path / "source")
    for name in ("keywords", "spots"):
        small("ethos-u55-128", "Sram_Only").to_c(source / "generated", name)
    main = (source / "main.c").read_text()
    copying = "int main(void) { keywords_copy_constants(); spots_copy_constants();"
    (source / "main.c").write_text(main.replace("int main(void) {", copying))
    assert re.search(r"-DNPU_REGIONCFG_0=1 .*driver\.c", cmake(source, tmp_path).stdout)
    assert symbols(tmp_path / "firmware")["spots_weights"] >> 24 == 0x21
    assert qemu.run(tmp_path / "firmware") == []
    small("ethos-u55-128", "Shared_Sram").to_c(source / "generated", "spots")
    assert "wrong bus port" in cmake(source, tmp_path).stderr
