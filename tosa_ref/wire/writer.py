"""From a graph to a file."""

from __future__ import annotations

from itertools import count
from typing import Any

import numpy as np

from tosa_ref.errors import TosaError
from tosa_ref.ir.dtypes import DType
from tosa_ref.ir.nodes import Graph, Node, TensorType, Variable
from tosa_ref.ir.operators import CONSTANTS, VARIABLE_OPS, Op
from tosa_ref.ir.table import CHOICES, OPERATORS, Operand
from tosa_ref.ir.text import describe
from tosa_ref.spec.verifier import everything, objection
from tosa_ref.wire import legacy, locations
from tosa_ref.wire.codec import Record, encode
from tosa_ref.wire.data import Blob
from tosa_ref.wire.schema import ENTRY, SCHEMAS

# A constant that is an output is usually copied by an IDENTITY. Not every version has an IDENTITY
# of these types, so such a constant is written directly under the output's name.
_TYPES_WITHOUT_IDENTITY = (DType.INT4, DType.INT48, DType.SHAPE)


def write(graph: Graph, version: str = "1.0", *, check: bool = True) -> bytes:
    """Write a graph as a TOSA file. `check` refuses what no target of that version supports."""
    if version not in SCHEMAS:
        raise TosaError(f"cannot write TOSA {version!r}: expected {' or '.join(SCHEMAS)}")
    writer = _FileWriter(version, check)
    writer.block_names[graph] = ENTRY
    # Writing a block appends its subgraphs to this list, so the loop reaches them too.
    pending = [graph]
    blocks = [_BlockWriter(writer, pending).record(inner) for inner in pending]
    # In 0.80 one region holds all the blocks, and in 1.0 each block has its own.
    groups = [blocks] if writer.is_0_80 else [[block] for block in blocks]
    return encode(
        {
            "version": dict(zip(("major", "minor", "patch"), writer.schema.number), draft=False),
            "regions": [{"name": group[0]["name"], "blocks": group} for group in groups],
        }
    )


class _FileWriter:
    """What the blocks of a file share. No two tensors anywhere in it have the same name."""

    def __init__(self, version: str, check: bool) -> None:
        self.schema, self.is_0_80 = SCHEMAS[version], version == "0.80"
        self.target = everything(version) if check else None
        self.block_names: dict[Graph, str] = {}
        self.variables: dict[Variable, str] = {}
        self.taken: set[str] = set()
        self.numbers = count()

    def unique_name(self, preferred: str, stem: str) -> str:
        """Reserve `preferred`, with a number added if it is taken. `stem` replaces an empty one."""
        name = preferred
        while not name or name in self.taken:
            name = f"{preferred or stem.lower()}_{next(self.numbers)}"
        self.taken.add(name)
        return name


