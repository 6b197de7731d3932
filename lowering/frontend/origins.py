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
_TORCH = str(Path(torch.__file__).parent)


def operator_name(node: fx.Node) -> str:
    if isinstance(node.target, OpOverload):
        return str(node.target)
    return getattr(node.target, "__name__", str(node.target))


def module_stack(node: fx.Node) -> list[tuple[str, str]]:
    """The path and class name of each module that the node is inside, outermost first."""
    stack = node.meta.get("nn_module_stack") or {}
    modules = [(_STRICT_ROOT.sub("", path), str(kind)) for path, kind in stack.values()]
    return [(path, kind) for path, kind in modules if not _NOT_A_SUBMODULE.match(path)]


def origin(node: fx.Node) -> Origin:
    """The innermost module, and the innermost line that is the user's rather than PyTorch's."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    own = [frame for frame in frames if not frame[0].startswith(_TORCH + "/")]
    file, line = (own or frames or [("", 0)])[-1]
    module, _ = (module_stack(node) or [("", "")])[-1]
    return Origin(node.name, operator_name(node), module, file, int(line))
