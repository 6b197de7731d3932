"""Each known fault of Vela's is avoided, and the check catches it when its workaround is off."""

import logging

import numpy as np
import pytest
import torch

import tosa_ref
import tosakit
from lowering.value import Value, concat, constant, elementwise, maximum, operator
from quantizer.forms.fixed_point import requantized
from tests.support import U55, U85
from tosa_ref import DType, Graph, Op, placeholder
from tosakit.backends import Refusal
from tosakit.backends.ethos_u.workarounds import WORKAROUNDS, avoid_faults

I8, I16, I32 = DType.INT8, DType.INT16, DType.INT32
SMALL_U55 = "ethos-u55-32"


def port(dtype, *shape, name="x"):
    return Value(placeholder(name, dtype, shape))


def image():
    return port(I8, 1, 6, 8, 4)


def planes(dtype):
    return port(dtype, 1, 8, 5, 17)


def rescale(x, ratio, dtype, input_zp=0):
    return Value(requantized(x.node, ratio, dtype, input_zp))


def table(x, seed=0):
    random = np.random.default_rng(seed)
    if x.dtype is I8:
        return x.apply(Op.TABLE, table=random.permutation(256).astype(np.int8))
    return x.apply(Op.TABLE, table=random.integers(-9999, 9999, 513, np.int16))


def convolve(x, pad=(0, 0, 0, 0), dilation=(1, 1), input_zp=0, kernel=(3, 3)):
    weight = constant(np.random.default_rng(0).integers(-99, 99, (4, *kernel, x.shape[3])), I8)
    window = {"pad": pad, "stride": (1, 1), "dilation": dilation, "input_zp": input_zp}
    bias = constant(np.zeros(4), I32 if x.dtype is I8 else DType.INT48)
    return rescale(operator(Op.CONV2D, x, weight, bias, **window), 1 / 999, x.dtype)


def max_pool(x, kernel=(2, 2)):
    return x.apply(Op.MAX_POOL2D, kernel=kernel, stride=(2, 2), pad=(0, 0, 0, 0))


def halves_added(x):
    return x.narrow(2, 0, 4) + x.narrow(2, 4, 4)


def less_its_transpose(column):
    return column - column.reshape(1, -1)


def transposed_twice(x):
    return (first := x.permute(0, 2, 1, 3)), first.permute(0, 1, 3, 2)


def third_times_another(x):
    return operator(Op.MATMUL, x.narrow(0, 2, 1).reshape(2, 8, 8), port(I8, 2, 8, 8, name="y"))


def one_table_around_a_product():
    sums = operator(Op.MATMUL, table(port(I8, 1, 4, 8)), port(I8, 1, 8, 4, name="y"))
    return table(rescale(sums, 1 / 999, I8))


def padded_table(*order):
    return table(image().permute(*order)).pad([(0, 0), (1, 1), (1, 1), (0, 0)])


def wide_tables():
    return table(rescale(table(planes(I16)), 2**-7, I16).permute(0, 2, 3, 1), 1)


