"""Wraps generated C in a program that runs it on given inputs, and reports its outputs."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tosa_ref import Array, Graph
from tosakit.backends.cortex_m.qemu.measuring import GCC, Measurement, measure
from tosakit.codegen import Constants, Generated, generate, preamble

WARNINGS = ("-std=c99", "-pedantic", "-Wall", "-Wextra", "-Wshadow", "-Werror")
# Not zero, so that code which reads what it never wrote gives a wrong result.
_STALE_BYTE = 0xA5


class Case(NamedTuple):
    graph: Graph
    inputs: Sequence[Array]


class Harness:
    """Defines the functions of bench.h. Only the last case runs in `bench_run`."""

    def __init__(self, cases: Sequence[Case]) -> None:
        constants, data = Constants("net"), Constants("data")
        self.cases = cases
        self.codes = [generate(x.graph, f"net{n}", constants) for n, x in enumerate(cases)]
        self.constant_bytes = constants.size_bytes
        steps = [
            line for n, pair in enumerate(zip(cases, self.codes)) for line in _steps(n, *pair, data)
        ]
        *before, run, report = steps
        self.source = "\n".join(
            [
                preamble() + constants.source + data.source,
                *(code.source for code in self.codes),
                '#include "bench.h"',
                "#ifndef ARENA",
                f"static uint8_t memory[{max(code.arena_bytes for code in self.codes)}]"
                " __attribute__((aligned(16)));",
                "#define ARENA(bytes) memory",
                "#endif",
                "static uint8_t *arena;",
                "static int32_t status;",
                "void bench_setup(void) {",
                *before,
                f"}}\nvoid bench_run(void) {{ {run} }}",
                f"void bench_finish(void) {{ {report} }}\n",
            ]
        )

    def results(self, reports: Sequence[bytes]) -> list[list[Array] | None]:
        """The outputs of each case, or None for a run that gave an error."""
        pieces, results = iter(reports), []
        for case in self.cases:
            failed = any(next(pieces))
            outputs = [
                np.frombuffer(next(pieces), y.dtype.numpy).reshape(y.shape)
                for y in case.graph.outputs
            ]
            results.append(None if failed else outputs)
        return results

    def on_qemu(
        self, cpu: str, level: str = "-O3", compiler: str = GCC, warnings: Sequence[str] = WARNINGS
    ) -> Measurement:
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "net.c")).write_text(self.source)
            return measure([path], cpu, [level, *warnings], compiler, timeout=900)


def _steps(index: int, case: Case, code: Generated, data: Constants) -> list[str]:
    """The lines that load a case, the line that runs it, and the line that reports."""
    loads = [
        f"arena = ARENA({code.arena_bytes});",
        f"memset(arena, {_STALE_BYTE}, {code.arena_bytes});",
    ]
    given = [
        (at, x.dtype, array) for at, x, array in zip(code.inputs, case.graph.inputs, case.inputs)
    ]
    declared = {v.name: v for x in case.graph.nodes if (v := x.attrs.get("variable"))}
    given += [
        (code.variables[name], v.type.dtype, v.initial)
        for name, v in declared.items()
        if v.initial is not None
    ]
    for at, dtype, values in given:
        array = np.asarray(values, dtype.numpy)
        loads.append(f"memcpy(arena + {at}, {data.add(array)}, {array.nbytes});")
    reports = [
        f"bench_report(arena + {at}, {y.size * y.dtype.numpy.itemsize});"
        for at, y in zip(code.outputs, case.graph.outputs)
    ]
    run = f"status = net{index}_run(arena);"
    return [*loads, run, " ".join(["bench_report(&status, 4);", *reports])]
