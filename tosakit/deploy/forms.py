"""The form in which a tensor lies in a device's memory: its layout, type, scale and zero point.

A form is a `Port`, of which the name does not count. One of the model's tensors may be needed in
several forms.
"""

import math
from dataclasses import replace

import numpy as np
import torch

from tosakit.runtime.ports import Port, dtype_name


def plain_form(shape: tuple[int, ...], dtype: torch.dtype) -> Port:
    """The form of a tensor as the model has it."""
    pairs = (2,) if dtype.is_complex else ()
    return Port("", (*shape, *pairs), np.dtype(dtype_name(dtype.to_real())), dtype)


def anonymous(form: Port) -> Port:
    """Without the fields that make no difference to the bytes, so that forms can be compared."""
    return replace(form, name="", limits=None, holds_masks=False)


def size_bytes(form: Port) -> int:
    return math.prod(form.shape) * form.dtype.itemsize


def keeps_bytes(source: Port, wanted: Port) -> bool:
    """Whether going from one form to the other, by way of the model's type, changes nothing."""
    host = source.host_dtype.to_real()
    if source.is_quantized or wanted.is_quantized:
        # A float32 gives back every 16-bit integer. A narrower float, or a wider integer, may not.
        exact = source.dtype.itemsize <= 2 and (host.itemsize >= 4 or not host.is_floating_point)
        return exact and anonymous(source) == anonymous(wanted)
    rounds = host.is_floating_point and host.itemsize < source.dtype.itemsize
    return not rounds and (source.dtype, source.nhwc) == (wanted.dtype, wanted.nhwc)
