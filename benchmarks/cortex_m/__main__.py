"""Counts the instructions and memory of generated C: `python -m benchmarks.cortex_m [NAME ...]`.

Each model is compiled, built with `gcc -O3`, run on QEMU and compared with the interpreter.
"""

import sys
from typing import NamedTuple

import numpy as np

import tosa_ref
import tosakit
from benchmarks.cortex_m import networks, other_models
from tosa_ref.ir.operators import PRODUCTS
from tosakit.backends.cortex_m.qemu.harness import Case, Harness

CPUS = ("cortex-m55", "cortex-m4")
_CALIBRATION_SAMPLES = 16


class Peer(NamedTuple):
    """Instructions and code are given for each of `CPUS`, and RAM for the first."""

    instructions: tuple[int, int]
    code_bytes: tuple[int, int]
    ram_bytes: int


# The best builds of CMSIS-NN at commit 99f736a, as docs/generated-code.md describes them.
CMSIS_NN = {
    "ds_cnn": Peer((1_647_879, 7_387_889), (17_400, 24_900), 21_176),
    "resnet8": Peer((4_332_435, 28_579_237), (12_100, 20_000), 50_472),
    "mobilenet": Peer((5_895_206, 23_252_917), (19_900, 27_400), 56_008),
    "autoencoder": Peer((59_400, 571_000), (6_300, 9_600), 1_220),
}
MODELS = networks.MODELS | other_models.MODELS
WIDENED = "+widening"


def _graph(name: str, cpu: str) -> tosa_ref.Graph:
    model, data = networks.build(*MODELS[name.removesuffix(WIDENED)], _CALIBRATION_SAMPLES)
    options = {} if name.endswith(WIDENED) else {"min_sqnr": None}
    program = tosakit.compile(model, data[0], cpu, calibration=data, nhwc_io=True, **options)
    (delegate,) = program.delegates
    return tosa_ref.load(delegate.tosa).graph


def _macs(node: tosa_ref.Node) -> int:
    x, weights = node.inputs[:2]
    return node.size * (x.shape[-1] if node.op == "MATMUL" else weights.size // node.shape[-1])


def _row(name: str, cpu: str) -> str:
    graph, rng = _graph(name, cpu), np.random.default_rng(0)
    inputs = [rng.integers(*x.dtype.limits, x.shape, x.dtype.numpy) for x in graph.inputs]
    harness = Harness([Case(graph, inputs)])
    measured = harness.on_qemu(cpu)
    (outputs,) = harness.results(measured.reports)
    expected = tosa_ref.Executor(graph).run(inputs)
    if outputs is None or not all(map(np.array_equal, outputs, expected)):
        sys.exit(f"{name} on {cpu} does not give the interpreter's results")
    figures = [measured.instructions, harness.codes[0].arena_bytes + measured.stack, measured.code]
    cells = [f"{figure:,}" for figure in figures]
    if peer := CMSIS_NN.get(name.removesuffix(WIDENED)):
        index = CPUS.index(cpu)
        theirs = peer.instructions[index], peer.ram_bytes, peer.code_bytes[index]
        cells = [
            f"{cell} ({ours / other:.2f})" for cell, ours, other in zip(cells, figures, theirs)
        ]
    macs = sum(_macs(node) for node in graph.nodes if node.op in PRODUCTS)
    cells.insert(1, f"{measured.instructions / macs:.2f}")
    return f"| {name} | {cpu} | {' | '.join(cells)} |"


def main(*names: str) -> None:
    print("Instructions are not cycles. Ratios in brackets are to CMSIS-NN in int8.\n")
    print("| Model | Processor | Instructions | For each MAC | RAM, with the stack | Code |")
    print("|---|---|---|---|---|---|")
    for name in names or [*CMSIS_NN, *(name + WIDENED for name in CMSIS_NN), *other_models.MODELS]:
        for cpu in CPUS:
            print(_row(name, cpu), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
