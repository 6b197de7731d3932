"""Checks the simulator against Arm: `python -m tests.simulator.conformance SUITE [NPU ...]`.

Vela compiles each valid integer case of a TOSA conformance suite, and the simulator must give the
expected outputs. A difference passes only if allowing for a known fault of Vela's removes it.
"""

import sys
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np

import tosa_ref
from tests.simulator.plain_vela import compile_stream
from tests.tosa_ref.building import graph_of
from tests.tosa_ref.conformance import Case, cases
from tosakit.backends.ethos_u.simulator import (
    MemoryFault,
    SimulationError,
    execute,
    rules,
    simulate,
)
from tosakit.backends.ethos_u.vela import VelaFailure

NPUS = ("u55-128", "u65-512", "u85-256")
EXACT, REFUSED, UNEXPLAINED = "exact", "refused by Vela", "UNEXPLAINED"


def integer_cases(suite: Path) -> list[Case]:
    valid = (case for case in cases(suite) if case.expected is not None)
    return [
        case
        for case in valid
        if all(a.dtype.kind in "iub" for a in (*case.inputs.values(), *case.expected.values()))
    ]


def verdict(case: Case, npu: str) -> str:
    try:
        stream = compile_stream(case.tosa, npu)
    except VelaFailure:
        return REFUSED
    inputs, expected = list(case.inputs.values()), list(case.expected.values())
    try:
        outputs = simulate(stream, inputs)
    except SimulationError as error:
        writes_weights = isinstance(error, MemoryFault) and "read-only" in str(error)
        if writes_weights and _equal(_with_writable_weights(stream, inputs), expected):
            return "Vela writes to the weights"
        if "core 1 has 0 bytes of scales" in str(error) and verdict(case, "u65-256") == EXACT:
            return "Vela gives the second core no scales"
        reverses_by_pooling = case.op == "REVERSE" and "pooling of 32-bit values" in str(error)
        if reverses_by_pooling and _equal(_with_any_pooling_allowed(stream, inputs), expected):
            return "Vela reverses 32-bit values by pooling"
        return f"{UNEXPLAINED}: {case.name}: {error}"
    if _equal(outputs, expected):
        return EXACT

    graph = tosa_ref.load(case.tosa).graph
    if case.op in ("CAST", "ARITHMETIC_RIGHT_SHIFT") and not npu.startswith("u85"):
        a, *rest = _operands(graph.outputs[0], case.inputs)
        if case.op == "CAST":
            fault, predicted = "Vela's CAST saturates", np.clip(a, *graph.outputs[0].dtype.limits)
        else:
            fault, predicted = "Vela's shift rounds", a + (1 << rest[0] >> 1) >> rest[0]
        if _equal(outputs, [predicted.astype(expected[0].dtype)]):
            return fault
    return f"{UNEXPLAINED}: {case.name}: wrong values"


def _equal(outputs, expected) -> bool:
    return [y.tobytes() for y in outputs] == [y.tobytes() for y in expected]


def _operands(node, inputs):
    model = tosa_ref.load(tosa_ref.write(graph_of(*node.inputs), "1.0"))
    return [value.astype(np.int64) for value in model.run(inputs).values()]


def _with_writable_weights(stream, inputs):
    weights = np.frombuffer(stream.weights, np.uint8).copy()
    arena = np.zeros(stream.arena_bytes, np.uint8)
    for slot, array in zip(stream.inputs, inputs, strict=True):
        arena[slot.offset :][: slot.size_bytes] = np.frombuffer(array.tobytes(), np.uint8)
    execute(stream.commands, {0: weights, 1: arena})
    return [arena[slot.offset :][: slot.size_bytes] for slot in stream.outputs]


def _with_any_pooling_allowed(stream, inputs):
    with mock.patch.object(rules, "_forbidden_pooling", return_value=()):
        return simulate(stream, inputs)


def main(suite: str, *npus: str) -> int:
    chosen, passed = integer_cases(Path(suite)), True
    for npu in npus or NPUS:
        counts = Counter(verdict(case, npu) for case in chosen)
        print(f"{npu}: {len(chosen)} integer cases")
        print(*(f"{count:6}  {name}" for name, count in counts.most_common()), sep="\n")
        passed &= counts[EXACT] > 0 and not any(name.startswith(UNEXPLAINED) for name in counts)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if len(sys.argv) > 1 else __doc__)
