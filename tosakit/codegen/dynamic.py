"""Rewrites operators whose zero points, scales or tables are known only at run time.

The layers are written for constants, so such an operator becomes a few that they know. Only MUL's
shift and PAD's value have no such form, and become a last input instead.
"""

from dataclasses import replace

from tosa_ref import Array, DType, Graph, Node, Op, const, make, originating
from tosa_ref.ir.operators import PRODUCTS

_INT16, _INT32 = DType.INT16, DType.INT32


def without_dynamic_operands(graph: Graph) -> Graph:
    new: dict[Node, Node] = {}

    def transform(node: Node, inputs: tuple[Node, ...]) -> Node:
        attrs = {**node.attrs, **{name: new[node.attrs[name]] for name in node.dynamic}}
        new[node] = replace(node, inputs=inputs, attrs=attrs, dynamic=())
        if node.dynamic:
            with originating(node.origins):
                new[node] = _static(new[node])
        return new[node]

    return graph.mapped(transform) if any(node.dynamic for node in graph.nodes) else graph


def _static(node: Node) -> Node:
    x, attrs = node.inputs[0], node.attrs
    if node.op == Op.RESCALE:
        return _rescale(node)
    if node.op == Op.TABLE:
        return _table(x, attrs["table"])
    if node.op == Op.PAD:
        return _with(node, (x, _reshaped(attrs["pad_const"], ())), pad_const=0)
    if node.op == Op.MUL:
        # TOSA allows no shift but 0 for any other type.
        shift = [_operand(attrs["shift"], node)] * (x.dtype is _INT32)
        return _with(node, (*node.inputs, *shift), shift=0)
    zeros = {name: 0 for name in attrs if name.endswith("_zp")}
    if node.op in PRODUCTS:
        first, second = ("a_zp", "b_zp") if node.op == Op.MATMUL else ("input_zp", "weight_zp")
        centred = _centred(x, attrs[first]), _centred(node.inputs[1], attrs[second])
        return _with(node, (*centred, *node.inputs[2:]), **zeros)
    wide = _centred(x, attrs["input_zp"])
    y = replace(_with(node, (wide,), **zeros), dtype=wide.dtype)
    return y if wide is x else _narrowed(_cast(y, _INT32), attrs["output_zp"], x.dtype)


def _with(node: Node, inputs: tuple[Node, ...], **attrs: object) -> Node:
    """The types are not checked, since the layers take more of them than TOSA does."""
    return replace(node, inputs=inputs, attrs={**node.attrs, **attrs})


def _cast(x: Node, dtype: DType) -> Node:
    return x if x.dtype is dtype else make(Op.CAST, x, out_type=dtype)


def _reshaped(x: Node, shape: tuple[int, ...]) -> Node:
    return make(Op.RESHAPE, x, shape=shape)


def _operand(value: Node | Array | int, like: Node) -> Node:
    """A number, or one for each channel, as int32 that broadcasts against a tensor."""
    node = _cast(value, _INT32) if isinstance(value, Node) else const(value, _INT32)
    return _reshaped(node, (*(1,) * like.rank, node.size)[1:])


def _apply(op: Op, x: Node, value: Node | int) -> Node:
    return make(op, x, _operand(value, x))


def _centred(x: Node, zero_point: Node | int) -> Node:
    """Less its zero point, which TOSA allows only for int8."""
    if x.dtype is not DType.INT8:
        return x
    return _cast(_apply(Op.SUB, _cast(x, _INT32), zero_point), _INT16)


def _narrowed(x: Node, zero_point: Node | int, dtype: DType, unsigned: bool = False) -> Node:
    (low, high), offset = dtype.limits, _operand(zero_point, x)
    if unsigned:
        low, high, offset = 0, high - low, _apply(Op.BITWISE_AND, offset, high - low)
    return _cast(_apply(Op.MINIMUM, _apply(Op.MAXIMUM, make(Op.ADD, x, offset), low), high), dtype)


def _rescale(node: Node) -> Node:
    (x,), attrs = node.inputs, node.attrs
    if (bits := x.dtype.bits) < 32:
        both = _cast(x, _INT32), _operand(attrs["input_zp"], x)
        mask = 2**bits - 1 if attrs["input_unsigned"] else -1
        x = make(Op.SUB, *(_apply(Op.BITWISE_AND, each, mask) for each in both))
    inputs = x, _operand(attrs["multiplier"], x), _operand(attrs["shift"], x)
    product = Node(Op.MUL, inputs, {"rounding_mode": attrs["rounding_mode"]}, _INT32, x.shape)
    return _narrowed(product, attrs["output_zp"], node.dtype, attrs["output_unsigned"])


def _table(x: Node, table: Node) -> Node:
    def entry(index: Node, offset: int) -> Node:
        places = _reshaped(_apply(Op.ADD, index, offset), (1, x.size))
        return _reshaped(make(Op.GATHER, _reshaped(table, (1, table.size, 1)), places), x.shape)

    wide = _cast(x, _INT32)
    if x.dtype is DType.INT8:
        return entry(wide, 128)
    upper = _apply(Op.ARITHMETIC_RIGHT_SHIFT, wide, 7)
    base, following = (_cast(entry(upper, offset), _INT32) for offset in (256, 257))
    rise = make(Op.MUL, make(Op.SUB, following, base), _apply(Op.BITWISE_AND, wide, 127))
    return make(Op.ADD, _apply(Op.MUL, base, 128), rise)
