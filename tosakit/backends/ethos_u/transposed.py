"""A transposed convolution as ordinary ones, whose outputs are the pixels of the larger image.

Vela gives a transposed convolution no scale for each channel, so it writes the accumulators out
and rescales them in passes of their own. A U55 also multiplies by the zeros between the pixels.
"""

import numpy as np

from lowering.build import rebuilt
from lowering.value import Value
from tosa_ref import Node, Op, const, make
from tosakit.backends.ethos_u.forms import concatenated


def as_ordinary_convolutions(rescale: Node) -> Node | None:
    """One convolution for each row of the block that an input pixel becomes, side by side."""
    (layer,) = rescale.inputs
    x, weight, bias = layer.inputs
    (down, across), (top, _, left, _) = layer.attrs["stride"], layer.attrs["out_pad"]
    if top > 0 or left > 0 or bias.op != Op.CONST:
        return None
    outputs, height, width, channels = weight.shape
    extra = [(0, 0), (0, -height % down), (0, -width % across), (0, 0)]
    taps = np.pad(weight.array, extra, constant_values=layer.attrs["weight_zp"])
    taps = taps.reshape(outputs, -1, down, taps.shape[2] // across, across, channels)
    # As [row in the block, column in the block and output, tap down, tap across, input].
    taps = taps[:, ::-1, :, ::-1].transpose(2, 4, 0, 1, 3, 5)
    taps = taps.reshape(down, across * outputs, *taps.shape[3:])
    rows = max(-(-(layer.shape[1] - top) // down), x.shape[1])
    columns = max(-(-(layer.shape[2] - left) // across), x.shape[2])
    attrs = {
        "stride": (1, 1),
        "dilation": (1, 1),
        **{name: layer.attrs[name] for name in ("input_zp", "weight_zp")},
    }
    biases = const(np.tile(np.broadcast_to(bias.array, outputs), across), bias.dtype)
    names = ("multiplier", "shift") if rescale.attrs["per_channel"] else ()
    scales = {name: np.tile(rescale.attrs[name], across) for name in names}

    def row_of_block(row: int) -> Value:
        # Where the stride does not divide the kernel, the last rows of a block have one tap fewer.
        own = taps[row, :, -max(len(range(row, height, down)), 1) :]
        pad = own.shape[1] - 1, rows - x.shape[1], own.shape[2] - 1, columns - x.shape[2]
        total = make(Op.CONV2D, x, const(own, weight.dtype), biases, pad=pad, **attrs)
        return Value(rebuilt(rescale, (total,), **scales))

    y = concatenated([row_of_block(row) for row in range(down)], 2)
    y = y.reshape(x.shape[0], rows * down, columns * across, outputs)
    return y.narrow(1, -top, layer.shape[1]).narrow(2, -left, layer.shape[2]).node
