"""Builds generated C for a Cortex-M55, and runs it on QEMU with the simulator as the NPU."""

import re
import struct
import subprocess
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tosakit.backends.ethos_u.simulator import execute

HERE = Path(__file__).parent
CPU = ["-mcpu=cortex-m55", "-mfloat-abi=soft"]
STRICT = ["-Wall", "-Wextra", "-Wpedantic", "-Wconversion", "-Wshadow", "-Wcast-align", "-Werror"]
QEMU = (
    "timeout 120 qemu-system-arm -M mps3-an547 -display none -serial none -monitor none -nic none "
    "-semihosting-config enable=on,target=native -kernel"
).split()
_MAIN = """\
{includes}
void report(const void *data, uint32_t size);
void read_input(void *data, uint32_t size);
#define STATUS(call) do {{ int32_t status = (call); report(&status, 4); }} while (0)
int main(void) {{
{body}
return 0;
}}
"""


class HeaderPort(NamedTuple):
    """A port, as a firmware engineer learns of it from the header."""

    accessor: str
    name: str
    nhwc: bool
    dtype: np.dtype
    shape: tuple
    scale: np.float32 | None
    zero_point: int


def functions_of(header):
    """For each function that runs a model: its name, its inputs and its outputs."""
    text, found, ports = header.read_text(), [], {"Input": [], "Output": []}
    macros = dict(re.findall(r"^#define (\w+) (.*)", text, re.M))
    pattern = r'^/\* (Input|Output) "(.*?)"([^\n]*)\*/.*?\*(\w+)\(void\)|^int (\w+_run\w*)\('
    for side, name, notes, accessor, run in re.findall(pattern, text, re.M | re.S):
        if run:
            found.append((run, ports["Input"], ports["Output"]))
            ports = {"Input": [], "Output": []}
            continue
        facts = {key: macros.get(f"{accessor.upper()}_{key}") for key in ("TYPE", "SHAPE", "SCALE")}
        dtype = np.dtype({"float": "float32"}.get(facts["TYPE"], facts["TYPE"].removesuffix("_t")))
        shape = tuple(map(int, re.findall(r"\d+", facts["SHAPE"])))
        shape = shape[: int(macros[f"{accessor.upper()}_RANK"])]
        scale = facts["SCALE"] and np.float32(facts["SCALE"].removesuffix("f"))
        zero_point = int(macros.get(f"{accessor.upper()}_ZERO_POINT", "0").strip("()"))
        ports[side].append(
            HeaderPort(accessor, name, "NHWC" in notes, dtype, shape, scale, zero_point)
        )
    return found


def build(folder, statements, flags=()):
    """Links every source in a folder with a main() of these statements."""
    sources, includes = sorted(folder.glob("*.c")), ["-I", HERE, "-I", folder]
    headers = "\n".join(f'#include "{source.stem}.h"' for source in sources)
    (work := folder / "build").mkdir(exist_ok=True)
    (work / "main.c").write_text(_MAIN.format(includes=headers, body="\n".join(statements)))
    compiler = ["arm-none-eabi-gcc", *CPU, "-std=c99", "-Os", *includes, *flags]
    subprocess.run([*compiler, *STRICT, "-c", *sources], cwd=work, check=True)
    placing = ["--specs=rdimon.specs", "-Wl,--section-start=.vectors=0,-Ttext-segment=0x60000000"]
    parts = ["main.c", HERE / "board.c", *(f"{source.stem}.o" for source in sources)]
    subprocess.run([*compiler, *placing, *parts, "-lm", "-o", "firmware"], cwd=work, check=True)
    return work / "firmware"


def simulated_npu(commands, regions):
    execute(commands, dict(enumerate(regions)))
    return 0


def run(firmware, inputs=(), npu=simulated_npu):
    """What the firmware reports, given the bytes for each `read_input`."""
    reports, regions, inputs = [], [], iter(inputs)
    with subprocess.Popen(
        [*QEMU, firmware], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as board:
        try:
            while header := board.stdout.read(8):
                kind, size = struct.unpack("<II", header)
                data = board.stdout.read(size)
                match chr(kind):
                    case "R":
                        reports.append(data)
                    case "I":
                        board.stdin.write(given := next(inputs))
                        assert struct.pack("<I", len(given)) == data
                    case "M":
                        regions.append(np.frombuffer(data, np.uint8).copy())
                    case "C":
                        status = npu(data, regions)
                        board.stdin.write(regions[1].tobytes() + struct.pack("<i", status))
                        regions = []
                board.stdin.flush()
        except BaseException:
            board.terminate()
            raise
    assert board.returncode == 0
    return reports


def statuses(reports):
    return [struct.unpack("<i", report)[0] for report in reports]
