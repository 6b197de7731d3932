"""C that takes a tensor from one port's form to another's, with the program's own rounding."""

import math

import torch

from tosakit.deploy import DeployError
from tosakit.deploy.c.text import element_type, float_literal
from tosakit.deploy.plan import Buffer


def conversion(source: Buffer, result: Buffer, start: str, to: str) -> list[str]:
    """`start` and `to` are the addresses of the two buffers."""
    old, new, element = source.form, result.form, element_type(result)
    if old.is_quantized and old.host_dtype in (torch.float16, torch.bfloat16):
        raise DeployError(
            f"C cannot round {source.name!r} to {old.host_dtype} on its way from one port to "
            "another, as the program does: compile the model in float32"
        )
    value = "from"
    if old.is_quantized:
        value = f"((float)from - ({old.zero_point})) * {float_literal(old.scale or 0)}"
    lines = [f"{element_type(source)} from;", f"{element} to;"]
    lines.append(f"memcpy(&from, {start} + i * sizeof from, sizeof from);")
    if new.is_quantized:
        low, high = new.integer_range
        scaled = f"{value} * {float_literal(new.reciprocal)}"
        lines += [
            f"float level = rintf({scaled}) + ({new.zero_point});",
            f"if (level <= {low}.0f) to = {new.dtype.name.upper()}_MIN;",
            f"else if (level >= {high}.0f) to = {new.dtype.name.upper()}_MAX;",
            f"else to = ({element})level;",
        ]
    else:
        lines.append(f"to = ({element})({value});")
    lines.append(f"memcpy({to} + ({_position(source, result)}) * sizeof to, &to, sizeof to);")
    loop = f"for (size_t i = 0; i < {math.prod(old.shape)}; i++) {{"
    return [loop, *(f"    {line}" for line in lines), "}"]


def _position(source: Buffer, result: Buffer) -> str:
    """Where the source's element `i` goes. A change of layout transposes pixels and channels."""
    if source.form.nhwc == result.form.nhwc:
        return "i"
    _, channels, height, width = source.form.host_shape
    image, pixels = channels * height * width, height * width
    rows, columns = (pixels, channels) if source.form.nhwc else (channels, pixels)
    return f"i / {image} * {image} + i % {columns} * {rows} + i % {image} / {columns}"
