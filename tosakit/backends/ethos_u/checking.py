"""Compares Vela's commands, run on the simulator, with the TOSA that they were made from."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

import tosa_ref
from tosa_ref import Array, DType, Graph, Model, Op, UnpredictableError
from tosakit.backends.ethos_u.stream import Stream
from tosakit.backends.ethos_u.vela import require_numba
from tosakit.backends.random_inputs import ORDINARY_RANGES, PortDescription, random_input

Arrays: TypeAlias = Mapping[str, Array]

# Raise this when the check learns to refuse more, so that saved builds are checked again.
REVISION = 2

_LIMITS = tosa_ref.Limits(tensor_bytes=1 << 62, live_bytes=1 << 62, work=1 << 62)
# These are tried before the ordinary ranges.
_WIDE_RANGES = ((-(2**31), 2**31), (-(2**15), 2**15))
# One run says little about a graph with few outputs, and costs little if the graph is small.
_RANDOM_TRIALS, _RANDOM_TRIALS_IF_SMALL, _SMALL_GRAPH_ELEMENTS = 1, 3, 1 << 17


class CannotCheck(Exception):
    """The commands may be right or wrong. The message says why that cannot be told."""


class Trial(NamedTuple):
    """Inputs by name, and the outputs that the TOSA gives for them."""

    inputs: Arrays
    outputs: Arrays


def load(tosa: bytes) -> Model:
    return tosa_ref.load(tosa, limits=_LIMITS, level="none")


def trials(
    model: Model, ports: Sequence[PortDescription], samples: Sequence[Arrays]
) -> list[Trial]:
    """The first sample, and random inputs that span as much of each port's range as TOSA allows."""
    found = list(filter(None, (_trial(model, sample) for sample in samples[:1])))
    small = sum(node.size for node in model.graph.nodes) <= _SMALL_GRAPH_ELEMENTS
    generator = np.random.default_rng(0)
    for index in range(_RANDOM_TRIALS_IF_SMALL if small else _RANDOM_TRIALS):
        draws = _draws(model, ports, samples[0] if samples else None, generator, narrowing=index)
        if trial := next(filter(None, (_trial(model, inputs) for inputs in draws)), None):
            found.append(trial)
    if not found:
        raise CannotCheck("TOSA leaves the result undefined on every input that was tried")
    return found


def fault(stream: Stream, graph: Graph, tried: Sequence[Trial]) -> str | None:
    """How the commands differ from their graph, or None if they agree on every trial."""
    require_numba()
    from tosakit.backends.ethos_u.simulator import NotModelled, SimulationError

    inputs = graph.read_inputs
    for nodes, slots in ((inputs, stream.inputs), (graph.outputs, stream.outputs)):
        if [n.size * n.dtype.numpy.itemsize for n in nodes] != [s.size_bytes for s in slots]:
            return "Vela's commands have other ports than the TOSA"
    for trial in tried:
        try:
            results = simulated(stream, [trial.inputs[node.name] for node in inputs])
        except NotModelled as error:
            raise CannotCheck(f"the simulator lacks a feature that they use ({error})") from None
        except SimulationError as error:
            return f"Vela's commands fail on the simulator ({error})"
        for name, result in zip(graph.output_names, results):
            expected = trial.outputs[name].ravel()
            if (result.ravel().astype(expected.dtype) != expected).any():
                return "Vela's commands give other results than the TOSA"
    return None


def simulated(stream: Stream, inputs: Sequence[Array]) -> list[Array]:
    require_numba()
    # Imported here, so that loading or inspecting a program does not wait for it.
    from tosakit.backends.ethos_u.simulator import simulate

    return simulate(stream, inputs)


def _trial(model: Model, inputs: Arrays) -> Trial | None:
    try:
        return Trial(inputs, model.run(inputs))
    except UnpredictableError:
        return None


def _draws(
    model: Model,
    ports: Sequence[PortDescription],
    sample: Arrays | None,
    generator: np.random.Generator,
    narrowing: int,
) -> Iterator[Arrays]:
    """Random inputs, from the widest to the tamest. Quantized ports always span their range."""
    quantized = {p["name"]: random_input(p, generator) for p in ports if p["scale"] is not None}
    plain = [port for port in ports if port["scale"] is None]
    if not plain:
        yield quantized
        return
    for bounds in (*_WIDE_RANGES[narrowing:], *ORDINARY_RANGES):
        inputs = quantized | {port["name"]: random_input(port, generator, bounds) for port in plain}
        if bounds in ORDINARY_RANGES or not _overflows(model, inputs):
            yield inputs
        if sample and bounds == ORDINARY_RANGES[0]:
            yield {**sample, **quantized}


def _overflows(model: Model, inputs: Arrays) -> bool:
    """Whether an int32 product overflows, which TOSA wraps and a U55 saturates.

    Nearly every product does on huge inputs, so that is a fault only on ordinary ones.
    """
    products = [
        node.inputs
        for node in model.graph.nodes
        if node.op == Op.MUL and node.inputs[0].dtype is DType.INT32 and not node.attrs["shift"]
    ]
    if not products:
        return False
    try:
        traced = model.trace(inputs, keep={x.name for pair in products for x in pair}).tensors
    except UnpredictableError:
        return True
    known = {**inputs, **traced}
    operands = ([x.array if x.op == Op.CONST else known[x.name] for x in p] for p in products)
    return any(np.abs(a.astype(np.int64) * b).max() >= 2**31 for a, b in operands)
