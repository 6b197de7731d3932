"""Host graphs, call structures and tensors as JSON and plain bytes, so that nothing is pickled.

Decoding imports nothing. The only names from a file that reach fx's generated source are those of
registered operators, and keywords that are plain identifiers.
"""

import collections
import math
import operator
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import PureWindowsPath
from typing import Any

import torch
from torch import fx

from lowering.frontend.torch_private import HigherOrderOperator, OpOverload, has_kernel, pytree
from tosa_ref import Origin
from tosakit.runtime.bundle import StorageError
from tosakit.runtime.delegate import Delegate, add_delegate_call, call_delegate, delegate_calls

_FUNCTIONS = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module, names in {
        operator: "getitem add sub mul truediv floordiv mod pow neg pos abs lshift rshift "
        "eq ne lt le gt ge and_ or_ xor not_",
        math: "ceil floor trunc",
        torch: "sym_not sym_int sym_float sym_ite sym_max sym_min sym_sum sym_sqrt",
    }.items()
    for name in names.split()
} | {"round": round}
_FUNCTION_NAMES = {function: name for name, function in _FUNCTIONS.items()}
_ENUMS = (torch.dtype, torch.layout, torch.memory_format)
_ALIGNMENT = 64


class Encoder:
    """`data` collects the bytes of the tensors that are met."""

    def __init__(self) -> None:
        self.data = bytearray()
        self._positions: dict[fx.Node, int] = {}

    def value(self, value: Any) -> Any:
        match value:
            case float() if not math.isfinite(value):
                return {"float": str(value)}
            case None | int() | float() | str():
                return value
            case list():
                return [self.value(item) for item in value]
            case tuple():
                return {"tuple": self.value(list(value))}
            case dict():
                return {"dict": [self.value(list(pair)) for pair in value.items()]}
            case slice():
                return {"slice": self.value([value.start, value.stop, value.step])}
            case complex():
                return {"complex": self.value([value.real, value.imag])}
            case torch.device():
                return {"device": str(value)}
            case torch.dtype() | torch.layout() | torch.memory_format():
                return {"torch": str(value).removeprefix("torch.")}
            case OpOverload():
                return {"operator": str(value)}
            case fx.Node():
                return {"node": self._positions[value]}
            case fx.GraphModule():
                return {"graph": self.graph(value)}
            case torch.Tensor() if value.layout is torch.strided and not value.is_quantized:
                return {"tensor": self._tensor(value)}
        kind = value.type() if isinstance(value, torch.Tensor) else type(value).__name__
        raise StorageError(f"the program holds a {kind}, which cannot be saved")

    def _tensor(self, tensor: torch.Tensor) -> dict[str, Any]:
        # A clone has no gaps, and keeps the memory order, on which a kernel's rounding may depend.
        dense = tensor.detach().clone()
        self.data += bytes(-len(self.data) % _ALIGNMENT)
        layout = {"shape": list(dense.shape), "strides": list(dense.stride())}
        entry = {"dtype": self.value(dense.dtype), **layout, "offset": len(self.data)}
        self.data += dense.as_strided([dense.numel()], [1]).view(torch.uint8).numpy().data
        return entry

    def graph(self, module: fx.GraphModule) -> list[dict[str, Any]]:
        calls = delegate_calls(module.graph)
        files = {call.args[0] for call in calls}
        entries: list[dict[str, Any]] = []
        for node in module.graph.nodes:
            if node in files:
                continue
            self._positions[node] = len(entries)
            if node.op == "placeholder":
                entries.append({"kind": "input"})
            elif node.op == "get_attr":
                constant = operator.attrgetter(node.target)(module)
                entries.append({"kind": "constant", "value": self.value(constant)})
            elif node.op == "output":
                entries.append({"kind": "output", "args": self.value(node.args[0])})
            elif node.target is call_delegate:
                operands = self.value(node.args[2])
                entries.append({"kind": "delegate", "index": calls.index(node), "args": operands})
            else:
                entries.append(self._call(node))
        return entries

    def _call(self, node: fx.Node) -> dict[str, Any]:
        if isinstance(node.target, OpOverload):
            name = str(node.target)
        elif isinstance(node.target, HigherOrderOperator):
            name = f"higher_order.{node.target.name()}"
        elif node.target in _FUNCTION_NAMES:
            name = _FUNCTION_NAMES[node.target]
        else:
            raise StorageError(f"the program calls {node.target}, which cannot be saved")
        entry = {"kind": "call", "operator": name, "args": self.value(list(node.args))}
        if node.kwargs:
            entry["kwargs"] = {key: self.value(value) for key, value in node.kwargs.items()}
        _, _, module, file, line = node.meta.get("origin", Origin(""))
        source = [module, PureWindowsPath(file).name, line]
        return {**entry, "source": source} if any(source) else entry

    def structure(self, spec: pytree.TreeSpec) -> dict[str, Any] | None:
        """A tree of containers, with None for a leaf."""
        if spec.is_leaf():
            return None
        entry: dict[str, Any] = {"children": [self.structure(child) for child in spec.children()]}
        if spec.type is collections.namedtuple:
            return {"namedtuple": _class_name(spec.context), **entry}
        # A mapping's context is its keys. A dataclass's or a defaultdict's holds them.
        context = spec.context if isinstance(spec.context, list) else []
        for keys in (*context, context):
            named = isinstance(keys, list) and all(isinstance(key, str) for key in keys)
            if keys and named and len(keys) == spec.num_children:
                entry["keys"] = keys
        with suppress(StorageError):
            entry = {"type": _class_name(spec.type), "context": self.value(spec.context), **entry}
        return entry


