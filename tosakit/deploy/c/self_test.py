"""A function that checks a board against results that were recorded from the TOSA.

The board makes up the inputs by the same formula as `recording`, and compares checksums of the
outputs, so the test takes no flash for its tensors. Only floats cannot be compared so. Where a
delegate computes in float, its outputs are stored, and the board's must be near them. The stored
ones then take their place, so that the rest of the run is exact again.
"""

import zlib

import numpy as np

from tosa_ref import Array, TosaError
from tosakit.backends import Slot
from tosakit.deploy.c.bundle import Bundle, Function
from tosakit.deploy.c.processor import ProcessorCode
from tosakit.deploy.c.recording import FILL_IN_C, Call, recorded_calls, tested_functions
from tosakit.deploy.c.text import braced, byte_array, element_type, float_literal, indented
from tosakit.deploy.forms import size_bytes
from tosakit.deploy.plan import Buffer, Step
from tosakit.warning import warn

_FILLER = "0x5a"

_CHECKSUM = """\
/* This is the CRC-32 of zlib. */
static uint32_t checksum(const uint8_t *data, size_t bytes) {
    uint32_t sum = 0xffffffffu;
    for (size_t i = 0; i < bytes; i++) {
        sum ^= data[i];
        for (int bit = 0; bit < 8; bit++) sum = (sum >> 1) ^ (sum & 1 ? 0xedb88320u : 0);
    }
    return ~sum;
}"""

_AGREES = """\
static bool agrees(float found, float wanted, float tolerance) {
    return found == wanted || fabsf(found - wanted) <= tolerance || (isnan(found) && isnan(wanted));
}"""

_HELPERS = {"fill(": FILL_IN_C, "checksum(": _CHECKSUM, "agrees(": _AGREES}


def self_test(bundle: Bundle) -> str:
    name, stored = bundle.name, dict[bytes, str]()
    try:
        lines = [line for call in recorded_calls(bundle) for line in _replay(bundle, call, stored)]
        lines = ["int status;", *lines, "return 0;"]
    except (TosaError, ValueError) as error:
        warn(f"{name}_self_test cannot pass: no made-up input has a result: {error}", UserWarning)
        lines = [f"return {bundle.macro}_ERROR_INPUT;"]
    helpers = [text for helper, text in _HELPERS.items() if any(helper in line for line in lines)]
    arrays = (byte_array(array, content) for content, array in stored.items())
    parts = "".join(f"{part}\n\n" for part in (*helpers, *arrays))
    return f"""\
#ifndef {bundle.macro}_NO_SELF_TEST
{parts}/* The arena is filled before each run, so that earlier results cannot pass. */
{braced("static int replay(void)", lines)}

int {name}_self_test(void) {{
    int status = unready();
    if (status != 0) return status;
    {name}_reset();
    status = replay();
    {name}_reset();
    return status;
}}
#endif"""


def stored_bytes(bundle: Bundle) -> int:
    """The most flash that the self-test's data takes."""
    results = (
        buffer
        for function in tested_functions(bundle)
        for step in function.steps
        for buffer, _, _ in _inexact_results(function, step)
    )
    return sum(size_bytes(buffer.form) for buffer in results)


def _inexact_results(function: Function, step: Step) -> list[tuple[Buffer, Slot, float]]:
    """Each result that may differ from the interpreter's, with its place and its tolerance."""
    code = None if step.delegate is None else function.firmware[step.delegate]
    if not isinstance(code, ProcessorCode):
        return []
    tolerances = {"f": code.float_tolerance, "i": code.integer_tolerance}
    return [
        (buffer, slot, tolerance)
        for buffer, slot in zip(step.results, code.outputs)
        if (tolerance := tolerances.get(buffer.form.dtype.kind))
    ]


def _replay(bundle: Bundle, call: Call, stored: dict[bytes, str]) -> list[str]:
    function, values = call.function, call.values
    lines = [f"memset(arena, {_FILLER}, {bundle.macro}_ARENA_BYTES);"]
    lines += [fill.statement(bundle.address(function, fill.buffer)) for fill in call.fills]
    calls = [step for step in function.method.steps if step.delegate is not None]
    inexact = [_inexact_results(function, step) for step in calls]
    if not any(inexact):
        lines.append(f"if ((status = {function.name}()) != 0) return status;")
    else:
        lines.append("blocking = true;")
        for stage, results in enumerate(inexact):
            lines.append(f"if ((status = {function.stages}({stage})) != 0) return status;")
            replacing = []
            for buffer, slot, share in results:
                array = stored.setdefault(values[buffer].tobytes(), f"recorded{len(stored)}")
                lines += _comparison(buffer, values[buffer], f"arena + {slot.offset}", array, share)
                replacing.append(f"memcpy(arena + {slot.offset}, {array}, {slot.size_bytes});")
            lines += replacing
        lines.append(f"{function.stages}({len(calls)});")
    for buffer in function.outputs.values():
        found = f"checksum({bundle.address(function, buffer)}, {size_bytes(buffer.form)})"
        lines.append(f"if ({found} != {zlib.crc32(values[buffer].tobytes()):#x}u) return 1;")
    return lines


def _comparison(buffer: Buffer, value: Array, found: str, wanted: str, share: float) -> list[str]:
    reals = value.astype(np.float64) - (buffer.form.zero_point or 0)
    tolerance = share * np.abs(reals[np.isfinite(reals)]).max(initial=0)
    tolerance = tolerance if value.dtype.kind == "f" else max(tolerance, 1)
    lines = [
        f"{element_type(buffer)} found, wanted;",
        f"memcpy(&found, {found} + i * sizeof found, sizeof found);",
        f"memcpy(&wanted, {wanted} + i * sizeof wanted, sizeof wanted);",
        f"if (!agrees((float)found, (float)wanted, {float_literal(tolerance)})) return 1;",
    ]
    return [f"for (size_t i = 0; i < {value.size}; i++) {{", *indented(lines), "}"]
