"""Checks that the interpreter's time and memory grow linearly with operators and with the batch.

OMP_NUM_THREADS=1 python benchmarks/interpreter_scaling.py
"""

import sys
import time
import tracemalloc

import numpy as np

import tosa_ref
from tosa_ref import DType, Graph, const, make, placeholder

MOST_GROWTH = 15
"""How many times the time or memory may grow for ten times the work."""


def chain(operators: int) -> Graph:
    x = y = placeholder("x", DType.FP32, (4, 4))
    for _ in range(operators // 4):
        y = make("MUL", make("ADD", y, x), const([[0.5]], DType.FP32))
        y = make("TRANSPOSE", make("TANH", y), perms=(1, 0))
    return Graph((x,), (y,))


def convolutions(batch: int) -> Graph:
    rng = np.random.default_rng(0)
    window = {"pad": (1, 1, 1, 1), "stride": (1, 1), "dilation": (1, 1)}
    x = y = placeholder("x", DType.INT8, (batch, 56, 56, 64))
    for op, shape in [("CONV2D", (64, 3, 3, 64)), ("DEPTHWISE_CONV2D", (3, 3, 64, 1))] * 4:
        weight = const(rng.integers(-127, 128, shape), DType.INT8)
        y = make(op, y, weight, const([0], DType.INT32), **window)
        y = make("RESCALE", y, multiplier=[2**30], shift=[40], out_type=DType.INT8)
    return Graph((x,), (y,))


def timed(action):
    """The result, and the least CPU seconds of three tries."""
    seconds = []
    for _ in range(3):
        result = None
        started = time.process_time()
        result = action()
        seconds.append(time.process_time() - started)
    return result, min(seconds)


def measure(graph: Graph) -> dict[str, float]:
    tosa, write = timed(lambda: tosa_ref.write(graph))
    model, load = timed(lambda: tosa_ref.load(tosa))
    inputs = {name: np.ones(shape, dtype.numpy) for name, (dtype, shape) in model.inputs.items()}
    _, run = timed(lambda: model.run(inputs))
    tracemalloc.start()
    tosa_ref.load(tosa).run(inputs)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return {"write s": write, "load s": load, "run s": run, "peak MB": peak / 1e6}


def main() -> bool:
    linear = True
    for title, build, size in (("operators", chain, 10_000), ("batch", convolutions, 1)):
        small, large = measure(build(size)), measure(build(10 * size))
        print(f"{title:10}{size:>10}{10 * size:>10}    growth")
        for name in small:
            growth = large[name] / small[name]
            print(f"{name:10}{small[name]:10.3f}{large[name]:10.3f}{growth:10.1f}")
            linear &= growth <= MOST_GROWTH
    return linear


if __name__ == "__main__":
    sys.exit(0 if main() else f"something grew more than {MOST_GROWTH} times")
