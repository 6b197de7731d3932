"""An operator that a release of PyTorch lacks costs only its own lowering."""

import ast
import subprocess
import sys
from operator import attrgetter
from pathlib import Path

import pytest
import torch

from lowering.frontend import torch_operators
from lowering.frontend.torch_operators import Missing, Packet
from tests.support import on_pinned_torch

ROOT = Path(__file__).parents[2]
PACKAGES = ("lowering", "quantizer", "partitioner", "tosakit")
# PyTorch's own modules name operators too, so they are hidden only from ours.
HIDING = f"""
import sys, torch

def hide(owner, is_hidden):
    def hiding(lookup):
        def checked(self, name):
            caller = sys._getframe(1).f_globals.get("__name__", "")
            if caller.partition(".")[0] in {PACKAGES} and is_hidden(self, name):
                raise AttributeError(name)
            return lookup(self, name)

        return checked

    owner.__getattribute__ = hiding(owner.__getattribute__)
    owner.__getattr__ = hiding(owner.__getattr__)

def hide_operators(is_hidden):
    built_in = torch.ops.aten, torch.ops.prims, torch.ops.quantized_decomposed
    hide(type(torch.ops.aten), lambda space, name: space in built_in and is_hidden(name))

def hide_overloads(is_hidden):
    def is_hidden_overload(packet, name):
        own = object.__getattribute__(packet, "__dict__")
        built_in = not own["_qualified_op_name"].startswith("tosakit")
        is_overload = name == "default" or name in own["_overload_names"]
        return built_in and is_overload and is_hidden(f"{{own['__name__']}}.{{name}}")

    hide(type(torch.ops.aten.add), is_hidden_overload)
"""


def run_hiding(script):
    command = [sys.executable, "-c", HIDING + script]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("hide", ["hide_operators", "hide_overloads"])
def test_every_module_loads_without_any_operator(hide):
    files = [file for package in PACKAGES for file in (ROOT / package).rglob("*.py")]
    modules = [
        ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        for file in files
        if "aten" in file.read_text()
    ]
    run_hiding(f"""
{hide}(lambda name: True)
for module in {modules}:
    __import__(module)
from lowering import LOWERINGS
assert torch.ops.aten.conv2d not in LOWERINGS or {hide} is hide_overloads
assert torch.ops.aten.gelu.default not in LOWERINGS
""")


def test_the_other_operators_still_compile():
    run_hiding("""
hide_operators({"cholesky", "conv3d", "dropout", "empty_permuted", "fix"}.__contains__)
hide_overloads({"hardswish.default", "_assert_tensor_metadata.default"}.__contains__)
import tosakit
from lowering import LOWERINGS

assert torch.ops.aten.hardswish.default not in LOWERINGS
assert torch.ops.aten.conv3d not in LOWERINGS
model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.Hardswish()).eval()
program = tosakit.compile(model, (torch.randn(1, 3, 8, 8),))
x = torch.randn(1, 3, 8, 8)
assert not program.fallbacks
torch.testing.assert_close(program(x), model(x))
""")


def syntax_nodes():
    """The nodes of each file that takes its operators from `torch_operators`."""
    for package in PACKAGES:
        for file in (ROOT / package).rglob("*.py"):
            if "torch_operators import" in (source := file.read_text()):
                yield from ast.walk(ast.parse(source))


def operator_named(node):
    is_name = isinstance(node, ast.Attribute) and ast.unparse(node).startswith(("aten.", "prims."))
    return attrgetter(ast.unparse(node))(torch_operators) if is_name else None


@on_pinned_torch
def test_no_name_is_misspelled():
    named = [operator_named(node) for node in syntax_nodes()]
    assert torch.ops.aten.gelu.default in named
    assert [operator for operator in named if isinstance(operator, Missing)] == []


def test_no_packet_is_compared_by_identity():
    assert [
        ast.unparse(node)
        for node in syntax_nodes()
        if isinstance(node, ast.Compare)
        and isinstance(node.ops[0], ast.Is | ast.IsNot)
        and any(isinstance(operator_named(v), Packet) for v in (node.left, *node.comparators))
    ] == []
