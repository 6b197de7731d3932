"""Private PyTorch names stay in one file."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
HOME = ROOT / "lowering/frontend/torch_private.py"
PACKAGES = ("tosa_ref", "lowering", "quantizer", "partitioner", "tosakit")
NAMED_TUPLE_API = {"_asdict", "_fields", "_make", "_replace"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def private_names(source):
    """Private names that come from torch, or that are read from an object and not defined here."""
    nodes = list(ast.walk(ast.parse(source)))
    own = {node.name for node in nodes if isinstance(node, ast.FunctionDef)} | NAMED_TUPLE_API
    stored = (n for n in nodes if isinstance(n, ast.Attribute) and isinstance(n.ctx, ast.Store))
    own |= {node.attr for node in stored if ast.unparse(node.value) == "self"}
    paths = []
    for node in nodes:
        match node:
            case ast.Import(names=names):
                paths += [alias.name for alias in names]
            case ast.ImportFrom(module=module, names=names):
                paths += [f"{module}.{alias.name}" for alias in names]
            case ast.Call(func=ast.Name("import_module"), args=[ast.Constant(path)]):
                paths.append(path)
            case (
                ast.Attribute(value=owner, attr=name)
                | ast.Call(
                    func=ast.Name("getattr" | "hasattr"), args=[owner, ast.Constant(name), *_]
                )
            ) if is_private(name) and name not in own:
                if ast.unparse(owner) not in ("self", "cls", "aten", "torch.ops.aten"):
                    yield name
    for path in paths:
        if path.startswith("torch"):
            yield from filter(is_private, path.split("."))


def test_no_other_file_uses_a_private_name():
    files = [file for package in PACKAGES for file in (ROOT / package).rglob("*.py")]
    found = {file: names for file in files if (names := list(private_names(file.read_text())))}
    assert list(found) == [HOME], found


@pytest.mark.parametrize(
    "source",
    [
        "import torch.ao.quantization.fx._decomposed",
        "from torch.utils import _pytree as pytree",
        "from torch._ops import OpOverload",
        "import_module('torch._decomp')",
        "torch._C.anything",
        "node.target._schema",
        "getattr(op, '_overloadname', '')",
    ],
)
def test_each_spelling_of_a_private_name_is_found(source):
    assert list(private_names(source))


def test_the_file_loads_nothing_of_torch_or_the_compiler():
    script = """
import sys, torch
before = set(sys.modules)
import lowering.frontend.torch_private
print(*set(sys.modules) - before)
"""
    loaded = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True).split()
    assert {name for name in loaded if name.startswith(("torch", *PACKAGES))} == {
        "lowering",
        "lowering.frontend",
        "lowering.frontend.torch_private",
    }
