"""What the generator decides, which needs no C compiler."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.tosa_ref.building import graph_of, nested, random_values, tensor
from tosa_ref import DType, Graph, TosaError, const, make
from tosakit.codegen import Constants, arena, generate, objection
from tosakit.codegen.tensors import Buffer

I8, I16, I32 = DType.INT8, DType.INT16, DType.INT32


def rescale(x, dtype=I8, shift=38):
    return make("RESCALE", x, multiplier=[1 << 30], shift=[shift], out_type=dtype)


def layer(x, op="CONV2D", dtype=I8):
    channels = x.shape[-1]
    shape = (channels, 3, 3, channels) if op == "CONV2D" else (3, 3, channels, 1)
    weights = const(random_values(np.random.default_rng(0), dtype, shape), dtype)
    window = {"pad": (1, 1, 1, 1), "stride": (1, 1), "dilation": (1, 1)}
    return rescale(make(op, x, weights, const([0], I32), **window))


def code_of(*outputs):
    return generate(graph_of(*outputs), "net", Constants("net"))


@pytest.mark.parametrize("dtype", [DType.FP16, DType.BF16, DType.FP8E4M3])
def test_other_types_are_refused_by_name(dtype):
    cast = make("CAST", tensor(DType.FP32, 4), out_type=dtype)
    assert str(dtype) in objection(cast)
    with pytest.raises(TosaError, match=str(dtype)):
        code_of(cast)


def test_a_type_inside_a_branch_is_refused_too():
    x = tensor()
    inner = Graph((x,), (make("CAST", make("CAST", x, out_type=DType.FP16), out_type=DType.FP32),))
    branch = make("COND_IF", const(True, DType.BOOL), x, then_graph=inner, else_graph=inner)
    assert "fp16" in objection(branch)
    assert not any(map(objection, nested(2).nodes))


@pytest.mark.parametrize(("op", "size"), [("CONV2D", 16 * 9 * 16), ("DEPTHWISE_CONV2D", 9 * 16)])
def test_variants_share_their_weights(op, size):
    """A column of pixels and one long row each find their windows in a way of their own."""
    constants = Constants("net", for_several_shapes=True)
    for height, width in ((8, 8), (13, 20), (9, 1), (1, 200)):
        generate(graph_of(layer(tensor(I8, 1, height, width, 16), op)), "net", constants)
        assert constants.size_bytes == size


@pytest.mark.parametrize("op", ["CONV2D", "DEPTHWISE_CONV2D"])
def test_int4_weights_take_half_the_flash(op):
    sizes = []
    for dtype in (I8, DType.INT4):
        constants = Constants("net")
        generate(graph_of(layer(tensor(I8, 1, 8, 8, 16), op, dtype)), "net", constants)
        sizes.append(constants.size_bytes)
    assert sizes[0] == 2 * sizes[1]


def test_a_chain_of_layers_works_in_place():
    x = y = tensor(I8, 1, 64, 32, 16)
    for op in ("CONV2D", "DEPTHWISE_CONV2D") * 3:
        y = layer(y, op)
    assert code_of(y).arena_bytes < 1.2 * x.size


def test_a_residual_sum_is_never_stored_as_int32():
    x = tensor(I8, 1, 64, 32, 16)
    total = make("ADD", rescale(layer(layer(x)), I32, 11), rescale(x, I32, 11))
    assert code_of(rescale(total, I8, 50)).arena_bytes < 2.2 * x.size


def test_a_layer_in_two_parts_stores_neither():
    x = tensor(I8, 1, 64, 32, 16)
    parts = (rescale(layer(x).inputs[0], I32, shift) for shift in (32, 40))
    assert code_of(rescale(make("ADD", *parts))).arena_bytes < 1.2 * x.size


def test_only_the_slice_that_is_read_is_rescaled():
    x = tensor(I8, 100, 64)
    assert code_of(make("SLICE", rescale(x, I32), start=(3, 0), size=(1, 64))).arena_bytes < 7000


@settings(max_examples=40, deadline=None)
@given(st.lists(st.tuples(st.integers(1, 500), st.integers(0, 9), st.integers(0, 60)), max_size=9))
def test_live_buffers_share_bytes_only_as_a_layer_allows(layers):
    buffers, steps = [Buffer(100)], []
    for size, operand, lead in layers:
        x, y = buffers[operand % len(buffers)], Buffer(size)
        steps.append(arena.Use([x, y], y, {x: arena.Overlap(lead)}))
        buffers.append(y)
    offsets = arena.plan(steps)
    for time, step in enumerate(steps):
        y, later = step.result, {x for after in steps[time + 1 :] for x in after.buffers}
        for x in {*step.overlaps, *(later & set(buffers[: time + 1]))}:
            room = y.size_bytes if x in later else min(step.overlaps[x].lead, y.size_bytes)
            assert offsets[y] + room <= offsets[x] or offsets[x] + x.size_bytes <= offsets[y]


@pytest.mark.parametrize(
    ("dtype", "values", "text"),
    [
        (np.int8, [-128, 0, 127] * 9, "-128,0,127," * 8 + "\n    -128,0,127,"),
        (np.int32, [-(2**31), 5, -5, 5], "INT32_MIN,5,-5,5,"),
        (np.float32, [0.0, -0.0, 0.1, np.nan, -np.inf], "0.0f,-0.0f,0.1f,NAN,-INFINITY,"),
    ],
)
def test_constants_are_spelled_exactly(dtype, values, text):
    constants = Constants("net")
    constants.add(np.array(values, dtype))
    assert constants.source.endswith(f"[{len(values)}] TK_ALIGNED = {{\n    {text}\n}};\n")
