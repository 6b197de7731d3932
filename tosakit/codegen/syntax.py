"""Pieces of C text."""

import math
import re
from collections.abc import Iterable, Sequence

import numpy as np

from tosa_ref import DType

C_TYPES = {
    DType.BOOL: "int8_t",
    DType.INT4: "int8_t",
    DType.INT8: "int8_t",
    DType.INT16: "tk_int16",
    DType.INT32: "tk_int32",
    DType.INT48: "tk_int64",
    DType.SHAPE: "tk_int64",
    DType.FP32: "tk_float",
}
"""The type of a tensor's elements in memory."""
_LONGEST_NAME = 48


def literal(value: float) -> str:
    if not isinstance(value, float):
        # C has no negative literals, so the least value of a type would get a wider type.
        return {-(2**31): "INT32_MIN", -(2**63): "INT64_MIN"}.get(value, str(int(value)))
    if math.isfinite(value):
        return f"{np.float32(value)!s}f"
    return "NAN" if math.isnan(value) else "INFINITY" if value > 0 else "-INFINITY"


def identifier(text: str) -> str:
    """Text of any kind as part of a C name."""
    return re.sub("[^A-Za-z0-9]+", "_", text)[-_LONGEST_NAME:].strip("_")


def linear(*terms: tuple[str, int], plus: int = 0) -> str:
    """A sum of expressions, each with a factor. The expression "0" is left out."""
    parts = [
        text if factor == 1 else f"{grouped(text)} * {factor}"
        for text, factor in terms
        if factor and text != "0"
    ]
    return " + ".join(parts + [str(plus)] * bool(plus)).replace("+ -", "- ") or "0"


def grouped(expression: str) -> str:
    return f"({expression})" if " " in expression else expression


def loop(
    index: str, stop: int | str, body: Iterable[str], step: int = 1, start: int | str = 0
) -> list[str]:
    """A loop that the compiler must not unroll, since flash is scarce."""
    advance = f"{index}++" if step == 1 else f"{index} += {step}"
    return [f"TK_LOOP for (int32_t {index} = {start}; {index} < {stop}; {advance}) {{", *body, "}"]


def loops(axes: Iterable[tuple[str, int]], body: Iterable[str]) -> list[str]:
    """Nested loops, the outermost first. An index that is the text "0" needs none."""
    lines = list(body)
    for index, extent in reversed(list(axes)):
        if index != "0":
            lines = loop(index, extent, lines)
    return lines


def indices(names: Iterable[str], extents: Iterable[int]) -> list[tuple[str, int]]:
    """Axes for `loops`. An axis of one element has the index "0"."""
    return [("0" if extent == 1 else name, extent) for name, extent in zip(names, extents)]


def by_processor(
    portable: Sequence[str], helium: Sequence[str] | None = None, dsp: Sequence[str] | None = None
) -> list[str]:
    """Alternatives of which the preprocessor keeps the best that the processor can run."""
    lines: list[str] = []
    for macro, body in (("TK_HELIUM", helium), ("TK_DSP", dsp)):
        if body is not None:
            lines += [f"#{'elif' if lines else 'if'} {macro}", *body]
    return [*lines, "#else", *portable, "#endif"] if lines else list(portable)


def assembly(
    instructions: Iterable[str],
    updated: Iterable[str],
    temporaries: Iterable[str] = (),
    clobbered: Iterable[str] = (),
    low: Iterable[str] = (),
) -> list[str]:
    """Inline assembly, which refers to a C variable `x` in a register as `%[x]`.

    The variables in `low` are updated too, and lie in the first eight registers.
    """
    operands = [f'[{name}] "+l"({name})' for name in low]
    operands += [f'[{name}] "+r"({name})' for name in updated]
    operands += [f'[{name}] "=&r"({name})' for name in temporaries]
    return [
        "__asm__ volatile(",
        *(f'    "{instruction}\\n"' for instruction in instructions),
        f"    : {', '.join(operands)}",
        "    : : " + ", ".join(f'"{name}"' for name in (*clobbered, "cc", "memory")) + ");",
    ]


def indented(lines: Iterable[str]) -> str:
    """Lines as text, each indented by the braces that are open around it."""
    depth, text = 0, []
    for line in lines:
        depth -= line.startswith("}")
        text.append(line if line.startswith("#") else "    " * depth + line)
        depth += line.endswith("{")
    return "\n".join(text) + "\n"
