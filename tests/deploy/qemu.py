"""Builds generated C for a Cortex-M55, and runs it on QEMU with the simulator as the NPU."""

import re
import struct
import subprocess
from pathlib import Path
from typing import NamedTuple

import numpy as np

from examples.firmware import run_on_qemu
from examples.firmware.run_on_qemu import simulated_npu

HERE = Path(__file__).parent
EXAMPLE = Path(run_on_qemu.__file__).parent
DRIVER = EXAMPLE / "simulated_npu"
CPU = ["-mcpu=cortex-m55", "-mfloat-abi=hard"]
STRICT = ["-Wall", "-Wextra", "-Wpedantic", "-Wconversion", "-Wshadow", "-Wcast-align", "-Werror"]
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
    sources, includes = sorted(folder.glob("*.c")), ["-I", DRIVER, "-I", folder]
    headers = "\n".join(f'#include "{source.stem}.h"' for source in sources)
    (work := folder / "build").mkdir(exist_ok=True)
    (work / "main.c").write_text(_MAIN.format(includes=headers, body="\n".join(statements)))
    compiler = ["arm-none-eabi-gcc", *CPU, "-std=c99", "-Os", *includes, *flags]
    subprocess.run([*compiler, *STRICT, "-c", *sources], cwd=work, check=True)
    placing = ["--specs=rdimon.specs", "-Wl,--section-start=.vectors=0,-Ttext-segment=0x60000000"]
    parts = [
        "main.c",
        HERE / "board.c",
        DRIVER / "driver.c",
        *(f"{source.stem}.o" for source in sources),
    ]
    subprocess.run([*compiler, *placing, *parts, "-lm", "-o", "firmware"], cwd=work, check=True)
    return work / "firmware"


def run(firmware, inputs=(), npu=simulated_npu):
    """What the firmware reports, given the bytes for each `read_input`."""
    reports, inputs = [], iter(inputs)

    def answer(kind, data):
        if kind == "R":
            reports.append(data)
            return b""
        given = next(inputs)
        assert struct.pack("<I", len(given)) == data
        return given

    assert run_on_qemu.run(firmware, npu, answer) == 0
    return reports


def statuses(reports):
    return [struct.unpack("<i", report)[0] for report in reports]
