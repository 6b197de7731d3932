"""A single TOSA file as a program, for the formats that need nothing else."""

import operator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import fx

import tosa_ref
from lowering.frontend.signature import Signature, TensorSpec
from lowering.frontend.torch_private import pytree
from tosa_ref import DType, TensorType
from tosa_ref.ir.operators import VARIABLE_OPS
from tosa_ref.ir.text import all_graphs
from tosakit.backends import Target
from tosakit.deploy.c.processor import require_c
from tosakit.runtime.contents import Contents
from tosakit.runtime.delegate import Delegate, add_delegate_call
from tosakit.runtime.ports import Port, dtype_named


def contents_of_file(path: Path) -> Contents:
    """It takes and gives the file's own tensors, and has the file's variables as its state."""
    data = path.read_bytes()
    model = tosa_ref.load(data, level="none")
    require_c(model.graph, model.requirements)
    nodes = (node for graph in all_graphs(model.graph) for node in graph.nodes)
    declared = (node.attrs["variable"] for node in nodes if node.op in VARIABLE_OPS)
    variables = {variable.name: variable.type for variable in declared}
    sides = model.inputs, model.outputs, variables
    delegate = Delegate(data, *(tuple(map(_port, side, side.values())) for side in sides))
    # TOSA leaves a variable with no initial value undefined until it is written.
    state = {
        port.name: torch.tensor(model.variables.get(port.name, np.zeros(port.shape, port.dtype)))
        for port in delegate.variables
    }
    signature = Signature(
        pytree.tree_structure((tuple(model.inputs), {})),
        pytree.tree_structure(tuple(model.outputs)),
        tuple(TensorSpec(port.name, port.shape, port.host_dtype) for port in delegate.inputs),
        state,
        written_inputs=(),
    )
    target = Target.parse(model.requirements)
    return Contents(target, signature, _calling(delegate), [delegate], [], [0], [None])


def _port(name: str, type_: TensorType) -> Port:
    dtype = type_.dtype
    limits = dtype.limits if dtype in (DType.INT4, DType.INT48) else None
    return Port(name, type_.shape, dtype.numpy, dtype_named(dtype.numpy.name), limits=limits)


def _calling(delegate: Delegate) -> fx.GraphModule:
    graph, attributes = fx.Graph(), dict[str, Any]()
    operands = [
        graph.placeholder(f"x{i}") for i in range(len(delegate.inputs + delegate.variables))
    ]
    call = add_delegate_call(graph, attributes, 0, delegate, operands)
    results = range(len(delegate.outputs + delegate.variables))
    graph.output([graph.call_function(operator.getitem, (call, index)) for index in results])
    return fx.GraphModule(attributes, graph)
