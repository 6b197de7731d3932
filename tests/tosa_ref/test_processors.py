"""The same bits on other processors: x86 without its newer instructions, and Arm under QEMU."""

import ctypes
import os
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from tests.tosa_ref import on_processor
from tosa_ref.interpreter.native import machine

ROOT = Path(__file__).parents[2]
WORST_CASES = [
    "-q",
    "--noconftest",
    "-p",
    "no:cacheprovider",
    "tests/tosa_ref/test_instructions.py",
]
# A processor that QEMU has with at least the same features, and the maker's and part's numbers.
ARM_PROCESSORS = {
    "Apple M1": ("max,sve=off,pauth-impdef=on", 0x61, 0x023, "asimd asimddp"),
    "Apple M2": ("max,sve=off,pauth-impdef=on", 0x61, 0x032, "asimd asimddp i8mm"),
    "Raspberry Pi 4": ("cortex-a72", 0x41, 0xD08, "asimd"),
}


def output_of(command, **environment):
    done = subprocess.run(
        command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("disabled", ["avx512vnni,avxvnni", "avx512,avxvnni", "avx"])
def test_the_same_bits_without_newer_instructions(disabled):
    """On x86, these leave AVX-512, AVX2, and the code that any processor runs."""
    command = [sys.executable, "-m", "pytest", *WORST_CASES]
    output_of(command, TOSA_REF_DISABLE_CPU_FEATURES=disabled, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")


@pytest.mark.parametrize(
    ("known", "expected"),
    [
        ({b"hw.optional.arm.FEAT_I8MM": 1}, True),
        ({b"hw.optional.arm.FEAT_I8MM": 0}, False),
        ({}, False),
    ],
)
def test_macos_is_asked_for_i8mm(known, expected):
    to_int, to_size = ctypes.POINTER(ctypes.c_int), ctypes.POINTER(ctypes.c_size_t)

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, to_int, to_size, to_int, ctypes.c_size_t)
    def sysctlbyname(name, value, size, new_value, new_size):
        if name not in known or size[0] < 4 or new_value:
            return -1
        value[0] = known[name]
        return 0

    library = mock.Mock(sysctlbyname=sysctlbyname)
    with mock.patch("sys.platform", "darwin"), mock.patch("ctypes.CDLL", return_value=library):
        assert machine._has_i8mm() is expected


def arm_python(processor, root):
    """The command for an emulated Python. It finds `root`'s files before those of this system."""
    model, maker, part, features = ARM_PROCESSORS[processor]
    prefix = Path(os.environ.get("TOSAKIT_AARCH64", ROOT / ".venv-aarch64"))
    assert prefix.is_dir(), "`make test-arm` installs Python for aarch64"
    for name in ("lib", "lib64"):
        (root / name).symlink_to(prefix / "aarch64-conda-linux-gnu/sysroot" / name)
    (root / "proc").mkdir()
    (root / "proc/cpuinfo").write_text(
        f"processor\t: 0\nFeatures\t: fp {features}\nCPU implementer\t: {maker:#04x}\n"
        f"CPU architecture: 8\nCPU variant\t: 0x0\nCPU part\t: {part:#05x}\n\n"
    )
    return ["qemu-aarch64-static", "-L", root, "-cpu", model, prefix / "bin/python3"]


def inner_loop(assembly, instruction):
    """The instructions of the unbranched loop that has the most of this one."""
    blocks = re.findall(r"^(\.LBB\w+):\n((?:\t.*\n)+?\t\S+\t.*\1\n)", assembly, re.MULTILINE)
    loops = [[line.split()[0] for line in body.splitlines()] for _, body in blocks]
    return max(loops, key=lambda loop: loop.count(instruction))


@pytest.mark.system
@pytest.mark.parametrize(
    ("processor", "instruction", "products", "least_each", "cases"),
    [
        ("Apple M1", "sdot", 16, 6, ""),
        # It differs from the M1 only in its products of matrices.
        ("Apple M2", "smmla", 32, 15, "matmul or (convolution and not DEPTHWISE)"),
        ("Raspberry Pi 4", "sadalp", 8, 2.5, ""),
    ],
)
def test_the_same_bits_on_arm(processor, instruction, products, least_each, cases, tmp_path):
    command = [*arm_python(processor, tmp_path), "-m", on_processor.__name__, tmp_path]
    command += [*WORST_CASES, "-k", cases]
    output_of(command, PYTHONPATH=str(ROOT), PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    assert (tmp_path / "results").read_bytes() == on_processor.network_results()
    loop = inner_loop((tmp_path / "kernels.s").read_text(), instruction)
    assert products * loop.count(instruction) / len(loop) >= least_each
