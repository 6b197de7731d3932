"""From a file to a graph."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from tosa_ref.errors import TosaError
from tosa_ref.ir.dtypes import DType
from tosa_ref.ir.nodes import Graph, Node, TensorType, Variable, originating, placeholder, results
from tosa_ref.ir.operators import CONSTANTS, VARIABLE_OPS, Op
from tosa_ref.ir.table import CHOICES, OPERATORS, make
from tosa_ref.ir.text import label
from tosa_ref.limits import DEFAULT_LIMITS, Limits
from tosa_ref.spec.target import TargetError
from tosa_ref.spec.verifier import LEVELS, everything, first_objection
from tosa_ref.wire import legacy, locations
from tosa_ref.wire.codec import Decoder, Record
from tosa_ref.wire.data import decode, decode_number
from tosa_ref.wire.schema import ENTRY, LATER_DTYPES, LATER_OPS, SCHEMAS, TABLES
from tosa_ref.wire.source import Source, tosa_bytes

_SUBGRAPH_ATTRS: dict[str, tuple[str, str]] = {
    Op.COND_IF: ("then_graph", "else_graph"),
    Op.WHILE_LOOP: ("cond_graph", "body_graph"),
}


class Fault(NamedTuple):
    """Why a file is invalid. `operator` counts from 0 in the entry block, if one is to blame."""

    message: str
    operator: int | None = None


@dataclass(frozen=True)
class File:
    """What could be read. After a fault, `graph` may lack its later operators and its outputs.

    `version` is the one whose rules apply, and `declared_version` is as the file gives it.
    """

    version: str
    declared_version: str
    graph: Graph
    fault: Fault | None
    size: int


def read(source: Source, *, limits: Limits = DEFAULT_LIMITS, level: str = "8k") -> File:
    """Read and verify as far as possible. Raises TosaError only if the version cannot be read."""
    if level not in LEVELS:
        raise TargetError(f"unknown level {level!r}: expected {' or '.join(map(repr, LEVELS))}")
    reader = _FileReader(tosa_bytes(source), limits)
    version, entry, fault = reader.schema.version, _BlockReader(reader, None), None
    try:
        graph = entry.read(reader.entry())
    except (TosaError, RecursionError) as error:
        graph = Graph(tuple(entry.inputs), (), (), tuple(entry.operators))
        fault = Fault(str(error), entry.position)
    # An unsupported type often causes a later fault, so it is reported in place of that fault.
    if found := first_objection(graph, everything(version, level)):
        blamed = [i for i, node in enumerate(entry.operators) if node is found[0]]
        fault = Fault(found[1], entry.positions[blamed[0]] if blamed else None)
    return File(version, reader.declared_version, graph, fault, len(reader.decoder.data))


class _Tensor(NamedTuple):
    type: TensorType
    data: bytes | memoryview
    unsigned: bool = False
    variable: Variable | None = None


class _FileReader:
    """What the blocks of a file share."""

    def __init__(self, data: memoryview, limits: Limits) -> None:
        self.decoder, self.limits = Decoder(data), limits
        self.root = self.decoder.root()
        major, minor, patch, draft = self.table(self.root["version"], "Version").values()
        self.declared_version = f"{major}.{minor}.{patch}{' draft' if draft else ''}"
        if (major, minor) not in ((0, 80), (1, 0), (1, 1)):
            raise TosaError(f"the file is TOSA {self.declared_version}: expected 0.80, 1.0 or 1.1")
        self.schema = SCHEMAS["1.0" if major else "0.80"]
        self.is_0_80 = not major
        self.blocks: dict[str, Record] = {}
        # A block that uses no outer tensor is read once, however many operators name it.
        self.graphs: dict[str, Graph] = {}
        self.variables: dict[str, Variable] = {}

    def table(self, position: int, kind: str) -> Record:
        return self.decoder.table(position, TABLES[kind])

    def entry(self) -> Record:
        """Index the blocks, and give the main one. A region's name stands for its first block."""
        regions: dict[str, Record] = {}
        for position in self.root["regions"]:
            region = self.table(position, "Region")
            for block in (self.table(block, "Block") for block in region["blocks"]):
                self.blocks.setdefault(block["name"], block)
                regions.setdefault(region["name"], block)
        self.blocks = regions | self.blocks
        if ENTRY not in self.blocks:
            raise TosaError(f"the file has no block named {ENTRY!r}")
        return self.blocks[ENTRY]

    def dtype(self, code: int) -> DType:
        if not 0 < code < len(self.schema.dtypes):
            if code in LATER_DTYPES and not self.is_0_80:
                raise TosaError(f"type {LATER_DTYPES[code]} is new in TOSA 1.1, and not supported")
            raise TosaError(f"unknown element type {code}")
        name = self.schema.dtypes[code]
        return legacy.UNSIGNED.get(name) or DType[name]

    def tensor(self, record: Record) -> _Tensor:
        dtype, shape, data = self.dtype(record["type"]), record["shape"], record["data"]
        if record["is_unranked"] or min(shape, default=1) < 1:
            found = "unranked" if record["is_unranked"] else list(shape[:32])
            raise TosaError(f"the shape must be static and not empty, but is {found}")
        if len(shape) > LEVELS["none"].rank:
            raise TosaError(f"rank {len(shape)} is above {LEVELS['none'].rank}, TOSA's limit")
        if record["scale_type"] or record["offset"] > 1:
            feature = "block scaling" if record["scale_type"] else "data outside the flatbuffer"
            raise TosaError(f"{feature} is new in TOSA 1.1, and not supported")
        type_, variable = TensorType(dtype, shape), None
        if record["variable"]:
            name = record["variable_name"] or record["name"]
            initial = decode(data, type_, self.schema.version) if data else None
            variable = self.variables.setdefault(name, Variable(name, type_, initial))
            if variable.type != type_:
                raise TosaError(f"variable {name!r} is both {variable.type} and {type_}")
        return _Tensor(type_, data, self.schema.dtypes[record["type"]] in legacy.UNSIGNED, variable)

    def attributes(self, op: str, record: Record) -> Record:
        tag, fields = self.schema.attributes[op]
        if fields and record["tag"] not in (0, tag):
            raise TosaError("its attributes are those of another operator")
        attrs = self.decoder.table(record["attribute"] if fields and record["tag"] else 0, fields)
        for name in attrs.keys() & CHOICES.keys():
            code, choices = attrs[name], CHOICES[name]
            attrs[name] = choices[code - 1] if 0 < code <= len(choices) else f"unknown ({code})"
        if "acc_type" in attrs and op != Op.MAX_POOL2D:
            attrs["acc_type"] = self.dtype(attrs["acc_type"])
        return attrs


