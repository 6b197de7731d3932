"""Walks a PyTorch graph once: each node is folded, lowered, or refused with a reason."""

from __future__ import annotations

import copy
import inspect
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
from torch import fx

import lowering.registry as registry
from lowering.bounds import Bounds
from lowering.build import bloats
from lowering.complex_value import Complex
from lowering.frontend.decompose import TensorSlot, decomposed
from lowering.frontend.locks import one_trace
from lowering.frontend.tensors import (
    NARROW_INTEGERS,
    constant_value,
    ir_shape,
    ir_type,
    require_extension,
)
from lowering.frontend.torch_operators import aten
from lowering.frontend.torch_private import (
    OpOverload,
    has_kernel,
    is_random,
    mutates,
    packet_of,
    pytree,
    schema_of,
)
from lowering.frontend.weight_scales import WeightScales
from lowering.registry import Call, Unsupported
from lowering.value import Value
from lowering.wrapping import wrapped
from tosa_ref import Target, TosaError

_MAX_DECOMPOSITION_DEPTH = 12
UNINITIALIZED = frozenset(
    {aten.empty, aten.empty_like, aten.empty_strided, aten.empty_permuted}
    | {aten.new_empty, aten.new_empty_strided}
)
_NOT_FOLDED = object()  # None will not do, since an operator may return it.
_METADATA_CHECK = aten._assert_tensor_metadata.default


@dataclass(frozen=True)
class Subgraph:
    """A branch or loop body. Calling it lowers it, in line, on the given values."""

    module: fx.GraphModule
    importer: Importer

    def __call__(self, *operands: Any) -> list[Value]:
        results = pytree.tree_leaves(self.importer.inline(self.module, operands))
        return [self.importer.value(result) for result in results]