class Decoder:
    def __init__(self, data: bytes, delegates: Sequence[Delegate]) -> None:
        self._data, self._delegates = memoryview(data), delegates

    def value(self, stored: Any, nodes: Sequence[fx.Node] = ()) -> Any:
        if isinstance(stored, list):
            return [self.value(item, nodes) for item in stored]
        match stored:
            case None | int() | float() | str():
                return stored
            case {"node": int(position)}:
                return nodes[position]
            case {"float": text}:
                return float(text)
            case {"tuple": items}:
                return tuple(self.value(items, nodes))
            case {"dict": pairs}:
                return dict(self.value(pairs, nodes))
            case {"slice": parts}:
                return slice(*self.value(parts, nodes))
            case {"complex": parts}:
                return complex(*self.value(parts))
            case {"device": name}:
                return torch.device(name)
            case {"torch": name} if isinstance(vars(torch).get(name), _ENUMS):
                return vars(torch)[name]
            case {"operator": name}:
                return _operator(name)
            case {"graph": entries}:
                return self.graph(entries)
            case {"tensor": entry}:
                return self._tensor(**entry)
        raise ValueError(f"unknown value {stored!r:.80}")

    def _tensor(self, dtype: Any, shape: list[int], strides: list[int], offset: int) -> Any:
        dtype = self.value(dtype)
        data = self._data[offset : offset + math.prod(shape) * dtype.itemsize]
        flat = torch.empty(len(data), dtype=torch.uint8, device="cpu")
        flat.numpy().data[:] = data
        return flat.view(dtype).as_strided(shape, strides)

    def graph(self, entries: list[dict[str, Any]]) -> fx.GraphModule:
        graph, attributes = fx.Graph(), dict[str, Any]()
        nodes: list[fx.Node] = []
        for position, entry in enumerate(entries):
            args = self.value(entry.get("args"), nodes)
            match entry:
                case {"kind": "input"}:
                    node = graph.placeholder(f"input_{position}")
                case {"kind": "constant", "value": value}:
                    attributes[f"constant_{position}"] = self.value(value)
                    node = graph.get_attr(f"constant_{position}")
                case {"kind": "delegate", "index": int(index)}:
                    node = add_delegate_call(graph, attributes, index, self._delegates[index], args)
                case {"kind": "call", "operator": name}:
                    kwargs = {k: self.value(v, nodes) for k, v in entry.get("kwargs", {}).items()}
                    if not all(key.isidentifier() for key in kwargs):
                        raise ValueError(f"{name} cannot have the keywords {list(kwargs)}")
                    node = graph.call_function(_operator(name), tuple(args), kwargs)
                    node.meta["origin"] = Origin(node.name, name, *entry.get("source", ()))
                case {"kind": "output"}:
                    node = graph.output(args)
                case _:
                    raise ValueError(f"unknown node {entry!r:.80}")
            nodes.append(node)
        return fx.GraphModule(attributes, graph)

    def structure(self, entry: dict[str, Any] | None) -> pytree.TreeSpec:
        """A class that this process has not imported becomes a plain tuple or dict."""
        if entry is None:
            return pytree.treespec_leaf()
        children = [self.structure(child) for child in entry["children"]]
        module, _, name = entry.get("namedtuple", "").partition(":")
        named: Any = vars(sys.modules[module]).get(name) if module in sys.modules else None
        if pytree.is_namedtuple_class(named) and len(named._fields) == len(children):
            return pytree.TreeSpec(collections.namedtuple, named, children)
        for kind in pytree.SUPPORTED_NODES:
            if _class_name(kind) == entry.get("type"):
                return pytree.TreeSpec(kind, self.value(entry["context"]), children)
        return pytree.TreeSpec(dict if "keys" in entry else tuple, entry.get("keys"), children)


def _class_name(kind: Any) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def _operator(name: str) -> Any:
    if name in _FUNCTIONS:
        return _FUNCTIONS[name]
    found: Any = None
    if all(part.isidentifier() for part in name.split(".")):
        with suppress(AttributeError):
            found = operator.attrgetter(name)(torch.ops)
    if isinstance(found, HigherOrderOperator):
        return found
    # TorchScript's own operators and from_file reach the file system, and no model exports them.
    dispatched = isinstance(found, OpOverload) and has_kernel(found)
    if not dispatched or found.overloadpacket is torch.ops.aten.from_file:
        raise StorageError(
            f"the program calls {name!r}, which is not a tensor operator known to this process: "
            "if it is a custom operator, import the module that defines it before loading"
        )
    return found


class PicklingEncoder(Encoder):
    """Leaves tensors, and whatever JSON cannot hold, as they are, for `pickle` to deal with."""

    def value(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            with suppress(StorageError):
                return super().value(value)
        return {"object": value}


class UnpicklingDecoder(Decoder):
    def value(self, stored: Any, nodes: Sequence[fx.Node] = ()) -> Any:
        if isinstance(stored, dict) and "object" in stored:
            return stored["object"]
        return super().value(stored, nodes)