class _BlockWriter:
    def __init__(self, writer: _FileWriter, pending: list[Graph]) -> None:
        self.writer, self.pending = writer, pending
        self.operators: list[Record] = []
        self.tensors: list[Record] = []
        self.shapes: list[Record] = []
        self.names: dict[Node, str] = {}
        self.constants: dict[object, str] = {}
        self.variables: set[Variable] = set()
        self.unsigned: frozenset[str] = frozenset()

    def record(self, graph: Graph) -> Record:
        writer, block_name = self.writer, self.writer.block_names[graph]
        graph = legacy.downgrade(graph) if writer.is_0_80 else legacy.modernize(graph)
        self.unsigned = graph.unsigned if writer.is_0_80 else frozenset()
        outputs = self._name_ports(graph, exact=block_name == ENTRY)
        returned = set(graph.outputs)
        for node in graph.nodes:
            if node.op in CONSTANTS and not graph.users[node] and node not in returned:
                continue
            if writer.target and (reason := objection(node, writer.target)):
                raise TosaError(f"{describe(node)}: {reason}")
            if node.op == Op.INPUT:
                if node not in self.names:
                    raise TosaError(
                        f"input {node.name!r} is used, but is not an input of the graph"
                    )
                self._tensor(self.names[node], node.type)
            elif node.op not in (*CONSTANTS, Op.RESULT):
                self._node(node, graph)
        for node, name in outputs:
            if node.op in CONSTANTS and node.dtype in _TYPES_WITHOUT_IDENTITY:
                self._constant(node.array, node.dtype, name)
            elif self.names.get(node) != name:
                self._operator(Op.IDENTITY, [self._name(node)], [name])
                self._tensor(name, node.type)
        block = {
            "name": block_name,
            "operators": self.operators,
            "tensors": self.tensors,
            "inputs": [self.names[node] for node in graph.inputs],
            "outputs": [name for _, name in outputs],
        }
        return block if writer.is_0_80 else block | {"shapes": self.shapes}

    def _name_ports(self, graph: Graph, exact: bool) -> list[tuple[Node, str]]:
        """Name the inputs and outputs first, so that nothing else takes their names.

        With `exact`, as for the main block, a name that is given is never changed.
        """
        unique_name = self.writer.unique_name
        output_names = graph.output_names or [""] * len(graph.outputs)
        if len(output_names) != len(graph.outputs):
            raise TosaError(
                f"the graph has {len(graph.outputs)} outputs but {len(output_names)} names"
            )
        ports = [*((node, node.name) for node in graph.inputs), *zip(graph.outputs, output_names)]
        owners: dict[str, Node] = {}
        for node, name in ports if exact else ():
            if name and owners.setdefault(name, node) is not node:
                raise TosaError(f"two different inputs or outputs are both named {name!r}")
        self.writer.taken.update(owners)
        for i, node in enumerate(graph.inputs):
            self.names[node] = (
                node.name if node.name in owners else unique_name(node.name or f"input_{i}", "")
            )
        outputs: dict[str, Node] = {}
        for i, (node, preferred) in enumerate(zip(graph.outputs, output_names)):
            name = preferred if preferred in owners else unique_name(preferred or f"output_{i}", "")
            outputs[name] = node
            if node.op not in (*CONSTANTS, Op.INPUT):
                self.names.setdefault(node, name)
        return [(node, name) for name, node in outputs.items()]

    def _name(self, node: Node) -> str:
        if node not in self.names:
            if node.op in CONSTANTS:
                self.names[node] = self._shared_constant(node.array, node.dtype, node.name)
            else:
                self.names[node] = self.writer.unique_name(node.name, node.op)
        return self.names[node]

    def _node(self, node: Node, graph: Graph) -> None:
        inputs = [self._name(operand) for operand in node.inputs]
        if node.op in VARIABLE_OPS:
            variable = self._variable(node.attrs["variable"])
            if node.op == Op.VARIABLE_WRITE:
                self._operator(Op.IDENTITY, inputs, [variable], node)
            elif node.op == Op.VARIABLE_READ:
                self._operator(Op.IDENTITY, [variable], [self._name(node)], node)
                self._tensor(self.names[node], node.type)
            return
        if not self.writer.is_0_80:
            operands = OPERATORS[node.op].operands
            inputs += [self._operand(node, name, operand) for name, operand in operands.items()]
        if node.results is None:
            outputs = [self._name(node)]
            self._tensor(outputs[0], node.type)
        else:
            outputs = self._results(node, graph)
        self._operator(node.op, inputs, outputs, node)

    def _results(self, node: Node, graph: Graph) -> list[str]:
        names: dict[int, str] = {}
        for user in graph.users[node]:
            # Nodes that pick the same result share its name. `record` copies it for other outputs.
            index = user.attrs["index"]
            self.names[user] = names[index] = names.get(index) or self._name(user)
        for index, type_ in enumerate(node.results or ()):
            names[index] = names.get(index) or self.writer.unique_name("", node.op)
            self._tensor(names[index], type_)
        return [name for _, name in sorted(names.items())]

    def _operand(self, node: Node, name: str, operand: Operand) -> str:
        value, dtype = node.attrs[name], operand.dtype(node.inputs, node.attrs)
        if name in node.dynamic:
            return self._name(value)
        if operand.kind == "number":
            # The zero point of an unsigned tensor wraps to its signed bit pattern.
            value = np.array([value]).astype(dtype.numpy) if dtype.is_int else [value]
        return self._shared_constant(value, dtype)

    def _shared_constant(self, value: Any, dtype: DType, preferred: str = "") -> str:
        blob = Blob(value, dtype)
        key = (blob.key, blob.values.shape)
        if key not in self.constants:
            self.constants[key] = self.writer.unique_name(
                preferred, "shape" if dtype is DType.SHAPE else "const"
            )
            self._constant(blob.values, dtype, self.constants[key])
        return self.constants[key]

    def _constant(self, value: Any, dtype: DType, name: str) -> None:
        blob = Blob(value, dtype, self.writer.schema.version)
        if self.writer.target and dtype is DType.INT4 and not -7 <= value.min() <= value.max() <= 7:
            # Arm's model reads a whole tensor as zeros if it holds -8.
            raise TosaError(f"CONST {name!r}: TOSA's int4 holds only -7 to 7")
        self._tensor(name, TensorType(dtype, blob.values.shape))["data"] = blob
        is_shape = dtype is DType.SHAPE and not self.writer.is_0_80
        self._operator(Op.CONST_SHAPE if is_shape else Op.CONST, [], [name])

    def _variable(self, variable: Variable) -> str:
        names = self.writer.variables
        if variable not in names:
            names[variable] = self.writer.unique_name(variable.name, "variable")
        if variable not in self.variables:
            self.variables.add(variable)
            record = self._tensor(names[variable], variable.type)
            record |= {"variable": True, "variable_name": variable.name}
            if variable.initial is not None:
                record["data"] = Blob(variable.initial, variable.type.dtype)
        return names[variable]

    def _tensor(self, name: str, type_: TensorType) -> Record:
        schema = self.writer.schema
        if type_.dtype is DType.SHAPE and not self.writer.is_0_80:
            self.shapes.append({"name": name, "rank": type_.shape[0]})
            return self.shapes[-1]
        code = (
            schema.dtypes.index(f"U{type_.dtype.name}")
            if name in self.unsigned
            else schema.type_codes[type_.dtype]
        )
        self.tensors.append({"name": name, "shape": type_.shape, "type": code})
        return self.tensors[-1]

    def _operator(
        self, op: str, inputs: list[str], outputs: list[str], node: Node | None = None
    ) -> None:
        schema = self.writer.schema
        tag, fields = schema.attributes[node.op if node else op]
        record: Record = {"op": schema.opcodes[op], "inputs": inputs, "outputs": outputs}
        if tag:
            values = self._fields(node) if node and fields else {}
            record |= {"tag": tag, "attribute": (fields, values)}
        if node and node.origins and not self.writer.is_0_80:
            record["location"] = {"text": locations.to_text(node.origins)}
        self.operators.append(record)

    def _fields(self, node: Node) -> Record:
        writer, fields = self.writer, dict(node.attrs)
        if writer.is_0_80:
            fields |= legacy.attribute_fields(node)
        elif node.op == Op.CLAMP:
            fields |= {name: Blob(fields[name], node.dtype) for name in ("min_val", "max_val")}
        record: Record = {}
        for name, kind in writer.schema.attributes[node.op][1]:
            value = fields.get(name, 0)
            if name in CHOICES:
                value = CHOICES[name].index(value) + 1
            elif name == "acc_type":
                value = writer.schema.type_codes[value]
            elif isinstance(value, Graph):
                if value not in writer.block_names:
                    writer.block_names[value] = f"{name}_{len(writer.block_names)}"
                    self.pending.append(value)
                value = writer.block_names[value]
            elif isinstance(value, bytes):
                value = Blob(np.frombuffer(value, np.int8), DType.INT8)
            elif isinstance(value, np.ndarray):
                value = value.tolist()
            elif kind in ("i32", "bool"):
                value = int(value)
            record[name] = value
        return record
