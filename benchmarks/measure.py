"""Measures one model, in a process of its own, and prints the figures as one line of JSON."""

import ctypes
import gc
import json
import re
import statistics
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch

import tosa_ref
import tosakit
from benchmarks import models
from benchmarks.plain_vela import plain_vela
from benchmarks.timing import cpu_seconds
from tosa_ref.arm import check_profile, run_reference_model

FP, INT = "TOSA-1.0+FP", "TOSA-1.0+INT"
TARGETS = [FP, INT, "TOSA-1.0+INT+int16", "TOSA-0.80+BI"]
NPUS = {
    "resnet18": ["ethos-u55-128", "ethos-u85-256"],
    "mobilenet_v2_trained": ["ethos-u55-128", "ethos-u85-256"],
    "mobilenet_v3": ["ethos-u55-128", "ethos-u85-256"],
    "efficientnet_b0": ["ethos-u55-128", "ethos-u85-256"],
    "minilm": ["ethos-u85-256"],
    "regnety_002": ["ethos-u55-128", "ethos-u85-256"],
    "mobilenet_v4": ["ethos-u55-128", "ethos-u85-256"],
}


def timed(function, repeats=1, clock=time.process_time):
    """The median CPU time, and the last result."""
    times = []
    for _ in range(repeats):
        result, start = None, clock()
        result = function()
        times.append(clock() - start)
    return statistics.median(times), result


def peak_growth(function):
    """How far a call takes the resident memory above where it was, in bytes. Linux only."""

    def status(field):
        return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])

    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    function()
    return status("VmHWM") - before


def against_arm(program, example, weight_bytes):
    """Our time and Arm's on the same file, once Arm's tools have agreed with our result."""
    (delegate,), (inputs,) = program.delegates, program.delegate_inputs(*example)
    check_profile(delegate.tosa, program.target)
    memory = peak_growth(lambda: tosa_ref.load(delegate.tosa).run(inputs)) + len(delegate.tosa)
    model = tosa_ref.load(delegate.tosa)
    model.run(inputs)
    ours, outputs = timed(lambda: model.run(inputs), 7)
    theirs, expected = timed(lambda: run_reference_model(delegate.tosa, inputs), 1, cpu_seconds)
    for name, array in outputs.items():
        tolerance = 1e-4 * np.abs(array).max() if array.dtype.kind == "f" else 0
        np.testing.assert_allclose(array, expected[name], rtol=0, atol=tolerance)
    return {"run": ours, "arm_run": theirs, "run_memory": memory / weight_bytes}


@torch.no_grad()
def measure(name):
    torch.set_num_threads(1)
    model, example, calibration, held_out = models.build(name)
    expected = [model(*batch) for batch in held_out]
    weight_bytes = sum(parameter.nbytes for parameter in model.parameters())
    # The first export and compile pay for imports.
    tosakit.compile(model, example, INT, calibration=calibration[:1], min_sqnr=None)
    figures = {
        "eager_calibration": timed(lambda: [model(*batch) for batch in calibration], 3)[0],
        "export": timed(lambda: torch.export.export(model, example), 5)[0],
        "targets": {},
    }
    for target in TARGETS + NPUS.get(name, []):
        row = figures["targets"][target] = {}
        programs = []

        def compiled(target=target, row=row, programs=programs):
            compile_ = partial(tosakit.compile, calibration=calibration, whole=True)
            row["compile"], program = timed(
                lambda: compile_(model, example, target), 1, cpu_seconds
            )
            programs.append(program)

        row["memory"] = peak_growth(compiled) / weight_bytes
        program = programs.pop()
        if program.accuracy:
            row["stated"] = program.accuracy.sqnr
        nodes = tosa_ref.load(program.delegates[0].tosa).graph.nodes
        row["operators"] = sum(bool(node.inputs) for node in nodes)
        row |= models.score(name, expected, [program(*batch) for batch in held_out])
        row |= (
            against_arm(program, example, weight_bytes) if program.target.version == "1.0" else {}
        )
        if program.npu:
            (build,) = program.npu
            summary, stream = plain_vela(program)
            assert build.verified
            assert (build.cycles, build.stream) == (float(summary["cycles_total"]), stream)
            row |= {"cycles": build.cycles, "sram_kib": build.sram_bytes // 1024}
    return figures


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1])))
