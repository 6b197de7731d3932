"""A small, valid call of a PyTorch operator, found from its schema alone."""

import itertools
import operator
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import fx

from lowering.frontend.capture import Captured
from lowering.frontend.signature import Signature, TensorSpec
from lowering.frontend.torch_private import OpOverload, pytree, schema_of

_INDICES = {"index", "indices", "offsets"}
_MASKS = {"mask", "condition"}
_CONSTANTS = {"weight", "bias", "running_mean", "running_var"}
_STEPS = {"stride", "dilation", "groups", "num_groups", "group", "step", "length", "dim1", "k"}
_ZEROS = {"padding", "output_padding", "dim0", "index", "start", "source", "reduction", "mode"}


@dataclass(frozen=True)
class _Guess:
    """All sides of all tensors are equal, so that most operands fit each other."""

    side: int
    dtype: torch.dtype
    rank: int
    other_rank: int
    length: int

    def argument(self, schema: Any, first: bool) -> Any:
        name, kind = schema.name, str(schema.real_type).replace("SymInt", "int")
        if kind.startswith("Optional"):
            needed = name in ("output_size", "min") or name.startswith("running")
            if not needed:
                return None
            kind = kind.removeprefix("Optional[").removesuffix("]")
        if "Tensor" in kind:
            flat = name in _CONSTANTS - {"weight"} or (name in _INDICES and "List" in kind)
            rank = 1 if flat else self.rank if first else self.other_rank
            classes = name == "target" and rank < self.rank
            dtype = torch.long if name in _INDICES or classes else self.dtype
            dtype = torch.bool if name in _MASKS else dtype
            count = 1 if name in _INDICES else 2
            tensors = [torch.ones([self.side] * rank, dtype=dtype) for _ in range(count)]
            return tensors if kind.startswith("List") else tensors[0]
        number = 1 if name in _STEPS else 0 if name in _ZEROS else 2
        if kind == "List[int]":
            if name in ("dim", "dims"):
                return [*range(schema.N or self.length)][::-1]
            return [number] * (schema.N or self.length)
        if name in ("dim", "dimension", "destination"):
            return -1
        plain = {"float": 0.5, "bool": False, "str": "mean", "ScalarType": torch.int8}
        return {"int": number, "number": number, **plain}[kind]


_GUESSES = [
    _Guess(side, dtype, rank, other, length)
    for side in (2, 4, 3)
    for dtype in ((torch.float32, torch.int32, torch.int64) if side == 2 else [torch.float32])
    for rank in (4, 3, 2, 5, 1)
    for other in dict.fromkeys((rank, 1, 2, rank - 1))
    for length in dict.fromkeys((max(rank - 2, 1), rank, 1, 6))
]


@cache
def probe(op: OpOverload) -> Captured | None:
    """A graph of the first guessed call that PyTorch accepts, or None if it accepts none."""
    schemas = schema_of(op).arguments
    needed = [s for s in schemas if not s.has_default_value() or s.name == "min"]
    tried = set()
    for guess in _GUESSES:
        try:
            given = {s.name: guess.argument(s, s is needed[0]) for s in needed}
        except KeyError:
            return None
        if "training" in given:
            # Batch norm with neither running statistics nor training crashes PyTorch.
            given["training"] = "momentum" in given and "running_mean" not in given
        form = repr(pytree.tree_map_only(torch.Tensor, lambda t: (t.shape, t.dtype), given))
        if form in tried:
            continue
        tried.add(form)
        try:
            result = op(**given)
        except Exception:  # PyTorch refuses arguments with errors of every kind.
            continue
        return _graph(op, given, result)
    return None


def _graph(op: OpOverload, given: dict[str, Any], result: Any) -> Captured:
    graph, attributes = fx.Graph(), dict[str, Any]()
    examples: list[torch.Tensor] = []
    names = (f"operand_{index}" for index in itertools.count())

    def operand(name: str, value: Any) -> Any:
        if isinstance(value, list):
            return [operand(name, item) for item in value]
        if not isinstance(value, torch.Tensor):
            return value
        if name in _CONSTANTS:
            node, attributes[name] = graph.create_node("get_attr", name), value
        else:
            node = graph.placeholder(next(names))
            examples.append(value)
        node.meta["val"] = value
        return node

    operands = {name: operand(name, value) for name, value in given.items()}
    leading = itertools.takewhile(
        lambda s: s.name in given and not s.kwarg_only, schema_of(op).arguments
    )
    args = tuple(operands.pop(schema.name) for schema in leading)
    node = graph.call_function(op, args, operands)
    node.meta["val"] = result
    if isinstance(result, tuple | list) and result:
        node = graph.call_function(operator.getitem, (node, 0))
        node.meta["val"] = result[0]
    graph.output([node])
    specs = tuple(TensorSpec("", tuple(t.shape), t.dtype) for t in examples)
    structure = pytree.tree_structure((tuple(examples), {}))
    signature = Signature(structure, pytree.treespec_leaf(), specs, {}, ())
    return Captured(graph, attributes, signature, examples)
