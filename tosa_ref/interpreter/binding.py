"""From a node to a function of its operands' arrays."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from tosa_ref.errors import TosaError
from tosa_ref.interpreter.kernels import ARITHMETIC, KERNELS, KERNELS_0_80, Kernel, products
from tosa_ref.interpreter.segments import ON_FLOATS, is_native, new_segment
from tosa_ref.ir.dtypes import NARROW_FLOATS, Array, DType
from tosa_ref.ir.nodes import Node, const, placeholder
from tosa_ref.ir.operators import CONSTANTS, Op
from tosa_ref.ir.table import make


def bind(node: Node, overrides: Mapping[str, Kernel] = {}, version: str = "1.0") -> Kernel:
    if node.dynamic:
        return partial(_run_dynamic, node, overrides)
    if node.op in overrides:
        return partial(overrides[node.op], **node.attrs)
    if node.op in CONSTANTS:
        return lambda: node.array
    if is_native(node):
        return _native(node, version)
    if node.op in ON_FLOATS and node.dtype.is_float:
        return _native_widened(node)
    if node.op not in KERNELS:
        raise TosaError("there is no kernel for this operator")
    kernel = (KERNELS_0_80 if version == "0.80" else KERNELS)[node.op]
    narrow = node.op in ARITHMETIC and node.inputs[0].dtype in NARROW_FLOATS
    if node.op in products.KERNELS:
        # These widen their own operands: the weights only once, and the bias after the rounding.
        product = partial(kernel, **node.attrs, cache=[] if _is_fixed(node.inputs[1]) else None)
        return lambda *arrays: product(*arrays).astype(node.dtype.numpy, copy=False)
    bound = partial(kernel, **node.attrs) if node.attrs else kernel
    return partial(_run_widened, bound, node) if narrow and node.results is None else bound


def _native(node: Node, version: str = "1.0") -> Kernel:
    inputs = tuple([placeholder("", *operand.type) for operand in node.inputs])
    alone = replace(node, inputs=inputs)
    segment = new_segment([alone], [alone], {}, version)
    return lambda *arrays: segment.run(arrays)[0]


def _native_widened(node: Node) -> Kernel:
    inputs = tuple([placeholder("", DType.FP32, operand.shape) for operand in node.inputs])
    kernel = _native(replace(node, inputs=inputs, dtype=DType.FP32))
    if node.op != Op.DEPTHWISE_CONV2D:
        return partial(_run_widened, kernel, node)
    zero, dtype = np.zeros(1, np.float32), node.dtype.numpy
    return lambda x, w, bias: products.with_bias(kernel(x, w, zero), bias).astype(dtype)


def _is_fixed(node: Node) -> bool:
    while node.op in (Op.RESHAPE, Op.TRANSPOSE, Op.CAST, Op.IDENTITY) and not node.dynamic:
        node = node.inputs[0]
    return node.op in CONSTANTS


def _run_widened(kernel: Kernel, node: Node, *arrays: Array) -> Array:
    result = kernel(*[array.astype(np.float32) for array in arrays])
    return np.asarray(result).astype(node.dtype.numpy)


def _run_dynamic(node: Node, overrides: Mapping[str, Kernel], *arrays: Array) -> Any:
    """Build the operator again with this run's values, which repeats its checks."""
    count = len(node.inputs)
    attrs = {name: value for name, value in node.attrs.items() if name != "out_shape"}
    for name, array in zip(node.dynamic, arrays[count:]):
        attrs[name] = const(array, attrs[name].dtype)
    try:
        known = make(node.op, *node.inputs, **attrs)
    except TosaError as error:
        raise TosaError(str(error).removeprefix(f"{node.op}: ")) from None
    if known.type != node.type:
        raise TosaError(f"the result is {known.type}, but is declared as {node.type}")
    return bind(replace(known, name=node.name), overrides)(*arrays[:count])