FAULTS = {
    "reverse_of_int32": (U55, lambda: port(I32, 1, 4, 6, 8).apply(Op.REVERSE, axis=1)),
    "tall_kernel": (U55, lambda: convolve(port(I8, 1, 80, 5, 3), (2, 1, 1, 0), kernel=(70, 3))),
    "slice_of_high_rank": (U85, lambda: third_times_another(port(I8, 3, 1, 2, 8, 8))),
    "sum_of_bricks": ("ethos-u65-512", lambda: rescale(table(planes(I8)), 1, I32).sum(3)),
    "shift_that_rounds": (
        U55,
        lambda: elementwise(Op.ARITHMETIC_RIGHT_SHIFT, port(I32, 64), 2, round=False),
    ),
    "product_that_rounds_twice": (
        U55,
        lambda: elementwise(Op.MUL, port(I32, 256), port(I32, 256, name="y"), shift=33),
    ),
    "both_operands_broadcast": (U55, lambda: less_its_transpose(port(I8, 6, 1).cast(I32))),
    "minimum_beside_a_reshape": (
        U55,
        lambda: port(I8, 3, 8, 6).apply(Op.REDUCE_MIN, axis=1).reshape(3, 6),
    ),
    "wide_rescale_of_a_slice": (U55, lambda: rescale(port(I8, 2, 8).narrow(1, 4, 4), 3.3, I32)),
    "rescale_before_slices": (U55, lambda: halves_added(rescale(image(), 3.3, I32))),
    "wide_rescale_into_a_slice": (
        U55,
        lambda: concat([image(), rescale(port(I32, 1, 6, 8, 4, name="y"), 1e-7, I8)], 1),
    ),
    "rescale_between_joins": (
        U85,
        lambda: rescale(concat([image()] * 2, 2), 0.7, I8).pad([(0, 0), (0, 2), (1, 0), (0, 0)]),
    ),
    "zero_padding_before_a_convolution": (
        U85,
        lambda: convolve(image().pad([(0, 0), (1, 1), (1, 1), (0, 0)]), input_zp=-128),
    ),
    "split_window_over_a_slice": (
        U85,
        lambda: convolve(image().narrow(2, 1, 7), pad=(3, 3, 3, 3), dilation=(3, 3)),
    ),
    "reduction_of_a_slice": (U85, lambda: image().narrow(1, 3, 3).apply(Op.REDUCE_MIN, axis=3)),
    "reduction_into_a_slice": (
        U55,
        lambda: image().apply(Op.REDUCE_MAX, axis=1).pad([(0, 0), (0, 0), (1, 1), (1, 1)]),
    ),
    "activation_after_movement": (U55, lambda: padded_table(0, 2, 1, 3)),
    "table_after_a_transpose": (SMALL_U55, one_table_around_a_product),
    "product_of_a_slice": (U55, lambda: third_times_another(port(I8, 3, 2, 8, 8))),
    "transpose_of_an_output": (U55, lambda: transposed_twice(image())),
    "widening_after_a_narrow_result": (U85, lambda: rescale(max_pool(image()), 300.3, I32)),
    "tables_around_a_transpose": (U85, wide_tables),
}

BEYOND_BARRIERS = {
    "reverse_of_int32": "does not allow AVERAGE pooling of 32-bit values",
    "tall_kernel": "does not allow a kernel of 70x3",
    "shift_that_rounds": "other results than the TOSA",
    "product_that_rounds_twice": "other results than the TOSA",
}


def graph_of(results):
    outputs = tuple(v.node for v in (results if isinstance(results, tuple) else (results,)))
    inputs = tuple(node for node in tosa_ref.ordered(outputs) if node.op == Op.INPUT)
    return Graph(inputs, outputs, tuple(f"output_{i}" for i in range(len(outputs))))


def built(graph, npu):
    def ports(names, nodes):
        return tuple(
            tosakit.Port(name, node.shape, node.dtype.numpy, torch.int32)
            for name, node in zip(names, nodes)
        )

    inputs = ports([node.name for node in graph.inputs], graph.inputs)
    outputs = ports(graph.output_names, graph.outputs)
    delegate = tosakit.Delegate(tosa_ref.write(graph, "1.0"), inputs, outputs)
    return tosakit.Target.parse(npu).backend.build_and_check(delegate, [], {})[1]


def assert_computes(build, graph, tolerance=0):
    random = np.random.default_rng(1)
    inputs = {
        node.name: random.integers(*node.dtype.limits, node.shape, node.dtype.numpy)
        for node in graph.inputs
    }
    actual = build.run(inputs)
    for name, expected in tosa_ref.load(tosa_ref.write(graph, "1.0")).run(inputs).items():
        np.testing.assert_allclose(actual[name], expected, rtol=0, atol=tolerance)


@pytest.fixture
def log(caplog):
    caplog.set_level(logging.INFO, "tosakit.backends.ethos_u")
    return caplog


@pytest.mark.parametrize("name", WORKAROUNDS)
def test_a_workaround_leaves_the_check_nothing_to_mend(name, log):
    npu, make = FAULTS[name]
    graph = graph_of(make())
    build = built(avoid_faults(graph, npu), npu)
    assert build.verified and "mended" not in log.text
    assert_computes(build, graph, tolerance=int(name == "product_that_rounds_twice"))


def test_a_u85_also_needs_the_workaround_for_a_product_that_rounds_twice(log):
    graph = graph_of(FAULTS["product_that_rounds_twice"][1]())
    assert built(avoid_faults(graph, U85), U85).verified and "mended" not in log.text
    with pytest.raises(Refusal, match="other results than the TOSA"):
        built(graph, U85)


