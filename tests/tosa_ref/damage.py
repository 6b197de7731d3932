"""Damaged files, and what must hold for them: each runs, or raises TosaError."""

import struct

import numpy as np

import tosa_ref
from tests.tosa_ref.building import PLAIN_WINDOW, countdown, graph_of, nested, random_inputs, tensor
from tosa_ref import DType, Origin, Variable, const, make, originating

_EDGES = [0, 1, -1, 2, 7, 64, 255, 8192, 2**16, 2**30, 2**31 - 1, -(2**31)]


def sample_files():
    """Small files that between them use every kind of table and field."""
    with originating((Origin("conv", "aten.conv2d", "stem", "net.py", 7),)):
        x = tensor(DType.INT8, 1, 4, 4, 2)
        weight, bias = const(np.ones((2, 2, 2, 2)), DType.INT4), const([1, 2], DType.INT32)
        y = make("CONV2D", x, weight, bias, **PLAIN_WINDOW, input_zp=3)
        y = make("RESCALE", y, multiplier=[2**30], shift=[33], out_type=DType.INT8)
    y = make("PAD", make("TABLE", y, table=np.arange(-128, 128)), padding=(0, 0, 1, 0, 0, 1, 0, 0))
    integer = make(
        "AVG_POOL2D",
        make("CLAMP", y, min_val=-5, max_val=9),
        kernel=(2, 2),
        stride=(2, 2),
        pad=(0,) * 4,
    )
    y = make(
        "RESIZE", tensor(DType.BF16, 1, 2, 2, 1), scale=(2, 1, 2, 1), offset=(0, 0), border=(0, 0)
    )
    y = make(
        "SLICE", make("TILE", y, multiples=(1, 2, 1, 1)), start=(0, 1, 0, 0), size=(1, 4, 3, 1)
    )
    y = make("TRANSPOSE", make("RESHAPE", y, shape=(1, 4, 3)), perms=(0, 2, 1))
    floats = make("REDUCE_MAX", make("GATHER", y, const([[2, 0]], DType.INT32)), axis=1)
    graphs = [
        graph_of(integer),
        graph_of(floats),
        graph_of(countdown(const(3, DType.INT32))),
        nested(2),
    ]
    state = Variable("state", tensor(DType.FP32, 2).type, np.ones(2, np.float32))
    total = make("ADD", make("VARIABLE_READ", variable=state), tensor(DType.FP32, 2))
    stateful = graph_of(total, effects=[make("VARIABLE_WRITE", total, variable=state)])
    return [tosa_ref.write(graph, version) for graph in graphs for version in ("1.0", "0.80")] + [
        tosa_ref.write(stateful)
    ]


def damaged(tosa, rng):
    data = bytearray(tosa)
    if rng.random() < 0.1:
        return bytes(data[: rng.integers(len(data))])
    for _ in range(rng.integers(1, 4)):
        place, kind = rng.integers(len(data) - 4), rng.integers(3)
        if kind == 0:
            data[place] ^= 1 << rng.integers(8)
        elif kind == 1:
            data[place] = rng.integers(256)
        else:
            struct.pack_into("<i", data, place & ~3, rng.choice(_EDGES))
    return bytes(data)


def exercise(tosa, limits):
    """Read, print, run and write a file. Gives whether it ran."""
    try:
        tosa_ref.listing(tosa_ref.read(tosa, limits=limits).graph)
        model = tosa_ref.load(tosa, limits=limits)
        outputs = model.run(random_inputs(model.inputs))
    except tosa_ref.TosaError:
        return False
    assert {name: y.shape for name, y in outputs.items()} == {
        n: t.shape for n, t in model.outputs.items()
    }
    again = tosa_ref.load(tosa_ref.write(model.graph, model.version, check=False), limits=limits)
    assert set(again.outputs.values()) == set(model.outputs.values())
    return True
