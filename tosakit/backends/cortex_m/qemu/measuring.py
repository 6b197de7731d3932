"""Builds C for a Cortex-M, runs it on QEMU, and counts its instructions and its memory.

The sources define the functions of bench.h. With `-icount`, QEMU's clock advances by a fixed time
for each instruction, so the board's counter gives an exact count on any host and under any load.
Instructions are not cycles: QEMU models no pipeline, vector beats, caches or wait states.
"""

import shutil
import struct
import subprocess
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from tosakit.backends.backend import BuildError

HERE = Path(__file__).parent
GCC, _SIZE, _QEMU = "arm-none-eabi-gcc", "arm-none-eabi-size", "qemu-system-arm"
# An instruction takes 2**7 ns. That is over two ticks on every board, so rounding is exact.
_SHIFT = 7


class Board(NamedTuple):
    machine: str
    hertz: int
    fpgaio: int
    vectors: int
    flash: int
    ram: int


BOARDS = {
    "cortex-m55": Board("mps3-an547", 20_000_000, 0x59302000, 0, 0x60000000, 0x21000000),
    "cortex-m33": Board("mps2-an505", 20_000_000, 0x50302000, 0x10000000, 0x10000000, 0x38000000),
    "cortex-m7": Board("mps2-an500", 25_000_000, 0x40028000, 0, 0, 0x20000000),
    "cortex-m4": Board("mps2-an386", 25_000_000, 0x40028000, 0, 0, 0x20000000),
}
# An M4 runs the instructions of an M0+ too.
BOARDS["cortex-m0plus"] = BOARDS["cortex-m4"]
# QEMU has no M85. Its C is that of an M55, since both have Helium.
_STAND_INS = {"cortex-m85": "cortex-m55"}


class Measurement(NamedTuple):
    """Sizes are in bytes. They include the harness's own, which are under 500 of flash."""

    instructions: int
    code: int
    constants: int
    variables: int
    stack: int
    reports: list[bytes]

    @property
    def flash(self) -> int:
        return self.code + self.constants

    @property
    def ram(self) -> int:
        return self.variables + self.stack


def compiler_command(compiler: str, cpu: str) -> list[str]:
    """GCC, or a clang that uses GCC's C library. Helium is off with the soft-float ABI."""
    floats = "soft" if cpu == "cortex-m0plus" else "hard"
    command = [compiler, f"-mcpu={cpu}", "-mthumb", f"-mfloat-abi={floats}"]
    if "clang" in compiler:
        library = Path(_output(GCC, "-print-file-name=libc.a").decode().strip()).resolve()
        headers = library.parents[1] / "include"
        command += ["--target=arm-none-eabi", "-fshort-enums", f"-isystem{headers}"]
    return [*command, "-ffunction-sections", "-fdata-sections", f"-I{HERE}"]


def measure(
    sources: Iterable[Path | str],
    cpu: str = "cortex-m55",
    flags: Sequence[str] = ("-O3",),
    compiler: str = GCC,
    timeout: float = 120,
) -> Measurement:
    """Measure one call of `bench_run`. The sources may also be object files and archives."""
    if missing := [tool for tool in (compiler, GCC, _SIZE, _QEMU) if not shutil.which(tool)]:
        raise BuildError(
            f"running C for {cpu} needs {missing[0]}, which is not on the PATH. On Debian or "
            "Ubuntu, install gcc-arm-none-eabi, libnewlib-arm-none-eabi and qemu-system-arm"
        )
    cpu = _STAND_INS.get(cpu, cpu)
    board = BOARDS[cpu]
    with tempfile.TemporaryDirectory() as folder:
        firmware, parts = Path(folder, "firmware"), list(map(Path, sources))
        for index, source in enumerate(parts):
            if source.suffix == ".c":
                parts[index] = Path(folder, f"{index}.o")
                _output(*compiler_command(compiler, cpu), *flags, "-c", source, "-o", parts[index])
        places = f"--defsym=VECTORS={board.vectors},--defsym=FLASH={board.flash}"
        _output(
            *compiler_command(GCC, cpu),
            *("-Os", f"-DFPGAIO={board.fpgaio}u", "-nostartfiles", "--specs=nosys.specs"),
            f"-Wl,{places},--defsym=RAM={board.ram},--gc-sections,-z,noexecstack",
            *map(str, ("-T", HERE / "link.ld", HERE / "startup.c", *parts, "-lm", "-o", firmware)),
        )
        sizes = _section_sizes(firmware)
        *reports, results = _run(firmware, board, timeout)
    *ticks, hundredths, stack = struct.unpack("<4I", results)
    if (hundredths + 1) * board.hertz // 100 >= 1 << 32:
        raise OverflowError("the counter wrapped: measure fewer than a billion instructions")
    full, empty = (round(count * 1e9 / (board.hertz << _SHIFT)) for count in ticks)
    instructions = full - empty + 1  # An empty function has one instruction, its return.
    code, constants, data, bss = (sizes.get(s, 0) for s in (".text", ".rodata", ".data", ".bss"))
    return Measurement(instructions, code, constants + data, data + bss, stack, reports)


def _output(*command: Path | str, timeout: float | None = None) -> bytes:
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=timeout)
    if done.returncode:
        raise RuntimeError(f"{command[0]} exited with {done.returncode}\n{done.stderr.decode()}")
    return done.stdout


def _section_sizes(firmware: Path) -> dict[str, int]:
    rows = map(str.split, _output(_SIZE, "-A", firmware).decode().splitlines())
    return {row[0]: int(row[1]) for row in rows if len(row) == 3 and row[0].startswith(".")}


def _run(firmware: Path, board: Board, timeout: float) -> list[bytes]:
    """What the firmware reports. After a processor fault, QEMU exits with 3."""
    stream = _output(
        *(_QEMU, "-M", board.machine, "-icount", f"shift={_SHIFT},sleep=off"),
        *"-display none -serial none -monitor none -nic none".split(),
        *("-semihosting-config", "enable=on,target=native", "-kernel", firmware),
        timeout=timeout,
    )
    return split_reports(stream)


def split_reports(stream: bytes) -> list[bytes]:
    """The data of each call of `bench_report`."""
    reports = []
    while stream:
        end = 4 + int.from_bytes(stream[:4], "little")
        reports.append(stream[4:end])
        stream = stream[end:]
    return reports