@pytest.mark.parametrize("name", WORKAROUNDS)
def test_without_its_workaround_a_fault_is_caught(name, log, monkeypatch):
    npu, make = FAULTS[name]
    graph = graph_of(make())
    monkeypatch.delitem(WORKAROUNDS, name)
    if name in BEYOND_BARRIERS:
        with pytest.raises(Refusal, match=BEYOND_BARRIERS[name]):
            built(avoid_faults(graph, npu), npu)
    else:
        assert_computes(built(avoid_faults(graph, npu), npu), graph)
        assert "mended" in log.text


def test_one_repair_mends_every_place_of_its_form_and_no_other(log):
    x = port(I8, 1, 12, 8, 4)
    faulty = [x.narrow(1, 3, rows).apply(Op.REDUCE_MIN, axis=3) for rows in (3, 4, 5, 6)]
    graph = graph_of((*faulty, x.apply(Op.REDUCE_MIN, axis=3)))
    build = built(graph, U85)
    assert_computes(build, graph)
    assert log.text.count("mended") == 1
    assert sum(node.op == Op.CLAMP for node in tosa_ref.read(build.tosa).graph.nodes) == 4


def slices_of_a_reshaped_rescale():
    x = rescale(port(I8, 1, 5, 4, 1), 0.7, I8).reshape(1, 1, 5, 4)
    return maximum(*(rescale(x.narrow(2, start, 3), 2**18, I32, -75) for start in (0, 2)))


def reshaped_output():
    return (x := table(port(I8, 4, 4, 4)).reshape(1, 4, 4, 4)), x.permute(0, 2, 3, 1)


@pytest.mark.parametrize(
    ("npu", "make"),
    [
        (U85, lambda: table(table(planes(I8)).permute(0, 2, 3, 1), 1)),
        (U85, lambda: max_pool(table(port(I8, 1, 9, 6, 250).permute(0, 3, 2, 1)))),
        (U55, lambda: padded_table(0, 1, 3, 2)),
        (SMALL_U55, lambda: table(planes(I16).permute(0, 2, 1, 3))),
        (U85, slices_of_a_reshaped_rescale),
        (U85, reshaped_output),
        (SMALL_U55, lambda: padded_table(0, 2, 1, 3)),
        (U55, lambda: rescale(rescale(port(I8, 2, 8).narrow(1, 4, 4), 1, I16), 3.3, I32)),
        (U55, lambda: rescale(planes(I16).apply(Op.REDUCE_MIN, axis=3), 1, I32)),
        (U85, lambda: rescale(planes(I8).narrow(2, 2, 3), 1, I32).sum(3)),
        (U55, lambda: rescale(image().tile(1, 1, 2, 1), 3.3, I32)),
        (U55, lambda: port(I32, 1, 2, 307, 3).apply(Op.REVERSE, axis=2)),
        (U55, lambda: port(I32, 1, 1, 5, 1).apply(Op.REVERSE, axis=1)),
        (U55, lambda: max_pool(port(I8, 1, 300, 4, 2), kernel=(260, 2))),
        (U55, lambda: convolve(port(I16, 1, 80, 5, 3), kernel=(70, 3))),
        (U55, lambda: third_times_another(port(I8, 3, 1, 1, 2, 8, 8))),
        (U85, lambda: third_times_another(port(I8, 3, 1, 1, 2, 8, 8))),
        (U85, lambda: port(I8, 3, 4, 5, 2, 6).narrow(0, 1, 1).narrow(1, 1, 2).narrow(4, 2, 3)),
        ("ethos-u65-512", lambda: table(planes(I8)).cast(I32).sum(3)),
        ("ethos-u65-512", lambda: rescale(table(planes(I8)), 1, I32).sum(1)),
    ],
)
def test_other_forms_of_the_same_faults(npu, make, log):
    graph = graph_of(make())
    assert_computes(built(avoid_faults(graph, npu), npu), graph)
    assert "mended" not in log.text


def test_a_shift_by_a_tensor_is_exact_at_the_ends_of_int32():
    values = np.array([-(2**31), 1 - 2**31, -3, -1, 0, 1, 3, 2**31 - 1], np.int32)[:, None]
    shifts = np.arange(32, dtype=np.int32)[None]
    x, by = port(I32, 8, 1), port(I32, 1, 32, name="by")
    graph = graph_of(elementwise(Op.ARITHMETIC_RIGHT_SHIFT, x, by, round=False))
    results = built(avoid_faults(graph, U55), U55).run({"x": values, "by": shifts})
    np.testing.assert_array_equal(results["output_0"], values >> shifts)
