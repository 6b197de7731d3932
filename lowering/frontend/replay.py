"""Calls a model several times, to learn whether a call depends on those before it.

Results are compared by how they were computed, so the example's values cannot hide a dependence.
"""

import weakref
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any, NoReturn, Self, TypeAlias

import torch
from torch import nn

from lowering.frontend import attributes
from lowering.frontend.attributes import Path, attribute_of, comparable
from lowering.frontend.devices import CpuCopies, example_on_cpu
from lowering.frontend.torch_private import (
    OpOverload,
    TorchDispatchMode,
    is_random,
    pytree,
    schema_of,
    storage_id,
)

Call: TypeAlias = tuple[Sequence[Any], Mapping[str, Any]]

# An attribute that is still changing after this many rounds of calls may do so for ever.
_ROUNDS = 3
_NOW = "now"


def memory_of(tensor: torch.Tensor) -> int:
    return storage_id(tensor) if tensor.layout is torch.strided else id(tensor)


class _Expressions(TorchDispatchMode):
    """Numbers the contents of each storage by the expression that computed them from the inputs.

    A tensor that no input affects has no such number, and is known by its values.
    """

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.varying: dict[int, Hashable] = {}
        self.held: set[int] = set()
        """The storages of the model's own tensors, which need not be compared by value."""
        self.read: set[int] = set()
        self.written: set[int] = set()
        self.moment: Hashable = _NOW
        self._numbers: dict[Hashable, int] = {}

    def of(self, value: Any) -> Hashable:
        if not isinstance(value, torch.Tensor):
            return None if callable(value) else repr(value)
        memory = memory_of(value)
        if value.layout is not torch.strided:
            return self.varying.get(memory) or self.of(value.to_dense())
        if memory in self.varying or memory in self.held:
            layout = value.shape, value.stride(), value.storage_offset(), value.dtype
            return self.varying.get(memory, memory), layout
        values = value.detach().resolve_conj().resolve_neg().flatten()
        values = values.clone(memory_format=torch.contiguous_format).view(torch.uint8)
        return value.shape, value.dtype, hash(values.numpy().tobytes())

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        operands = pytree.tree_leaves((args, kwargs))
        sources = _memories(operands)
        number = None
        if is_random(func) or not sources.isdisjoint(self.varying):
            expression = func, self.moment if is_random(func) else None, *map(self.of, operands)
            number = self._numbers.setdefault(expression, len(self._numbers))
        result = func(*args, **kwargs)
        written = _memories(_written_operands(func, args, kwargs))
        self.read |= sources
        self.written |= written & self.held
        for index, value in enumerate(pytree.tree_leaves((result, args, kwargs))):
            if not isinstance(value, torch.Tensor):
                continue
            if (memory := memory_of(value)) in sources and memory not in written:
                continue
            if "empty" in func.__name__:
                value.zero_()
            if number is not None:
                # The branches of control flow run unseen, so their values count too.
                unseen = None if isinstance(func, OpOverload) else self.of(value)
                self.vary(value, (number, index, unseen))
        return result

    def vary(self, tensor: torch.Tensor, expression: Hashable) -> None:
        self.varying[memory := memory_of(tensor)] = expression
        # Once a storage is freed, another may take its address.
        owner = tensor.untyped_storage() if tensor.layout is torch.strided else tensor
        weakref.finalize(owner, self.varying.pop, memory, None)


def _memories(tree: Any) -> set[int]:
    return {memory_of(leaf) for leaf in pytree.tree_leaves(tree) if torch.is_tensor(leaf)}


