"""Compiles the image models to a board's budgets, and prints the table in docs/memory.md."""

from functools import partial

import torch

import tosakit
from benchmarks import models
from benchmarks.timing import cpu_seconds

NPU = "ethos-u55-128"
# For each model, pairs of SRAM and flash in KiB.
BUDGETS = {
    "mobilenet_v3": [(384, None), (384, 2048)],
    "mobilenet_v2_trained": [(384, 3072)],
    "resnet18": [(None, 7680)],
    "regnety_002": [(640, 2304)],
    "mobilenet_v4": [(256, 2816)],
}


def timed_compile(workload, sram=None, flash=None):
    target = tosakit.Target.ethos_u(
        NPU, sram_bytes=sram and sram << 10, flash_bytes=flash and flash << 10
    )
    start = cpu_seconds()
    program = tosakit.compile(
        workload.model, workload.example_inputs, target, calibration=workload.calib, nhwc_io=True
    )
    return program, cpu_seconds() - start


@torch.no_grad()
def rows(name):
    workload = models.build(name)
    score = partial(models.score, name, [workload.model(*batch) for batch in workload.held_out])
    for sram, flash in [(None, None), *BUDGETS[name]]:
        program, seconds = timed_compile(workload, sram, flash)
        (build,), used = program.npu, program.footprint
        assert build.verified
        sizes = (
            f"{size / 1024:,.0f}" + (f" of {limit:,}" if limit else "")
            for size, limit in ((used.sram_bytes, sram), (used.flash_bytes, flash))
        )
        sqnr = score([program(*batch) for batch in workload.held_out])["sqnr_db"]
        yield name, *sizes, f"{sqnr:.1f}", f"{build.cycles / 1e6:.2f}", f"{seconds:.0f}"


if __name__ == "__main__":
    torch.set_num_threads(1)
    # The first compile pays for imports, and for the simulator's kernels.
    x = (torch.randn(1, 3, 8, 8),)
    tosakit.compile(torch.nn.Conv2d(3, 8, 3).eval(), x, NPU, calibration=[x])
    print("| Model | SRAM, KiB | Flash, KiB | SQNR, dB | Cycles, millions | Compiling, s |")
    print("|---" * 6 + "|")
    for name in BUDGETS:
        for row in rows(name):
            print(f"| {' | '.join(row)} |", flush=True)