class _BlockReader:
    """Reads one block. It may use tensors of the blocks around it, which become extra inputs."""

    def __init__(self, reader: _FileReader, outer: _BlockReader | None) -> None:
        self.reader, self.outer = reader, outer
        self.depth: int = outer.depth + 1 if outer else 0
        self.tensors: dict[str, _Tensor] = {}
        self.values: dict[str, Node] = {}
        self.inputs: list[Node] = []
        self.operators: list[Node] = []
        # For errors: the index in the file of each node's operator, and of the one being read.
        self.positions: list[int | None] = []
        self.position: int | None = None
        # The inputs that stand for tensors of outer blocks, by the names of those tensors.
        self.captured: dict[str, Node] = {}
        self.self_contained = True

    def read(self, block: Record) -> Graph:
        self._declare(block)
        for name in block["inputs"]:
            self.inputs.append(self._define(name, placeholder(name, *self._declared(name).type)))
        for self.position, position in enumerate(block["operators"]):
            self._operator(self.reader.table(position, "Operator"))
        self.position = None
        outputs = tuple(self._value(name) for name in block["outputs"])
        ports = (*block["inputs"], *block["outputs"])
        unsigned = frozenset(name for name in ports if self._declared(name).unsigned)
        names = tuple(block["outputs"])
        return Graph(tuple(self.inputs), outputs, names, tuple(self.operators), unsigned)

    def _declare(self, block: Record) -> None:
        for kind, positions in (("Tensor", block["tensors"]), ("Shape", block["shapes"])):
            for position in positions:
                record = self.reader.table(position, kind)
                try:
                    if kind == "Tensor":
                        tensor = self.reader.tensor(record)
                    else:
                        tensor = _Tensor(TensorType(DType.SHAPE, (record["rank"],)), record["data"])
                    if self.tensors.setdefault(record["name"], tensor).type != tensor.type:
                        raise TosaError("it is declared twice, with different types")
                except TosaError as error:
                    raise TosaError(f"tensor {record['name']!r}: {error}") from None

    def _declared(self, name: str) -> _Tensor:
        if name in self.tensors:
            return self.tensors[name]
        if self.outer is None:
            raise TosaError(f"tensor {name!r} is not declared")
        self.self_contained = False
        return self.outer._declared(name)

    def _emit(self, node: Node) -> Node:
        self.operators.append(node)
        self.positions.append(self.position)
        return node

    def _value(self, name: str) -> Node:
        if name in self.values:
            return self.values[name]
        if variable := self._declared(name).variable:
            return self._emit(make(Op.VARIABLE_READ, variable=variable))
        if self.outer is None:
            raise TosaError(f"tensor {name!r} is used before any operator gives it a value")
        self.self_contained = False
        node = self.outer._value(name)
        if node.op not in CONSTANTS:
            node = self.captured[name] = placeholder(name, node.dtype, node.shape)
        self.values[name] = node
        return node

    def _define(self, name: str, node: Node) -> Node:
        tensor = self._declared(name)
        if node.type != tensor.type:
            raise TosaError(f"the result is {node.type}, but {name!r} is declared as {tensor.type}")
        if name in self.values:
            raise TosaError(f"tensor {name!r} is given a value twice")
        if tensor.variable:
            self._emit(make(Op.VARIABLE_WRITE, node, variable=tensor.variable))
        else:
            node.name = name
            self.values[name] = node
        return node

    def _operator(self, record: Record) -> None:
        reader, code, names = self.reader, record["op"], record["outputs"]
        op = reader.schema.ops[code] if code < len(reader.schema.ops) else "UNKNOWN"
        if op == "UNKNOWN":
            if code in LATER_OPS and not reader.is_0_80:
                raise TosaError(f"{LATER_OPS[code]} is new in TOSA 1.1, and not supported")
            raise TosaError(f"operator {self.position} has the unknown opcode {code}")
        location = record["location"] and reader.table(record["location"], "Location")["text"]
        origins = locations.from_text(location) if location else ()
        try:
            with originating(origins):
                if op in VARIABLE_OPS or (op == Op.IDENTITY and len(record["inputs"]) == 1):
                    self._copy(op, record["inputs"], names)
                else:
                    nodes = self._nodes(op, record)
                    if len(nodes) != len(names):
                        raise TosaError(f"gives {len(nodes)} results, but lists {len(names)}")
                    for name, node in zip(names, nodes):
                        self._define(name, node)
        except TosaError as error:
            cause = str(error).removeprefix(f"{op}: ")
            raise TosaError(f"{label(op, names[0] if names else '', origins)}: {cause}") from None

    def _copy(self, op: str, sources: list[str], targets: list[str]) -> None:
        """Read an IDENTITY or a variable operator. Arm's tools write the latter as IDENTITY too."""
        if len(targets) != 1 or len(sources) != (0 if op == Op.VARIABLE else 1):
            raise TosaError(f"cannot have {len(sources)} operands and {len(targets)} results")
        source, target = (
            self._declared(name).variable for name in ((sources or targets)[0], *targets)
        )
        if op != Op.IDENTITY and not (source if op == Op.VARIABLE_READ else target):
            raise TosaError("its tensor is not declared as a variable")
        if op == Op.VARIABLE:
            self._emit(make(op, variable=target))
        elif source or target:
            self._define(targets[0], self._value(sources[0]))
        else:
            self._define(targets[0], self._emit(make(op, self._value(sources[0]))))

    def _nodes(self, op: str, record: Record) -> tuple[Node, ...]:
        """Build an operator, and give its results."""
        inputs = [self._value(name) for name in record["inputs"]]
        declared = [self._declared(name) for name in record["outputs"]]
        attrs, unlisted = self.reader.attributes(op, record), 0
        if op in _SUBGRAPH_ATTRS:
            captured = self._branches(op, attrs)
            inputs += captured
            # A loop passes its captured tensors on as extra results, which the file does not list.
            unlisted = len(captured) if op == Op.WHILE_LOOP else 0
            node = make(op, *inputs, **attrs)
        elif op == Op.CUSTOM:
            attrs["implementation_attrs"] = bytes(attrs["implementation_attrs"])
            node = make(op, *inputs, **attrs, result_types=tuple(t.type for t in declared))
        elif not declared:
            raise TosaError("it lists no result")
        elif op in CONSTANTS:
            if inputs:
                raise TosaError(f"takes no operands, but has {len(inputs)}")
            value = decode(declared[0].data, declared[0].type, self.reader.schema.version)
            node = Node(Op(op), (), {"value": value}, *declared[0].type)
        else:
            unsigned = [self._declared(name).unsigned for name in record["inputs"]]
            node = self._computation(op, inputs, attrs, declared[0], any(unsigned))
        self._emit(node)
        if node.results is None:
            return (node,)
        node.name = record["outputs"][0] if declared else ""
        return tuple(map(self._emit, results(node)[: len(node.results) - unlisted]))

    def _computation(
        self, op: str, inputs: list[Node], attrs: Record, result: _Tensor, unsigned: bool
    ) -> Node:
        if op in (Op.CAST, Op.MATMUL, Op.RESCALE):
            attrs["out_type"] = result.type.dtype
        if self.reader.is_0_80:
            if op == Op.RESCALE:
                attrs["input_unsigned"] |= unsigned
                attrs["output_unsigned"] |= result.unsigned
            elif unsigned or result.unsigned:
                raise TosaError("only RESCALE takes or gives an unsigned type")
            return legacy.upgrade(op, inputs, attrs, result.type)
        operator = OPERATORS[op]
        if operator.arity is not None:
            if len(inputs) != (expected := operator.arity + len(operator.operands)):
                raise TosaError(f"takes {expected} operands, but has {len(inputs)}")
            inputs, operands = inputs[: operator.arity], inputs[operator.arity :]
            attrs.update(zip(operator.operands, operands))
            if any(node.dtype is DType.SHAPE and node.op not in CONSTANTS for node in operands):
                attrs["out_shape"] = result.type.shape
        if op == Op.CLAMP:
            for name in ("min_val", "max_val"):
                attrs[name] = decode_number(attrs[name], inputs[0].dtype)
        elif op == Op.CAST and attrs.pop("input_unsigned"):
            raise TosaError("input_unsigned is new in TOSA 1.1, and not supported")
        # Integers have no NaN, so a file may leave this attribute unset for them.
        if attrs.get("nan_mode") == "unknown (0)" and not inputs[0].dtype.is_float:
            del attrs["nan_mode"]
        return make(op, *inputs, **attrs)

    def _branches(self, op: str, attrs: Record) -> list[Node]:
        """Replace the names of two blocks by graphs, and give the tensors that they capture."""
        reader = self.reader
        if self.depth >= reader.limits.nesting:
            raise TosaError(
                f"control flow nests deeper than Limits.nesting, {reader.limits.nesting}"
            )
        blocks = {key: _BlockReader(reader, self) for key in _SUBGRAPH_ATTRS[op]}
        for key, block in blocks.items():
            name = attrs[key]
            if name not in reader.blocks:
                raise TosaError(f"{key} is {name!r}, but the file has no such block")
            attrs[key] = reader.graphs.get(name) or block.read(reader.blocks[name])
            if block.self_contained:
                reader.graphs[name] = attrs[key]
        captured = {name: self._value(name) for b in blocks.values() for name in b.captured}
        if not captured:
            return []
        # Both graphs must take the same inputs, so each also takes what only the other captures.
        for key, block in blocks.items():
            graph: Graph = attrs[key]
            extra = tuple(
                block.captured.get(name) or placeholder(name, *node.type)
                for name, node in captured.items()
            )
            outputs = graph.outputs + (extra if key == "body_graph" else ())
            attrs[key] = Graph(graph.inputs + extra, outputs, (), graph.effects)
        return list(captured.values())