class Importer:
    """Lowers nodes whose operands are `Value`s, constant tensors or plain numbers."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self._weight_scales = WeightScales()
        self.bounds = Bounds()
        self._proven_bounds = Bounds(trust_inputs=False)
        self._depth = 0

    def for_target(self, target: Target) -> Importer:
        """An importer that shares all that this one knows of the graph."""
        other = copy.copy(self)
        other.target = target
        return other

    def value(self, operand: Any) -> Any:
        """An operand as lowerings take it: a tensor is a `Value`, and a graph a `Subgraph`."""
        if isinstance(operand, torch.Tensor):
            return constant_value(operand, self._weight_scales.of(operand))
        return Subgraph(operand, self) if isinstance(operand, fx.GraphModule) else operand

    def convert(self, node: fx.Node, known: Callable[[fx.Node], Any]) -> Any:
        """The node's result: constant tensors where it folds, otherwise values."""
        args: Any
        args, kwargs = fx.map_arg((node.args, node.kwargs), known)
        if node.target is operator.getitem:
            return args[0][args[1]]
        result = node.meta.get("val")
        if not all(map(is_static, [result, *(v.meta.get("val") for v in node.all_input_nodes)])):
            raise Unsupported("its shape or an argument depends on the data")
        if isinstance(result, torch.Tensor) and result.numel() == 0:
            return torch.empty(result.shape, dtype=result.dtype)
        operands = pytree.tree_leaves([known(operand) for operand in node.all_input_nodes])
        foldable = not any(isinstance(v, Value) for v in operands) and not is_random(node.target)
        if (
            foldable
            and (folded := _fold_unless_too_large(node, args, kwargs, operands)) is not _NOT_FOLDED
        ):
            self._weight_scales.note(
                node, args, folded, lambda other: _run_eagerly(node, other, kwargs)
            )
            return folded
        try:
            return self._lower(node, args, kwargs)
        except Unsupported:
            if foldable:
                return _run_eagerly(node, args, kwargs)
            raise

    def inline(self, module: fx.GraphModule, operands: Sequence[Any]) -> Any:
        """Convert every node of a decomposition or a subgraph, and return its results."""
        if self._depth == _MAX_DECOMPOSITION_DEPTH:
            raise Unsupported("its subgraphs nest too deeply")
        known = dict(zip(module.graph.find_nodes(op="placeholder"), operands))
        self._depth += 1
        try:
            for node in module.graph.nodes:
                if node.op == "get_attr":
                    known[node] = getattr(module, node.target)
                elif node.op == "call_function" and node.target is not _METADATA_CHECK:
                    known[node] = self.convert(node, known.__getitem__)
        finally:
            self._depth -= 1
        return fx.map_arg(module.graph.output_node().args[0], known.__getitem__)

    def _lower(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        expected: Any = node.meta.get("val")
        several = isinstance(expected, tuple | list)
        specs = list(expected) if several else [expected]
        wanted = _results_read(node, len(specs)) if several else frozenset({0})
        touched = _types_touched(node)
        for dtype in touched:
            require_extension(dtype, self.target)
        is_complex = any(dtype.is_complex for dtype in touched)
        lowering = registry.find(node.target, is_complex)
        if is_random(node.target) and lowering is None:
            raise Unsupported("TOSA has no random numbers")
        result = NotImplemented
        if lowering:
            first = specs[0] if specs and isinstance(specs[0], torch.Tensor) else None
            held = None if first is None else ir_type(first.dtype)
            shape = () if first is None else tuple(first.shape)
            call = Call(node, self.target, held, shape, wanted, self._proven_bounds)
            operands = self._complex_operands(node, args, kwargs) if is_complex else (args, kwargs)
            result = self._apply(lowering, call, *operands)
        if result is NotImplemented:
            try:
                result = self._decompose(node, args, kwargs)
            except Unsupported as refusal:
                if is_complex and str(refusal) == f"{node.target} has no lowering":
                    raise Unsupported(f"{refusal} for complex numbers") from None
                raise
        if not several:
            return self._checked(result, expected)
        return tuple(
            self._checked(part, spec) if index in wanted else None
            for index, (part, spec) in enumerate(zip([*result, *[None] * len(specs)], specs))
        )

    def _complex_operands(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        """The arguments, with a `Complex` in place of each complex tensor."""

        def split(like: Any, operand: Any) -> Any:
            if isinstance(like, torch.Tensor) and like.is_complex():
                return Complex.from_pairs(self.value(operand))
            return operand

        return pytree.tree_map(split, _traced_arguments(node), (args, kwargs))

    def _apply(self, lowering: registry.Lowering, call: Call, args: Any, kwargs: Any) -> Any:
        args, kwargs = fx.node.map_aggregate((args, kwargs), self.value)
        call = replace(call, arguments=args)
        if lowering.promote:
            torch_type = _common_type(call.node)
            if torch_type in NARROW_INTEGERS:
                self._require_no_wraparound(pytree.tree_leaves(args), torch_type)
            common = ir_type(torch_type)
            args, kwargs = fx.node.map_aggregate(
                (args, kwargs), lambda v: v.cast(common).computable() if isinstance(v, Value) else v
            )
        try:
            _signature(lowering.function).bind(*args, **kwargs)
        except TypeError as error:
            if _is_for_other_calls(lowering, call.node.target):
                return NotImplemented
            raise _wrong_parameters(lowering, call.node.target, error) from None
        token = registry.current_call.set(call)
        try:
            return lowering.function(*args, **kwargs)
        except TosaError as error:
            raise Unsupported(str(error)) from None
        finally:
            registry.current_call.reset(token)

    def _decompose(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        leaves, spec = pytree.tree_flatten(_traced_arguments(node))
        given = spec.flatten_up_to((args, kwargs))
        tensors = [v for leaf, v in zip(leaves, given) if isinstance(leaf, torch.Tensor)]
        slots = [
            TensorSlot(tuple(v.shape), v.dtype) if isinstance(v, torch.Tensor) else v
            for v in leaves
        ]
        with one_trace():
            module = decomposed(node.target, slots, spec)
        return self.inline(module, tensors)

    def _checked(self, result: Any, expected: Any) -> Any:
        """The result in PyTorch's type, provided that it has PyTorch's shape."""
        if not isinstance(expected, torch.Tensor):
            return result
        if expected.numel() == 0:
            return torch.empty(expected.shape, dtype=expected.dtype)
        if result is None:
            raise Unsupported("one of its results has no lowering")
        if isinstance(result, Complex):
            result = result.pairs()
        shape = ir_shape(expected) if isinstance(result, Value) else tuple(expected.shape)
        if tuple(result.shape) != shape:
            raise Unsupported(f"its lowering gives shape {tuple(result.shape)}, PyTorch {shape}")
        if isinstance(result, torch.Tensor):
            return result.to(expected.dtype)
        result = result.cast(ir_type(expected.dtype))
        if expected.dtype in NARROW_INTEGERS:
            info, bounds = torch.iinfo(expected.dtype), self._proven_bounds[result.node]
            return wrapped(result, bounds, (info.min, info.max))
        return result

    def _require_no_wraparound(self, values: Sequence[Any], dtype: torch.dtype) -> None:
        info = torch.iinfo(dtype)
        for value in values:
            if isinstance(value, Value | int):
                low, high = self.bounds[value.node] if isinstance(value, Value) else (value, value)
                if low < info.min or high > info.max:
                    raise Unsupported(f"an operand may wrap around in {info.dtype}")


_signature = cache(inspect.signature)


def _is_for_other_calls(lowering: registry.Lowering, op: Any) -> bool:
    """Whether a lowering that cannot take one call suits an overload that it is registered for."""
    if not isinstance(op, OpOverload) or _takes(lowering, schema_of(op).arguments):
        return True
    if op in registry.LOWERINGS or op in registry.COMPLEX_LOWERINGS:
        return False
    others = (getattr(op.overloadpacket, name) for name in op.overloadpacket.overloads())
    return any(
        _takes(lowering, [v for v in schema_of(other).arguments if not v.has_default_value()])
        for other in others
        if other is not op and has_kernel(other) and not mutates(other)
    )


def _takes(lowering: registry.Lowering, arguments: Sequence[torch.Argument]) -> bool:
    positional = [argument for argument in arguments if not argument.kwarg_only]
    keywords = {argument.name: argument for argument in arguments if argument.kwarg_only}
    try:
        _signature(lowering.function).bind(*positional, **keywords)
    except TypeError:
        return False
    return True


def _wrong_parameters(lowering: registry.Lowering, op: Any, error: TypeError) -> TypeError:
    parameters = ", ".join(_signature(lowering.function).parameters)
    return TypeError(
        f"the lowering of {op} has the wrong parameters: {error}. "
        f"It takes ({parameters}), but the operator is {schema_of(op)}"
    )


def is_static(traced: Any) -> bool:
    """Whether a traced value is free of sizes and numbers that depend on the data."""
    if isinstance(traced, tuple | list):
        return all(map(is_static, traced))
    if isinstance(traced, torch.Tensor):
        return all(isinstance(length, int) for length in traced.shape)
    return not isinstance(traced, torch.SymInt | torch.SymFloat | torch.SymBool)


def _results_read(node: fx.Node, count: int) -> frozenset[int]:
    if any(user.target is not operator.getitem for user in node.users):
        return frozenset(range(count))
    return frozenset(int(str(user.args[1])) for user in node.users)


def _traced_arguments(node: fx.Node) -> Any:
    """The node's (args, kwargs), with each operand as it was traced."""
    return fx.map_arg((node.args, node.kwargs), lambda operand: operand.meta.get("val"))


def _types_touched(node: fx.Node) -> set[torch.dtype]:
    traced = pytree.tree_leaves([v.meta.get("val") for v in (node, *node.all_input_nodes)])
    return {value.dtype for value in traced if isinstance(value, torch.Tensor)}


def operand_type(node: fx.Node) -> torch.dtype:
    """The type to which PyTorch promotes a node's first two operands, as when it compares them."""
    operands = _traced_arguments(node)[0][:2]
    return torch.result_type(operands[0], operands[-1])


def _common_type(node: fx.Node) -> torch.dtype:
    """The type that an elementwise operator computes in."""
    dtype: torch.dtype = pytree.tree_leaves(node.meta["val"])[0].dtype
    return operand_type(node) if dtype is torch.bool else dtype


def _run_eagerly(node: fx.Node, args: Any, kwargs: Any) -> Any:
    assert callable(node.target)
    # A folded constant may have other strides than the traced tensor, so `view` could fail.
    is_reshape = node.target in (aten.view.default, aten._unsafe_view.default)
    with torch.no_grad():
        result = (aten.reshape.default if is_reshape else node.target)(*args, **kwargs)
    # Uninitialized memory must reach neither the file nor calibration, so it is zeroed.
    return result.zero_() if packet_of(node) in UNINITIALIZED else result


def _stored_elements(tensor: torch.Tensor) -> int:
    if tensor.layout is not torch.strided:
        return tensor.numel()
    return math.prod(length for length, stride in zip(tensor.shape, tensor.stride()) if stride)


def _fold_unless_too_large(node: fx.Node, args: Any, kwargs: Any, operands: list[Any]) -> Any:
    results = pytree.tree_leaves(node.meta.get("val"))
    made = sum(v.numel() for v in results if isinstance(v, torch.Tensor))
    stored = sum(_stored_elements(v) for v in operands if isinstance(v, torch.Tensor))
    if not getattr(node.target, "is_view", False) and bloats(made, stored):
        return _NOT_FOLDED
    return _run_eagerly(node, args, kwargs)
