"""Turns each delegate that no device's compiler has built into C for the processor."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import tosa_ref
from tosa_ref import Graph, Op
from tosa_ref.ir.text import all_graphs
from tosakit import codegen
from tosakit.backends import Build, Firmware, Slot, Target
from tosakit.backends.memory_plan import MemoryPlan
from tosakit.deploy import DeployError
from tosakit.deploy.c.memory_plan import memory_plan
from tosakit.runtime.contents import Contents
from tosakit.runtime.delegate import Delegate
from tosakit.runtime.ports import Port

_ARENA_REGION = 1
# A C library's functions and a fused multiply-add differ from the interpreter in the last bits.
_FLOAT_TOLERANCE = 2**-10
# Those bits can decide how a float rounds to an integer, and later layers spread that step.
_ROUNDED_TOLERANCE = 2**-5


@dataclass(frozen=True)
class ProcessorCode(Firmware, Build):
    """One delegate as C. Its variables come last among its inputs, and again among its outputs."""

    source: str = field(repr=False)
    entry: str
    """The function that runs it."""
    read: tuple[str, ...]
    new_constant_bytes: int
    """The size of the constants that no earlier delegate has too."""
    float_tolerance: float
    """The error that a float output may have, as a share of the output's largest magnitude."""
    integer_tolerance: float
    plan: MemoryPlan = field(repr=False)

    @property
    def constant_bytes(self) -> int:
        return self.new_constant_bytes

    def inputs_read(self) -> Sequence[str]:
        return self.read

    def memory_plan(self) -> MemoryPlan:
        return self.plan

    def for_firmware(self) -> Firmware:
        return self


def with_processor_code(
    method: Contents, constants: codegen.Constants, prefixes: Iterator[str]
) -> Contents:
    """Each new delegate's identifiers start with the next of the prefixes."""
    parts = zip(method.builds, method.delegates, method.delegate_targets)
    builds = [
        _generated(delegate, target, constants, next(prefixes)) if build is None else build
        for build, delegate, target in parts
    ]
    return replace(method, builds=list(builds))


def require_c(graph: Graph, target: tosa_ref.Target) -> None:
    if target.version != "1.0":
        raise DeployError(f"C is generated from TOSA 1.0, and this is {target}")
    if reason := next(filter(None, map(codegen.objection, graph.nodes)), None):
        raise DeployError(reason)


def tolerances(graph: Graph) -> tuple[float, float]:
    """How far C may be from the interpreter in a float and in an integer output.

    Each is a share of the output's largest magnitude.
    """
    nodes = [node for inner in all_graphs(graph) for node in inner.nodes]
    casts = [node for node in nodes if node.op == Op.CAST and node.dtype.is_int]
    rounding = _ROUNDED_TOLERANCE * any(node.inputs[0].dtype.is_float for node in casts)
    return max(rounding, _FLOAT_TOLERANCE), rounding


def _generated(
    delegate: Delegate, target: Target, constants: codegen.Constants, prefix: str
) -> ProcessorCode:
    graph, before = delegate.graph(), constants.size_bytes
    require_c(graph, target)
    read = tuple(node.name for node in graph.read_inputs)
    code = codegen.generate(replace(graph, inputs=graph.read_inputs), prefix, constants)
    inputs, outputs = ({p.name: p for p in ports} for ports in (delegate.inputs, delegate.outputs))
    offsets = dict(zip(graph.output_names, code.outputs, strict=True))
    variables = _slots(delegate.variables, (code.variables[p.name] for p in delegate.variables))
    return ProcessorCode(
        code.source,
        f"{prefix}_run",
        read,
        constants.size_bytes - before,
        *tolerances(graph),
        memory_plan(graph, code),
        arena_bytes=code.arena_bytes,
        fast_arena_bytes=0,
        inputs=_slots(map(inputs.__getitem__, read), code.inputs) + variables,
        outputs=_slots(outputs.values(), map(offsets.__getitem__, outputs)) + variables,
    )


def _slots(ports: Iterable[Port], offsets: Iterable[int]) -> tuple[Slot, ...]:
    return tuple(
        Slot(_ARENA_REGION, offset, port.shape, port.dtype.itemsize)
        for port, offset in zip(ports, offsets, strict=True)
    )
