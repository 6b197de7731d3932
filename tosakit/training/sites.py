"""Follows the operators that a model's own `forward` calls, and finds each one's node."""

import inspect
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterator
from pathlib import Path
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode, redispatch_function

from lowering.frontend.capture import Captured
from lowering.frontend.devices import CpuOnly, on_cpu
from lowering.frontend.origins import origin
from lowering.frontend.torch_private import packet_of, pytree
from tosakit.runtime.borrowing import borrowed
from tosakit.runtime.calls import arguments_of

_MODULE_CALL = nn.Module.__call__.__code__
_OWN_FOLDERS = tuple(str(Path(file).parent / "_")[:-1] for file in (torch.__file__, __file__))
# Functionalizing a graph gives these operators other names than the model called them by.
_CALLED_AS = {"native_batch_norm_legit_no_training": "batch_norm"}


class Site(NamedTuple):
    """Where an operator is called. Neither the batch size nor training-only code changes it."""

    module: str
    function: str
    """The user's innermost function within that module, or "" if the module is PyTorch's own."""
    line: int
    """Counted from the start of that function."""
    operator: str
    occurrence: int


class OperatorMode(TorchFunctionMode):
    """Hands each call of one of PyTorch's built-in operators to `call`."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._paths = {id(module): path for path, module in model.named_modules()}
        self._occurrences: Counter[tuple[str, str, int, str]] = Counter()
        self._entered: set[Callable[..., Any]] = set()

    def call(self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        is_plain = all(kind is Tensor for kind in types)
        if not (isinstance(func, FunctionType) and is_plain) or func in self._entered:
            return self.call(func, tuple(args), kwargs or {})
        # Export looks inside a function written in Python, such as multi-head attention.
        self._entered.add(func)
        try:
            with self:
                return redispatch_function(func, types, args, kwargs or {})
        finally:
            self._entered.remove(func)

    def next_site(self, operator: str) -> Site:
        """The site of the call that is in progress."""
        module, function, line = "", "", 0
        for frame in _callers():
            code = frame.f_code
            if code is _MODULE_CALL:
                if (path := self._paths.get(id(frame.f_locals["self"]))) is not None:
                    module = path
                    break
            elif not function and _is_users(code):
                function, line = code.co_qualname, frame.f_lineno - code.co_firstlineno
        place = module, function, line, operator
        self._occurrences[place] += 1
        return Site(*place, self._occurrences[place])


def operator_of(func: Any) -> str:
    """One name for a function, its method, its in-place form and its ATen operator."""
    name = _name_of(func).strip("_")
    return _CALLED_AS.get(name, name)


def is_in_place(func: Any) -> bool:
    name = _name_of(func)
    return name.endswith("_") and not name.endswith("__")


def _name_of(func: Any) -> str:
    return str(getattr(func, "__name__", "")).partition(".")[0]


def _is_users(code: CodeType) -> bool:
    return not code.co_filename.startswith(_OWN_FOLDERS) and code.co_name != "__torch_function__"


def _callers() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


class _Call(NamedTuple):
    site: Site
    lines: Container[tuple[str, int]]
    """Each file and line on the stack."""


class _Recorder(OperatorMode):
    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self.calls: dict[tuple[str, Any], list[_Call]] = defaultdict(list)
        """By operator and the shape of its first result."""

    def call(self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        site, result = self.next_site(operator_of(func)), func(*args, **kwargs)
        if (shape := _first_shape(result)) is not None:
            lines = {(frame.f_code.co_filename, frame.f_lineno) for frame in _callers()}
            self.calls[site.operator, shape].append(_Call(site, lines))
        return result


def _first_shape(result: Any) -> tuple[int, ...] | None:
    first = next(iter(pytree.tree_leaves(result)), None)
    return tuple(first.shape) if isinstance(first, Tensor) else None


def sites_of(model: nn.Module, captured: Captured) -> dict[fx.Node, Site]:
    """Run the model on its example, and pair its calls with the nodes that were traced from them.

    A node that PyTorch made up, as part of a decomposition, has no site.
    """
    signature = captured.signature
    blanks = (torch.zeros(spec.shape, dtype=spec.dtype) for spec in signature.tensors)
    args, kwargs = arguments_of(signature, [x.clone() for x in captured.examples or blanks])
    recorder = _Recorder(model)
    with on_cpu(model), borrowed(model), torch.no_grad(), eagerly(), CpuOnly(), recorder:
        model(*args, **kwargs)

    # A module that has several paths goes by its first.
    first = {id(module): path for path, module in model.named_modules()}
    paths = {path: first[id(m)] for path, m in model.named_modules(remove_duplicate=False)}
    sites = {}
    for node in filter(packet_of, captured.graph.nodes):
        calls = recorder.calls[operator_of(node.target), _first_shape(node.meta.get("val"))]
        at = origin(node)
        # Export forgets where a node under `no_grad` came from, which leaves only its order.
        module = paths.get(at.module) if node.meta.get("nn_module_stack") else None
        for call in calls:
            is_on_line = not at.line or (at.file, at.line) in call.lines
            if is_on_line and module in (None, "", call.site.module):
                sites[node] = call.site
                calls.remove(call)
                break
    return sites


def eagerly() -> Any:
    """Code that `torch.compile` has compiled calls no operators, so it is switched off."""
    return torch.compiler.set_stance("force_eager")
