"""C that takes values from one port's form to another's, with the program's own rounding."""

import math

import torch

from tosakit.deploy.c.text import element_type, float_literal, indented
from tosakit.deploy.plan import Buffer
from tosakit.runtime.ports import Port


def dequantized(value: str, form: Port) -> str:
    """An expression for the real value of an integer."""
    return f"((float){value} - ({form.zero_point})) * {float_literal(form.scale or 0)}"


def quantizing(value: str, buffer: Buffer) -> list[str]:
    """Statements that round a real value into the variable `to`. NaN gives the least integer."""
    form, limit = buffer.form, buffer.form.dtype.name.upper()
    low, high = form.integer_range
    return [
        f"float level = rintf({value} * {float_literal(form.reciprocal)}) + ({form.zero_point});",
        f"if (level >= {high}.0f) to = {limit}_MAX;",
        f"else if (level > {low}.0f) to = ({element_type(buffer)})level;",
        f"else to = {f'{limit}_MIN' if low else 0};",
    ]


def conversion(source: Buffer, result: Buffer, start: str, to: str) -> list[str]:
    """`start` and `to` are the addresses of the two buffers."""
    old, element, value = source.form, element_type(result), "from"
    lines = [f"{element_type(source)} from;", f"{element} to;"]
    lines.append(f"memcpy(&from, {start} + i * sizeof from, sizeof from);")
    if old.host_dtype in (torch.float16, torch.bfloat16) or old.is_quantized:
        lines.append(f"float real = {dequantized('from', old) if old.is_quantized else 'from'};")
        lines += _rounding(old.host_dtype)
        value = "real"
    if result.form.is_quantized:
        lines += quantizing(value if value == "real" else f"(float){value}", result)
    else:
        lines.append(f"to = ({element}){value};")
    lines.append(f"memcpy({to} + ({_position(source, result)}) * sizeof to, &to, sizeof to);")
    return [f"for (size_t i = 0; i < {math.prod(old.shape)}; i++) {{", *indented(lines), "}"]


def _rounding(dtype: torch.dtype) -> list[str]:
    """Statements that round `real` to the model's own type, if that is a narrower float."""
    if dtype not in (torch.float16, torch.bfloat16):
        return []
    info = torch.finfo(dtype)
    digits, least = 1 - round(math.log2(info.eps)), math.frexp(info.tiny)[1]
    return [
        "int step = 0;",
        "(void)frexpf(real, &step);",
        f"step = (step < {least} ? {least} : step) - {digits};",
        "real = ldexpf(rintf(ldexpf(real, -step)), step);",
        f"if (fabsf(real) > {float_literal(info.max)}) real *= INFINITY;",
    ]


def _position(source: Buffer, result: Buffer) -> str:
    """Where the source's element `i` goes. A change of layout transposes pixels and channels."""
    if source.form.nhwc == result.form.nhwc:
        return "i"
    _, channels, height, width = source.form.host_shape
    image, pixels = channels * height * width, height * width
    rows, columns = (pixels, channels) if source.form.nhwc else (channels, pixels)
    return f"i / {image} * {image} + i % {columns} * {rows} + i % {image} / {columns}"
