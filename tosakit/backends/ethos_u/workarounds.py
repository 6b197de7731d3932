"""The forms that Vela 5.2 compiles wrongly, without a warning, and an equal form for each.

The commands for such a form give wrong results, or are ones that the hardware does not allow.
This is the whole list. Each function's docstring states the fault, and names the place in Vela's
source (under ethosu/regor) where that is known. The tests remove each entry of `WORKAROUNDS` in
turn, and show that the check on the simulator then catches the fault.

Vela removes every RESHAPE before it does anything else, so patterns look through them.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from lowering.build import behind, cast, rebuilt, transpose
from lowering.passes.rules.algebra import has_scale_one
from lowering.value import Value, concat, elementwise, maximum, minimum
from quantizer.forms.tables import SEGMENT_LENGTH
from tosa_ref import DType, Graph, Node, Op, const, originating, placeholder
from tosa_ref.ir.operators import BROADCASTING, CONVOLUTIONS, POOLS, REDUCTIONS, VIEWS
from tosakit.backends.ethos_u.barriers import copied, idle
from tosakit.backends.ethos_u.forms import with_merged_axes
from tosakit.backends.ethos_u.limits import MAX_DILATION, MAX_STRIDE, NATIVE_RANK

Readers: TypeAlias = Mapping[Node, Sequence[Node]]
Rewrite: TypeAlias = Callable[[Node, Readers], Node | None]

# The U65 has the U55's operators, and Vela treats the two alike.
_U55, _U85 = ("ethos-u55", "ethos-u65"), ("ethos-u85",)
_WITHOUT_TABLE_RAM = ("ethos-u55-32", "ethos-u55-64")
_TWO_CORES = ("ethos-u65-512",)
_WRITE_SLICES = (Op.CONCAT, Op.PAD)
# Vela may write the results of these with several operations.
_IN_PIECES = (*_WRITE_SLICES, Op.TILE, Op.RESIZE)
# Vela splits a window that is larger than this into several.
_MAX_KERNEL = 8
_TALLEST_KERNEL: dict[str, int] = {Op.CONV2D: 64, Op.TRANSPOSE_CONV2D: 64, Op.MAX_POOL2D: 256}
_SIDEWAYS = (0, 2, 1, 3)
_MOST_SLICES = 16
_LONGEST_SHIFT = 31
_REDUCING = (*REDUCTIONS, Op.ARGMAX)
_FUSED_AWAY = (Op.RESHAPE, Op.RESCALE)
_REORDERING = (Op.RESHAPE, Op.TRANSPOSE, Op.REVERSE)
# Among the readers of a graph's output, this stands for whoever runs the graph.
_OUTSIDE = placeholder("outside", DType.INT8, ())
_ACTIVATIONS = (Op.TABLE, Op.CLAMP)


class Workaround(NamedTuple):
    npus: tuple[str, ...]
    """How the names of the NPUs that need it begin."""
    ops: frozenset[str]
    rewrite: Rewrite


WORKAROUNDS: dict[str, Workaround] = {}


def avoid_faults(graph: Graph, accelerator: str) -> Graph:
    for workaround in WORKAROUNDS.values():
        if accelerator.startswith(workaround.npus):
            graph = _applied(workaround, graph)
    return graph


def _applied(workaround: Workaround, graph: Graph) -> Graph:
    if not any(node.op in workaround.ops for node in graph.nodes):
        return graph
    readers = {
        node: users + [_OUTSIDE] * (node in graph.outputs) for node, users in graph.users.items()
    }

    def visit(old: Node, inputs: tuple[Node, ...]) -> Node:
        node = rebuilt(old, inputs)
        readers[node] = readers[old]
        if node.op in workaround.ops:
            with originating(old.origins):
                node = workaround.rewrite(node, readers) or node
            readers[node] = readers[old]
        return node

    return graph.mapped(visit)


def _fault(npus: tuple[str, ...], *ops: str) -> Callable[[Rewrite], Rewrite]:
    def register(rewrite: Rewrite) -> Rewrite:
        WORKAROUNDS[rewrite.__name__] = Workaround(npus, frozenset(ops), rewrite)
        return rewrite

    return register


def _source(x: Node) -> Node:
    return behind(x, (Op.RESHAPE,))


def _with_barriers(node: Node, needs_one: Callable[[Node], bool]) -> Node:
    """The node with a barrier before each operand whose source needs one."""
    return rebuilt(node, tuple(idle(x) if needs_one(_source(x)) else x for x in node.inputs))


def _before_movement(activation: Node) -> Node:
    """An activation, moved to before the operators that only reorder its operand."""
    moves = [activation.inputs[0]]
    while moves[-1].op in _REORDERING:
        moves.append(moves[-1].inputs[0])
    result = rebuilt(activation, (moves.pop(),))
    for move in reversed(moves):
        result = rebuilt(move, (result,))
    return result


def _is_wide_rescale(node: Node) -> bool:
    return node.op == Op.RESCALE and DType.INT32 in (node.dtype, node.inputs[0].dtype)


def _widens_to_int32(node: Node) -> bool:
    return node.op in (Op.RESCALE, Op.CAST) and node.inputs[0].dtype.bits < 32


def _is_a_factor(rescale: Node, readers: Readers) -> bool:
    """Whether it only widens an operand of a MUL, which the NPU then reads as it was."""
    if [reader.op for reader in readers[rescale]] != [Op.MUL]:
        return False
    (product,) = readers[rescale]
    factors = product.inputs
    only_widen = all(has_scale_one(x) for x in factors)
    return (
        only_widen
        and {x.inputs[0].dtype for x in factors} in ({DType.INT8}, {DType.INT16})
        and all(len(readers[x]) == 1 for x in factors)
        and [reader.op for reader in readers[product]] == [Op.RESCALE]
    )


def _ends_a_convolution(rescale: Node, readers: Readers) -> bool:
    """Whether a RESCALE is sure to be fused into the operator before it, and so is safe."""
    producer = rescale.inputs[0]
    return producer.op in CONVOLUTIONS and len(readers[producer]) == 1


def _ends_a_table(rescale: Node, readers: Readers) -> bool:
    """Whether a RESCALE only drops a 16-bit table's fraction bits. Vela fuses it into the table."""
    table, multiplier, shift = (
        rescale.inputs[0],
        rescale.attrs["multiplier"],
        rescale.attrs["shift"],
    )
    if table.op != Op.TABLE or len(readers[table]) > 1 or rescale.dtype is not DType.INT16:
        return False
    return bool((multiplier == 2.0**shift / SEGMENT_LENGTH).all())


