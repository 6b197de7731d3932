"""Builds generated C for this machine or for QEMU, and runs it."""

import subprocess
import tempfile
from pathlib import Path

import numpy as np

from tosa_ref import Executor
from tosakit.backends.cortex_m.qemu.harness import WARNINGS, Harness
from tosakit.backends.cortex_m.qemu.measuring import HERE, split_reports

SANITIZERS = ("-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all")
# Each arena is a block of the heap, so that AddressSanitizer knows where it ends.
_BEFORE = """#include <stdio.h>
#include <stdlib.h>
#define ARENA(bytes) (free(arena), malloc(bytes))
"""
_AFTER = """void bench_report(const void *data, uint32_t size) {
    fwrite(&size, sizeof size, 1, stdout);
    fwrite(data, 1, size, stdout);
}
int main(void) { bench_setup(); bench_run(); bench_finish(); free(arena); return 0; }
"""


def run(cases, machine="gcc", flags=("-O1",)):
    """The outputs of each case, or None. `machine` is a Cortex-M, or a compiler for the PC."""
    harness = Harness(cases)
    if machine.startswith("cortex"):
        return harness.results(harness.on_qemu(machine, *flags).reports)
    with tempfile.TemporaryDirectory() as folder:
        source, binary = Path(folder, "net.c"), Path(folder, "net")
        source.write_text(_BEFORE + harness.source + _AFTER)
        for command in (
            [machine, *WARNINGS, *flags, f"-I{HERE}", source, "-lm", "-o", binary],
            [binary],
        ):
            done = subprocess.run(command, capture_output=True, timeout=600)
            assert done.returncode == 0, done.stderr.decode()[:3000]
    return harness.results(split_reports(done.stdout))


def differences(cases, results):
    """The indices of the cases whose outputs are not the interpreter's."""

    def same(have, want):
        if want.dtype.kind == "f":
            return np.allclose(have, want, rtol=1e-4, atol=1e-4, equal_nan=True)
        return np.array_equal(have, want)

    return [
        index
        for index, (case, outputs) in enumerate(zip(cases, results, strict=True))
        if outputs is None or not all(map(same, outputs, Executor(case.graph).run(case.inputs)))
    ]
