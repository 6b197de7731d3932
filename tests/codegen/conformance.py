"""Runs a conformance suite as C: `python -m tests.codegen.conformance SUITE [OPERATOR ...]`."""

import sys
from collections import Counter
from pathlib import Path

import numpy as np

import tosa_ref
from tests.codegen.running import run
from tests.tosa_ref import conformance
from tosakit.backends.cortex_m.qemu.harness import Case
from tosakit.codegen import objection

_CASES_PER_FILE = 200


def main(suite, *operators):
    chosen, refused, failures = [], Counter(), []
    for case in conformance.cases(Path(suite)):
        if case.expected is not None and (not operators or case.op in operators):
            graph = tosa_ref.load(case.tosa).graph
            if reason := next(filter(None, map(objection, graph.nodes)), None):
                refused[reason.partition(",")[0]] += 1
            else:
                chosen.append((case, Case(graph, [case.inputs[x.name] for x in graph.inputs])))
    for start in range(0, len(chosen), _CASES_PER_FILE):
        cases, batch = zip(*chosen[start : start + _CASES_PER_FILE])
        for case, (graph, _), outputs in zip(cases, batch, run(batch, flags=["-O0"])):
            found = dict(zip(graph.output_names, outputs or ()))
            if outputs is None or not all(
                found[name].shape == want.shape
                and np.allclose(found[name], want, equal_nan=True, **case.tolerance)
                for name, want in case.expected.items()
            ):
                failures.append(case.name)
    print(*failures, *(f"{count} refused: {reason}" for reason, count in refused.items()), sep="\n")
    print(f"{len(chosen) - len(failures)} of {len(chosen)} cases pass")
    return 1 if failures or not chosen else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if len(sys.argv) > 1 else __doc__)