def _written_operands(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    formals = schema_of(func).arguments if isinstance(func, OpOverload) else []
    given = dict(zip((formal.name for formal in formals), args)) | dict(kwargs)
    return [given.get(f.name) for f in formals if f.alias_info and f.alias_info.is_write]


class _WriteOnly:
    """Stands for a tally or a log. It can be added to, and any other use of it raises."""

    def __add__(self, *_: Any) -> Self:
        return self

    def __bool__(self, *_: Any) -> NoReturn:
        raise TypeError("the attribute was read")

    __radd__ = __sub__ = __setitem__ = append = appendleft = extend = add = __add__
    __eq__ = __bool__


class Replay:
    """The model is given copies of its tensors, so use this inside `attributes.restoring`."""

    def __init__(self, model: nn.Module, calls: Sequence[Call], measured: set[Path]) -> None:
        """`measured` attributes hold numbers that would differ for other inputs."""
        self._measured = measured
        self._model, self._calls, self._expressions = model, calls, _Expressions()
        self._originals = attributes.leaves(model)
        attributes.replace_leaves(model, CpuCopies())
        self.first = attributes.leaves(model)
        """The model's leaves before any call."""
        self._tensors = {path: v for path, v in self.first.items() if torch.is_tensor(v)}
        self._expressions.held = _memories(list(self._tensors.values()))
        self.after: list[dict[Path, Any]] = []
        """The model's leaves after each of the calls, when it is the first."""
        self._first_results = []
        for call in calls:
            with attributes.restoring(model):
                self._first_results.append(self._run(call, _NOW, ()))
                self.after.append(attributes.leaves(model))
        self.written = set(self._expressions.written)
        """The storages of the model's tensors that are written in place."""
        self.read = set(self._expressions.read)

    def changed(self) -> set[Path]:
        """The leaves that a first call replaces, adds or removes."""
        first = self._outline(self.first)
        return {path for after in self.after for path in _differing(first, self._outline(after))}

    def remembered(self, state: Collection[Path]) -> set[Path]:
        """Attributes through which a call may affect a later one, other than by `state`.

        It is empty if every call computes what it would as the first.
        """
        expected = self._first_results
        if state or self.written:
            expected = []
            for call in self._calls:
                with attributes.restoring(self._model):
                    expected.append(self._run(call, _NOW, state))
        for earlier in self._calls:
            with attributes.restoring(self._model):
                if found := self._remembered_from(earlier, expected, state):
                    return found
        return set()

    def _remembered_from(
        self, earlier: Call, expected: Sequence[Hashable], state: Collection[Path]
    ) -> set[Path]:
        def outline() -> dict[Path, Any]:
            return self._outline(attributes.leaves(self._model), state)

        def repeats() -> bool:
            """Whether each call, made now, computes what it would as the first."""
            for call, result in zip(self._calls, expected):
                with attributes.restoring(self._model):
                    try:
                        if self._run(call, _NOW, state) != result:
                            return False
                    except Exception:  # It worked as the first call, so an attribute is the cause.
                        return False
                    outlines.append(outline())
            return True

        position = next(i for i, call in enumerate(self._calls) if call is earlier)
        first = outline()
        for moment in range(_ROUNDS):
            self._run(earlier, moment, state)
            left, before = attributes.leaves(self._model), outline()
            outlines: list[dict[Path, Any]] = []
            self._expressions.read = set()
            if not repeats():
                changed = _differing(first, before)
                unread = {path for path in changed if self._is_unread(left.get(path))}
                return set(map(attribute_of, changed - unread or changed or self.changed()))
            following = outlines[position]
            if not (unsettled := set(map(attribute_of, _differing(before, following)))):
                break
        if not (unsettled := unsettled | self._measured):
            return set()
        # A counter or a list may take effect only much later, so no call may look at it.
        attributes.replace_attributes(self._model, dict.fromkeys(unsettled, _WriteOnly()))
        before, outlines = outline(), []
        if not repeats():
            return unsettled
        following = outlines[position]
        return set(map(attribute_of, _differing(before, following))) - unsettled

    def _is_unread(self, leaf: Any) -> bool:
        return torch.is_tensor(leaf) and memory_of(leaf) not in self._expressions.read

    def _outline(self, leaves: dict[Path, Any], state: Collection[Path] = ()) -> dict[Path, Any]:
        """The leaves, with only the shape and type of each tensor that a call has made."""
        own = set(map(id, self._tensors.values()))
        return {
            path: (leaf.shape, leaf.dtype)
            if torch.is_tensor(leaf) and (id(leaf) not in own or path in state)
            else type(leaf)
            if callable(leaf)
            else comparable(leaf)
            for path, leaf in leaves.items()
        }

    def _run(self, call: Call, moment: Hashable, state: Collection[Path]) -> Hashable:
        """One call from the first values of the state. Gives the expressions of its effects."""
        expressions = self._expressions
        expressions.moment = moment
        in_place = {p: t for p, t in self._tensors.items() if memory_of(t) in expressions.written}
        for path, tensor in in_place.items():
            tensor.copy_(self._originals[path])
        rebound = {path: self._originals[path].clone() for path in state}
        attributes.replace_leaves(self._model, rebound.get)
        args, kwargs = example_on_cpu(call)
        inputs = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if torch.is_tensor(leaf)]
        for name, tensor in (*enumerate(inputs), *in_place.items(), *rebound.items()):
            expressions.vary(tensor, (moment, name))
        with torch.random.fork_rng(devices=[]), expressions:
            results = pytree.tree_leaves(self._model(*args, **kwargs))
        left = attributes.leaves(self._model) if state else {}
        effects = (*results, *inputs, *in_place.values(), *map(left.get, state))
        expressions.read |= _memories(results)
        return tuple(map(expressions.of, effects))


def _differing(before: Mapping[Path, Any], after: Mapping[Path, Any]) -> set[Path]:
    return {path for path in before.keys() | after.keys() if before.get(path) != after.get(path)}
