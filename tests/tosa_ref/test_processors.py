"""The same bits on other processors: x86 without its newer instructions, and Arm under QEMU."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.tosa_ref import on_processor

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
    ("processor", "instruction", "products", "least_each"),
    [("Apple M1", "sdot", 16, 6), ("Raspberry Pi 4", "sadalp", 8, 2.5)],
)
def test_the_same_bits_on_arm(processor, instruction, products, least_each, tmp_path):
    command = [*arm_python(processor, tmp_path), "-m", on_processor.__name__, tmp_path]
    output_of([*command, *WORST_CASES], PYTHONPATH=str(ROOT), PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    assert (tmp_path / "results").read_bytes() == on_processor.network_results()
    loop = inner_loop((tmp_path / "kernels.s").read_text(), instruction)
    assert products * loop.count(instruction) / len(loop) >= least_each
