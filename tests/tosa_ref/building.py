"""Short ways to build and run small graphs."""

from pathlib import Path

import numpy as np
import pytest

import tosa_ref
from tosa_ref import DType, Graph, arm, const, make, placeholder, results

SHARED = Path(__file__).resolve().parents[3] / "shared"
PLAIN_WINDOW = {"pad": (0, 0, 0, 0), "stride": (1, 1), "dilation": (1, 1)}

needs_arm = pytest.mark.skipif(not arm.available(), reason="tosa-tools is not installed")


def tensor(dtype=DType.FP32, *shape, name="x"):
    return placeholder(name, dtype, shape)


def graph_of(*outputs, effects=()):
    """A graph with every placeholder as an input, and outputs named y0, y1 and so on."""
    outputs = [y for node in outputs for y in (results(node) or [node])]
    inputs = [node for node in tosa_ref.ordered([*outputs, *effects]) if node.op == "INPUT"]
    names = tuple(f"y{i}" for i in range(len(outputs)))
    return Graph(tuple(inputs), tuple(outputs), names, tuple(effects))


def model_of(*outputs, version="1.0", **options):
    return tosa_ref.load(tosa_ref.write(graph_of(*outputs), version), **options)


def run(op, *operands, version="1.0", **attrs):
    """The result of one operator on `(values, dtype)` pairs, by way of a file."""
    node = make(op, *(const(*operand) for operand in operands), **attrs)
    return model_of(node, version=version).run()["y0"]


def random_values(rng, dtype, shape):
    if dtype is DType.BOOL:
        return rng.random(shape) < 0.5
    if dtype is DType.INT4:
        return rng.integers(-7, 8, shape).astype(np.int8)
    if dtype.is_int:
        return rng.integers(*dtype.limits, shape, endpoint=True).astype(dtype.numpy)
    return np.asarray(rng.standard_normal(shape), np.float32).astype(dtype.numpy)


def extreme_values(rng, dtype, shape):
    """Mostly the ends of the type's range, in runs, which is what makes 16-bit sums saturate."""
    ends = rng.choice(dtype.limits, (*shape[:-1], 1))
    values = np.where(rng.random(shape) < 0.8, ends, random_values(rng, dtype, shape))
    return values.astype(dtype.numpy)


def random_inputs(types, seed=0):
    rng = np.random.default_rng(seed)
    return {name: random_values(rng, *type_) for name, type_ in types.items()}


def countdown(start):
    """A loop that takes an int32 down to zero."""
    i, j = tensor(DType.INT32, name="i"), tensor(DType.INT32, name="j")
    cond = Graph((i,), (make("GREATER", i, const(0, DType.INT32)),))
    body = Graph((j,), (make("SUB", j, const(1, DType.INT32)),))
    return make("WHILE_LOOP", start, cond_graph=cond, body_graph=body)


def nested(depth):
    """A graph that negates a scalar inside so many levels of COND_IF."""
    x = tensor()
    graph = Graph((x,), (make("NEGATE", x),))
    for _ in range(depth):
        x = tensor()
        branch = make("COND_IF", const(True, DType.BOOL), x, then_graph=graph, else_graph=graph)
        graph = Graph((x,), results(branch), ("y",))
    return graph
