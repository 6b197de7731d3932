"""Where in the user's model a PyTorch node came from."""

import re
from pathlib import Path

import torch
from torch import fx

from lowering.frontend.torch_private import OpOverload
from tosa_ref import Origin

_FRAME = re.compile(r'File "([^"]+)", line (\d+)')
# A strict export spells some paths as Python expressions, and lists modules that are held in
# globals or locals. A dynamic one gives its nodes for sizes a made-up module.
_STRICT_ROOT = re.compile(r"^L\['self'\]\.?")
_NOT_A_SUBMODULE = re.compile(r"[GL]\[|_empty_nn_module_stack")
# PyTorch's own files, here or on the machine that exported the model, and the code it generates.
_PYTORCH_FILE = re.compile(
    rf"^{re.escape(str(Path(torch.__file__).parent))}/|-packages[/\\]torch[/\\]|^<eval_with_key>"
)


def operator_name(node: fx.Node) -> str:
    if isinstance(node.target, OpOverload):
        return str(node.target)
    return getattr(node.target, "__name__", str(node.target))


def module_stack(node: fx.Node) -> list[tuple[str, str]]:
    """The path and class name of each module that the node is inside, outermost first."""
    stack = node.meta.get("nn_module_stack") or {}
    modules = [(_STRICT_ROOT.sub("", path), str(kind)) for path, kind in stack.values()]
    return [(path, kind) for path, kind in modules if not _NOT_A_SUBMODULE.match(path)]


def module_classes(graph: fx.Graph) -> dict[str, str]:
    """The class of each module that a graph runs, by its path. The model's own path is ""."""
    stacks = (module_stack(node) for node in graph.nodes if node.op == "call_function")
    return {path: kind.rpartition(".")[2] for stack in stacks for path, kind in stack}


def origin(node: fx.Node) -> Origin:
    """The innermost module, and the innermost line that is the user's rather than PyTorch's."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    own = [frame for frame in frames if not _PYTORCH_FILE.search(frame[0])]
    file, line = (own or [("", 0)])[-1]
    module, _ = (module_stack(node) or [("", "")])[-1]
    return Origin(node.name, operator_name(node), module, file, int(line))
