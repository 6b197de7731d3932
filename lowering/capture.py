"""From a module or an ExportedProgram to one flat, functional graph, with its signature."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.ao.quantization.fx._decomposed  # registers quantized_decomposed
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree

aten = torch.ops.aten


@dataclass(frozen=True)
class TensorSpec:
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class Signature:
    """How a call of the model maps to its flat graph.

    The graph takes the tensors among `inputs`, then the state. It gives the model's outputs, then
    the new state, then the new value of each input in `written_inputs`.
    """

    in_spec: pytree.TreeSpec
    out_spec: pytree.TreeSpec
    inputs: tuple[Any, ...]
    """For each leaf of (args, kwargs): a `TensorSpec`, or the plain value that export fixed."""
    state: Mapping[str, torch.Tensor]
    """Each buffer that the model writes, with its first value."""
    written_inputs: tuple[int, ...]

    def flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[torch.Tensor]:
        """The tensors of a call, checked against those that the model was compiled for."""
        keywords = self.in_spec.child(1).context
        if set(kwargs) == set(keywords):
            kwargs = {name: kwargs[name] for name in keywords}
        try:
            leaves = self.in_spec.flatten_up_to((tuple(args), dict(kwargs)))
        except ValueError:
            want = self.in_spec.unflatten([_describe(spec) for spec in self.inputs])
            got = pytree.tree_map(_describe, (tuple(args), dict(kwargs)))
            raise ValueError(
                f"the model takes {_call_text(*want)}, but was given {_call_text(*got)}"
            ) from None
        for spec, leaf in zip(self.inputs, leaves):
            if not isinstance(spec, TensorSpec):
                if isinstance(leaf, torch.Tensor) or leaf != spec:
                    raise ValueError(f"an argument was fixed to {spec!r} at export, not {leaf!r}")
            elif not isinstance(leaf, torch.Tensor) or leaf.dtype != spec.dtype:
                raise TypeError(
                    f"input {spec.name!r} has the wrong dtype: "
                    f"expected {_describe(spec)}, got {_describe(leaf)}"
                )
            elif leaf.shape != spec.shape:
                raise ValueError(
                    f"input {spec.name!r} has the wrong shape: expected {spec.shape}, "
                    f"got {tuple(leaf.shape)}. TOSA shapes are fixed when compiling"
                )
        return [leaf for spec, leaf in zip(self.inputs, leaves) if isinstance(spec, TensorSpec)]


def _describe(leaf: Any) -> str:
    if isinstance(leaf, TensorSpec | torch.Tensor):
        return f"{str(leaf.dtype).removeprefix('torch.')}{list(leaf.shape)}"
    return repr(leaf) if isinstance(leaf, int | float | str | None) else type(leaf).__name__


def _call_text(args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    parts = [*map(str, args), *(f"{name}={value}" for name, value in kwargs.items())]
    return "(" + ", ".join(parts).replace("'", "") + ")"


@dataclass(frozen=True)
class Captured:
    graph: fx.Graph
    attributes: dict[str, Any]
    """The tensor or subgraph of each get_attr node, by its target."""
    signature: Signature
    examples: list[torch.Tensor] | None
    """An example for each placeholder, if the model came with any."""

    @property
    def placeholders(self) -> list[fx.Node]:
        return list(self.graph.find_nodes(op="placeholder"))

    @property
    def results(self) -> list[Any]:
        return list(self.graph.output_node().args[0])  # type: ignore[arg-type]


def export(
    model: torch.nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any] | None = None
) -> ExportedProgram:
    # Export takes a tensor that is passed twice for one input, so each gets a copy.
    args, kwargs = pytree.tree_map_only(
        torch.Tensor, lambda t: t.detach().clone(), (tuple(args), dict(kwargs or {}))
    )
    return torch.export.export(model, tuple(args), kwargs)


def capture(
    program: ExportedProgram,
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
) -> Captured:
    """Flatten a program, which is left as it was."""
    _require_static_shapes(program)
    if args is None and program.example_inputs:
        args, kwargs = program.example_inputs
    renames = _functional_forms(program.graph)
    if renames is None:
        program, renames = program.run_decompositions({}), {}

    results = program.graph.output_node().args[0]
    assert isinstance(results, Sequence)
    outputs, written = [], {}
    for result, spec in zip(results, program.graph_signature.output_specs):
        if spec.kind.name.endswith("MUTATION"):
            written[spec.kind is OutputKind.USER_INPUT_MUTATION, spec.target] = result
        elif spec.kind is not OutputKind.TOKEN:
            outputs.append(result)

    graph = fx.Graph()
    new: dict[fx.Node, Any] = {}
    attributes: dict[str, Any] = {}
    stored = {**program.state_dict, **program.constants}
    inputs: list[Any] = []
    state: dict[str, torch.Tensor] = {}
    written_inputs: list[int] = []
    updates, input_updates = [], []

    def add(node: fx.Node, value: Any = None) -> None:
        if value is not None:
            attributes[node.name] = value
        kind = "placeholder" if value is None else "get_attr"
        new[node] = graph.create_node(kind, node.name, name=node.name)
        new[node].meta = dict(node.meta)

    slots = list(
        zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs)
    )
    for node, slot in slots:
        value = node.meta.get("val")
        if slot.kind is InputKind.USER_INPUT and isinstance(value, torch.Tensor):
            if (True, node.name) in written:
                written_inputs.append(len(new))
                input_updates.append(written[True, node.name])
            inputs.append(TensorSpec(node.name, tuple(value.shape), value.dtype))
            add(node)
    inputs = _with_fixed_arguments(inputs, slots, new)
    for node, slot in slots:
        if (False, slot.target) in written:
            state[str(slot.target)] = stored[slot.target].detach().clone()
            updates.append(written[False, slot.target])
            add(node)
    for node, slot in slots:
        if node not in new:
            if not isinstance(stored.get(slot.target), torch.Tensor):
                raise ValueError(f"the model uses {node.name!r}, which is not a tensor")
            add(node, stored[slot.target].detach())

    for node in program.graph.nodes:
        if node.op == "get_attr":
            add(node, getattr(program.graph_module, node.target))
        elif node.op == "call_function" and node.target is not aten._assert_tensor_metadata.default:
            new[node] = graph.node_copy(node, new.__getitem__)
            new[node].target = renames.get(node, node.target)
    graph.output(fx.map_arg((*outputs, *updates, *input_updates), new.__getitem__))
    _remove_dead_code(graph)

    out_spec = program.call_spec.out_spec
    if out_spec.num_leaves != len(outputs):
        # A joint forward and backward graph gives its gradients after the loss.
        out_spec = pytree.tree_structure(tuple(range(len(outputs))))
    in_spec = program.call_spec.in_spec
    signature = Signature(in_spec, out_spec, tuple(inputs), state, tuple(written_inputs))
    examples = None if args is None else [*signature.flatten(args, kwargs or {}), *state.values()]
    return Captured(graph, attributes, signature, examples)


def _with_fixed_arguments(
    tensors: list[TensorSpec], slots: list[tuple[fx.Node, Any]], new: dict[fx.Node, Any]
) -> list[Any]:
    """All user inputs in order. Those that are not tensors become their values in `new`."""
    remaining = iter(tensors)
    return [
        next(remaining) if node in new else new.setdefault(node, slot.arg.value)
        for node, slot in slots
        if slot.kind is InputKind.USER_INPUT
    ]


def _require_static_shapes(program: ExportedProgram) -> None:
    for node in program.graph.find_nodes(op="placeholder"):
        value = node.meta.get("val")
        for axis, length in enumerate(getattr(value, "shape", [value])):
            if isinstance(length, torch.SymInt) and not length.node.expr.is_number:
                raise ValueError(
                    f"dimension {axis} of input {node.name!r} is dynamic, and TOSA needs static "
                    "shapes: export without dynamic_shapes, once for each size"
                )


def _remove_dead_code(graph: fx.Graph) -> None:
    for node in reversed(graph.nodes):
        if node.op in ("call_function", "get_attr") and not node.users and not node.is_impure():
            graph.erase_node(node)


def storage_of(node: fx.Node) -> int | None:
    """What identifies the memory that a node's result had when it was traced."""
    value = node.meta.get("val")
    if isinstance(value, torch.Tensor) and value.layout is torch.strided:
        return int(value.untyped_storage()._cdata)
    return None