# These three come first, because they add movement that the others may have to guard.
@_fault(_U55, Op.REVERSE)
def reverse_of_int32(node: Node, _: Readers) -> Node | None:
    """A REVERSE becomes a pooling, which the hardware lacks for int32 (see SUPPORTED_OPS.md)."""
    if node.dtype is not DType.INT32:
        return None
    x, axis = Value(node.inputs[0]), node.attrs["axis"]
    rows = x.reshape(math.prod(x.shape[:axis]), x.shape[axis], -1)
    return _reversed_by_slices(rows).reshape(*x.shape).node


def _reversed_by_slices(x: Value) -> Value:
    """Reverses the middle of three axes. A long one is cut into runs, which are all reversed."""
    outer, length, inner = x.shape
    run = -(-length // _MOST_SLICES)
    runs, rest = divmod(length, run)
    body = x.narrow(1, 0, runs * run)
    if run > 1:
        body = _reversed_by_slices(body.reshape(outer * runs, run, inner)).reshape(outer, -1, inner)
    parts = [body.narrow(1, index * run, run) for index in reversed(range(runs))]
    ends = [_reversed_by_slices(x.narrow(1, runs * run, rest))] if rest else []
    return concat([*ends, *parts], 1)


@_fault(_U55, Op.MAX_POOL2D, Op.RESCALE)
def tall_kernel(node: Node, _: Readers) -> Node | None:
    """Vela passes on a kernel that is taller than SUPPORTED_OPS.md allows. It may be wider.

    A convolution is turned together with its RESCALE, because an int48 cannot be transposed.
    """
    layer = node.inputs[0] if node.op == Op.RESCALE else node
    if layer.op not in _TALLEST_KERNEL:
        return None
    (x, *constants), attrs = layer.inputs, layer.attrs
    height, width = attrs.get("kernel") or constants[0].shape[1:3]
    if not width <= _TALLEST_KERNEL[layer.op] < height:
        return None
    pairs = {key: attrs[key][::-1] for key in ("kernel", "stride", "dilation") if key in attrs}
    pads = {key: attrs[key][2:] + attrs[key][:2] for key in ("pad", "out_pad") if key in attrs}
    if constants:
        constants[0] = const(constants[0].array.transpose(_SIDEWAYS), constants[0].dtype)
    turned = rebuilt(layer, (transpose(x, _SIDEWAYS), *constants), **pairs, **pads)
    return transpose(turned if layer is node else rebuilt(node, (turned,)), _SIDEWAYS)


@_fault(_U85, Op.SLICE)
def slice_of_high_rank(node: Node, _: Readers) -> Node | None:
    """A MATMUL that takes over a SLICE of more than four axes forgets its offset in the first.

    See DecomposeMatmul in compiler/scheduler_decompose.cpp. Merging axes costs nothing.
    """
    return with_merged_axes(node, NATIVE_RANK)


@_fault(_TWO_CORES, Op.REDUCE_SUM)
def sum_of_bricks(node: Node, _: Readers) -> Node | None:
    """Two cores cannot sum channels that are stored in bricks, but Vela avoids that only for int32.

    See UpdateSchedulerTensor in compiler/scheduler.cpp. The barrier keeps it from fusing the
    operator that widens the values.
    """
    return _with_barriers(node, _widens_to_int32)


@_fault(_U55, Op.ARITHMETIC_RIGHT_SHIFT)
def shift_that_rounds(node: Node, _: Readers) -> Node | None:
    """A right shift always rounds, even with round=false (see Vela's SUPPORTED_OPS.md).

    Half a step is subtracted first. Values too low for that give the same result as the lowest
    that is not.
    """
    if node.attrs["round"]:
        return None
    x, shift = (Value(operand).cast(DType.INT32) for operand in node.inputs)
    half = elementwise(Op.LOGICAL_LEFT_SHIFT, minimum(shift, 1), maximum(shift - 1, 0))
    lowered = maximum(x, half + DType.INT32.limits[0]) - half
    return elementwise(Op.ARITHMETIC_RIGHT_SHIFT, lowered, shift, round=True).cast(node.dtype).node


@_fault(_U55 + _U85, Op.MUL)
def product_that_rounds_twice(node: Node, _: Readers) -> Node | None:
    """A MUL with a shift above 31 rounds twice, so about 3% of its results are off by one.

    The file then rounds twice too, in two operators. Only quantized values have such a shift, so
    this costs no exactness, though it is the one form here that is not equal to the last bit.
    """
    if (excess := node.attrs["shift"] - _LONGEST_SHIFT) <= 0:
        return None
    product = Value(rebuilt(node, node.inputs, shift=_LONGEST_SHIFT))
    return elementwise(Op.ARITHMETIC_RIGHT_SHIFT, product, excess, round=True).node


@_fault(_U55, *BROADCASTING)
def both_operands_broadcast(node: Node, _: Readers) -> Node | None:
    """Vela expands the first operand, but by the shape that it had before a RESHAPE.

    See ReplaceBroadcastWithAdd in compiler/graphir_optimiser.cpp. The operand that repeats along
    outer axes is tiled instead, which takes the fewest copies.
    """
    if any(x.shape == node.shape for x in node.inputs):
        return None
    tiled = max(node.inputs, key=lambda x: x.shape[::-1])
    expanded = Value(tiled).expand(*node.shape).node
    return rebuilt(node, tuple(expanded if x is tiled else x for x in node.inputs))


@_fault(_U55, Op.REDUCE_MIN)
def minimum_beside_a_reshape(node: Node, readers: Readers) -> Node | None:
    """REDUCE_MIN is built from subtractions, which take the shapes on the far side of a RESHAPE.

    Vela also fails if it has fused a widening RESCALE into one. See RewriteReduceMin in
    compiler/graphir_optimiser.cpp.
    """
    return idle(node) if any(reader.op in _FUSED_AWAY for reader in readers[node]) else None


@_fault(_U55, Op.RESCALE)
def wide_rescale_of_a_slice(node: Node, readers: Readers) -> Node | None:
    """A RESCALE from or to int32 becomes a MUL, which forgets the offset of a SLICE before it.

    After a result that is written in pieces, it is split into one for each, with the same fault.
    See RewriteRescale and MakeSinglePathRescale in compiler/graphir_optimiser.cpp.
    """
    if not _is_wide_rescale(node) or _is_a_factor(node, readers):
        return None
    return _with_barriers(node, lambda x: behind(x, _FUSED_AWAY).op in (Op.SLICE, *_IN_PIECES))


@_fault(_U55 + _U85, Op.RESCALE)
def rescale_before_slices(node: Node, readers: Readers) -> Node | None:
    """A RESCALE with several readers is repeated for each, and takes over their SLICEs.

    It applies them to the shape before any RESHAPE, and as a U55's MUL it forgets their offsets.
    See MakeSinglePathRescale in compiler/graphir_optimiser.cpp.
    """
    final = list(readers[node])
    for reader in final:
        final += readers[reader] if reader.op == Op.RESHAPE else ()
    ops = [reader.op for reader in final if reader.op != Op.RESHAPE]
    at_risk = _is_wide_rescale(node) or len(ops) < len(final)
    sliced = len(ops) > 1 and Op.SLICE in ops
    return idle(node) if at_risk and sliced and not _ends_a_convolution(node, readers) else None


@_fault(_U55, *_WRITE_SLICES)
def wide_rescale_into_a_slice(node: Node, readers: Readers) -> Node | None:
    """That MUL also forgets where in a CONCAT or PAD it writes, and may leave the arena."""

    def is_a_multiplication(x: Node) -> bool:
        fused = _ends_a_convolution, _ends_a_table
        return _is_wide_rescale(x) and not any(ends(x, readers) for ends in fused)

    return _with_barriers(node, is_a_multiplication)


@_fault(_U55 + _U85, *_WRITE_SLICES)
def rescale_between_joins(node: Node, _: Readers) -> Node | None:
    """A RESCALE that is split among the pieces of one CONCAT or PAD forgets its place in the next.

    See MakeSinglePathRescale in compiler/graphir_optimiser.cpp.
    """
    return _with_barriers(
        node, lambda x: x.op == Op.RESCALE and _source(x.inputs[0]).op in _IN_PIECES
    )


@_fault(_U55 + _U85, *CONVOLUTIONS)
def zero_padding_before_a_convolution(node: Node, _: Readers) -> Node | None:
    """A PAD with the integer 0 becomes the convolution's own padding, which is the zero point.

    See ReplacePadByExplicitPadding in compiler/graphir_optimiser.cpp. A U55 also lacks such padding
    at a long stride, so Vela then fails.
    """
    x, *constants = node.inputs
    pad = _source(x)
    if pad.op != Op.PAD or pad.attrs["pad_const"]:
        return None
    harmless = not node.attrs["input_zp"] and max(node.attrs["stride"]) <= MAX_STRIDE
    return None if harmless else rebuilt(node, (idle(x), *constants))


@_fault(_U55 + _U85, *CONVOLUTIONS, *POOLS)
def split_window_over_a_slice(node: Node, _: Readers) -> Node | None:
    """A window that Vela has to split loses its top and left padding if it reads a SLICE.

    See the uses of ifmSlice.Initialize in compiler/scheduler_decompose.cpp.
    """
    attrs = node.attrs
    if node.op != Op.TRANSPOSE_CONV2D:
        is_split = (
            node.shape[0] > 1
            or max(attrs["stride"]) > MAX_STRIDE
            or max(attrs.get("dilation", (1,))) > MAX_DILATION
            or max(attrs.get("kernel", (1,))) > _MAX_KERNEL
            or (node.op == Op.DEPTHWISE_CONV2D and node.inputs[1].shape[-1] > 1)
        )
        if not is_split or not any(attrs["pad"][::2]):
            return None
    return _with_barriers(node, lambda x: x.op == Op.SLICE)


@_fault(_U55 + _U85, *_REDUCING)
def reduction_of_a_slice(node: Node, _: Readers) -> Node | None:
    """A reduction that Vela has to reshape forgets the offset of a SLICE before it.

    See DecomposeReduce in compiler/scheduler_decompose.cpp.
    """
    return _with_barriers(node, lambda x: behind(x, _FUSED_AWAY).op == Op.SLICE)


@_fault(_U55 + _U85, *_WRITE_SLICES)
def reduction_into_a_slice(node: Node, _: Readers) -> Node | None:
    """Such a reduction also forgets where in a CONCAT or PAD it writes."""
    return _with_barriers(node, lambda x: behind(x, _FUSED_AWAY).op in _REDUCING)


@_fault(_U55 + _U85, *_ACTIVATIONS)
def activation_after_movement(node: Node, readers: Readers) -> Node | None:
    """Vela fuses an activation into a TRANSPOSE or REVERSE, and then mishandles the pair.

    It takes the result for one that is written in order, so the next operation starts before the
    blocks that it reads are there: see CalcBlockDep in the register_cs_generator.cpp files. A U55
    also forgets the strides of a CONCAT or PAD after the pair, and the two smallest load the table
    past the end of their RAM.
    """
    move = _source(node.inputs[0])
    # Moved, a table with an int32 result would double the bytes to reorder.
    if move.op not in _REORDERING or len(readers.get(move, ())) > 1 or node.dtype is DType.INT32:
        return None
    return _before_movement(node)


@_fault(_WITHOUT_TABLE_RAM, Op.TABLE)
def table_after_a_transpose(node: Node, _: Readers) -> Node | None:
    """The two smallest U55s keep tables in RAM that a TRANSPOSE or MATMUL uses too.

    A table that was loaded before one of those is not loaded again. See PrepareCommand in
    architecture/ethosu55/ethos_u55_register_cs_generator.cpp.
    """
    if behind(node.inputs[0], (Op.RESHAPE, Op.TRANSPOSE, Op.RESCALE)).op == Op.MATMUL:
        return rebuilt(node, (copied(node.inputs[0]),))
    return _before_movement(node) if _source(node.inputs[0]).op == Op.TRANSPOSE else None


@_fault(_U55, Op.MATMUL)
def product_of_a_slice(node: Node, _: Readers) -> Node | None:
    """The MULs that stand for a MATMUL ignore most of a SLICE of its first operand.

    See InsertMatMulCommand in architecture/ethosu55/ethos_u55_register_cs_generator.cpp.
    """
    a, b = node.inputs
    return rebuilt(node, (idle(a), b)) if _source(a).op == Op.SLICE else None


@_fault(_U55 + _U85, Op.TRANSPOSE)
def transpose_of_an_output(node: Node, readers: Readers) -> Node | None:
    """A TRANSPOSE merges with a TRANSPOSE or RESHAPE before it, and an output between them is lost.

    See MergeTransposes and CanonicaliseReshapeTransposePattern in compiler/graphir_optimiser.cpp.
    """
    x = node.inputs[0]
    return rebuilt(node, (idle(x),)) if x.op in VIEWS and _OUTSIDE in readers[x] else None


@_fault(_U85, Op.RESCALE)
def widening_after_a_narrow_result(node: Node, readers: Readers) -> Node | None:
    """Fused into the operator before it, a widening RESCALE clamps to the narrow type afterwards.

    See QuantAfterOFMFusing in compiler/graphir_optimiser.cpp.
    """
    x = node.inputs[0]
    producer = _source(x)
    fuses = producer.op in (*POOLS, Op.REDUCE_MAX, Op.REDUCE_MIN) or (
        producer.op == Op.RESCALE
        and np.all(producer.attrs["multiplier"] == 2.0 ** producer.attrs["shift"])
    )
    if not fuses or node.attrs["input_zp"] or node.dtype.bits <= x.dtype.bits:
        return None
    # Vela fuses an addition's two RESCALEs only if their inputs have one type. A CAST of a small
    # operand would therefore cost a pass over the large one. Copying the small one costs less.
    is_broadcast = all(v.op in (Op.ADD, Op.SUB) and v.size > x.size for v in readers[node])
    return rebuilt(node, (copied(x) if is_broadcast else cast(x, DType.INT32),))


@_fault(_U85, Op.TABLE)
def tables_around_a_transpose(node: Node, _: Readers) -> Node | None:
    """TABLE, TRANSPOSE or REVERSE, and TABLE become one operation, which has only one table.

    See EthosU85OpGroup::Fuse in architecture/ethosu85/ethos_u85.cpp.
    """
    x = node.inputs[0]
    first = behind(behind(x, _REORDERING), (Op.RESCALE,))
    fuses = _source(x).op in _REORDERING and first.op in _ACTIVATIONS
    return rebuilt(node, (idle(x),)) if fuses else None