# These write their running statistics, though their schemas do not say so.
_HIDDEN_WRITERS = (
    aten.batch_norm,
    aten.native_batch_norm,
    aten._batch_norm_impl_index,
    aten.instance_norm,
)


def _functional_forms(graph: fx.Graph) -> dict[fx.Node, Any] | None:
    """An out-of-place operator for each in-place one, or None if renaming is not enough.

    Renaming is far cheaper than functionalizing, and right if nothing else sees the memory.
    """
    sharing = defaultdict(list)
    for node in graph.nodes:
        sharing[storage_of(node)].append(node)
    position = {node: index for index, node in enumerate(graph.nodes)}
    renames: dict[fx.Node, Any] = {}
    for node in graph.nodes:
        target = node.target
        if isinstance(target, torch._ops.HigherOrderOperator):
            return None
        if not isinstance(target, torch._ops.OpOverload):
            continue
        if target.overloadpacket in _HIDDEN_WRITERS and node.args[3] is not None and node.args[5]:
            return None
        if not target._schema.is_mutable:
            continue
        name = target.overloadpacket.__name__
        plain = getattr(getattr(aten, name[:-1], None), target._overloadname, None)
        if target.namespace != "aten" or not name.endswith("_") or plain is None:
            return None
        operand = node.args[0]
        if not isinstance(operand, fx.Node) or torch.Tag.inplace_view in target.tags:
            return None
        if target is aten.dropout_.default and not node.args[2]:
            renames[node] = plain
            continue
        source, *aliases = sharing[storage_of(operand)]
        if (
            source.op != "call_function"
            or node not in aliases
            or any(alias not in renames for alias in aliases[: aliases.index(node)])
            or any(
                position[user] > position[node]
                for earlier in (source, *aliases[: aliases.index(node)])
                for user in earlier.users
            )
            or torch.Tag.pointwise not in plain.tags
            or any(v.meta["val"].dtype != node.meta["val"].dtype for v in node.all_input_nodes)
            or not node.meta["val"].is_floating_point()
        ):
            return None
        renames[node] = plain
    return renames
