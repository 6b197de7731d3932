"""Generated C, built without warnings and compared with the interpreter."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, settings

from tests.codegen import random_graphs
from tests.codegen.running import SANITIZERS, differences, run
from tests.tosa_ref.building import countdown, graph_of, nested, random_values, tensor
from tests.tosa_ref.strategies import COMPUTING, operators
from tosa_ref import (
    DType,
    Executor,
    Graph,
    Origin,
    TensorType,
    TosaError,
    Variable,
    const,
    make,
    placeholder,
    results,
)
from tosa_ref.ir.table import OPERATORS
from tosakit.backends.cortex_m.qemu.harness import Case, Harness
from tosakit.codegen import objection

pytestmark = pytest.mark.system
I8, I16, I32 = DType.INT8, DType.INT16, DType.INT32
CHECKED = ("-O0", *SANITIZERS)


def case_of(*outputs, effects=(), **arrays):
    graph, rng = graph_of(*outputs, effects=effects), np.random.default_rng(0)
    inputs = [
        np.asarray(arrays[x.name], x.dtype.numpy)
        if x.name in arrays
        else random_values(rng, *x.type)
        for x in graph.inputs
    ]
    return Case(graph, inputs)


def assert_exact(cases, machine="gcc", flags=CHECKED):
    wrong = differences(cases, run(cases, machine, flags))
    assert not [cases[index].graph.outputs for index in wrong]


def with_dynamic_operands(case, keeps_first):
    """The case with inputs in place of its zero points, scales, table and so on."""
    (node,), inputs, arrays, given = case.graph.outputs, [*case.graph.inputs], [*case.inputs], {}
    operands = [(n, x) for n, x in OPERATORS[node.op].operands.items() if x.kind != "shape"]
    for name, operand in operands[keeps_first * (len(operands) > 1) :]:
        dtype = operand.dtype(node.inputs, node.attrs)
        arrays.append(np.atleast_1d(node.attrs[name]).astype(dtype.numpy))
        inputs.append(given.setdefault(name, placeholder(name, dtype, arrays[-1].shape)))
    dynamic = make(node.op, *node.inputs, **{**node.attrs, **given})
    return Case(Graph(tuple(inputs), (dynamic,)), arrays)


def single_operators(op, count):
    """Cases in which all operands are inputs, or only the first."""
    cases = []

    @settings(
        max_examples=count,
        derandomize=True,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(operators(op))
    def collect(node):
        free = node.inputs[: 1 + 2 * (len(cases) % 2)]
        inputs = tuple(placeholder(f"x{n}", *x.type) for n, x in enumerate(free))
        node = replace(node, inputs=(*inputs, *node.inputs[len(free) :]))
        case = Case(Graph(inputs, results(node) or (node,)), [x.array for x in free])
        try:
            Executor(case.graph).run(case.inputs)
        except TosaError:
            return
        if not objection(node):
            cases.append(case)

    collect()
    return cases


def test_every_operator():
    cases = {op: single_operators(op, 10) for op in COMPUTING}
    assert all(cases.values())
    assert_exact([case for some in cases.values() for case in some])


@pytest.mark.parametrize(
    ("machine", "flags"), [("gcc", CHECKED), ("cortex-m55", ["-O1"]), ("cortex-m4", ["-O1"])]
)
def test_operands_that_are_known_only_at_run_time(machine, flags):
    ops = [op for op in COMPUTING if {x.kind for x in OPERATORS[op].operands.values()} - {"shape"}]
    cases = [case for op in ops for case in single_operators(op, 40 if op == "RESCALE" else 12)]
    cases = [with_dynamic_operands(case, n % 3 == 0) for n, case in enumerate(cases)]
    assert all(case.graph.outputs[0].dynamic for case in cases)
    assert_exact(cases, machine, flags)


@pytest.mark.parametrize(
    ("machine", "flags"),
    [
        ("gcc", CHECKED),
        ("clang", ("-O1",)),
        ("cortex-m55", ("-O2",)),
        ("cortex-m55", ("-O0",)),
        ("cortex-m55", ("-O2", "clang")),
        ("cortex-m4", ("-Os",)),
        ("cortex-m4", ("-O0", "clang")),
        ("cortex-m0plus", ("-O1",)),
    ],
)
def test_random_graphs(machine, flags):
    assert_exact(random_graphs.cases(0, 12), machine, flags)


def long_sums():
    """Products whose sums need 64 bits, or whose loops are too long to unroll."""
    cases, window = [], {"pad": (0,) * 4, "stride": (1, 1), "dilation": (1, 1)}
    for dtype, pixels, depth in ((I16, 3, 1500), (I8, 3, 4500), (I8, 1, 1400)):
        x = tensor(dtype, 1, 1, pixels, depth)
        weights = const(np.resize([127, 127, -128, 127, 127], (3, 1, 1, depth)), I8)
        bias = const([1, -2, 3], I32 if dtype is I8 else DType.INT48)
        y = make("CONV2D", x, weights, bias, **window)
        cases += [case_of(y), case_of(y, x=np.full(x.shape, dtype.limits[0]))]
    return [*cases, case_of(make("MATMUL", tensor(I16, 2, 3, 70), tensor(I16, 2, 70, 5, name="b")))]


@pytest.mark.parametrize("machine", ["cortex-m55", "cortex-m4"])
def test_long_sums(machine):
    assert_exact(long_sums(), machine, ["-O1"])


@pytest.mark.parametrize("machine", ["gcc", "cortex-m55", "cortex-m4"])
def test_int4_weights(machine):
    """With odd channels, blocks of channels, one pixel or several, and rows of any length."""
    rng, cases = np.random.default_rng(0), []
    window = {"pad": (0,) * 4, "stride": (1, 1), "dilation": (1, 1), "input_zp": -3}
    for op, pixels, shape in (
        ("CONV2D", 3, (5, 1, 1, 7)),
        ("CONV2D", 1, (3, 1, 1, 4500)),
        ("CONV2D", 5, (300, 1, 1, 70)),
        ("DEPTHWISE_CONV2D", 7, (1, 3, 19, 1)),
    ):
        x = tensor(I8, 1, 1, pixels, shape[3 if op == "CONV2D" else 2])
        weights = const(rng.integers(-8, 8, shape), DType.INT4)
        cases.append(case_of(make(op, x, weights, const([9], I32), **window)))
    assert_exact(cases, machine, CHECKED if machine == "gcc" else ["-O1"])


def test_a_reduction_whose_vectors_would_cross_the_channels():
    factors = {"multiplier": np.arange(1, 10) << 27, "shift": [28] * 9, "per_channel": True}
    x = make("RESCALE", tensor(I16, 3, 4, 9), out_type=I32, **factors)
    rows = make("RESHAPE", x, shape=(3, 36))
    cases = [case_of(make("REDUCE_MAX", x, axis=0)), case_of(make("REDUCE_SUM", rows, axis=1))]
    assert_exact(cases, "cortex-m55", ["-O1"])


def test_control_flow_and_variables():
    i, a, b = tensor(I32, name="i"), tensor(I32, 3, 3, name="a"), tensor(I32, 3, 3, name="b")
    cond = Graph((i, a, b), (make("GREATER", i, const(0, I32)),))
    # The loop's values change places, and one of them as a view of the other.
    swapped = (make("SUB", i, const(1, I32)), b, make("TRANSPOSE", a, perms=(1, 0)))
    loop = make("WHILE_LOOP", i, a, b, cond_graph=cond, body_graph=Graph((i, a, b), swapped))
    state = Variable("state", TensorType(I8, (20,)), np.arange(20, dtype=np.int8))
    before, after = (make("VARIABLE_READ", variable=state) for _ in range(2))
    write = make("VARIABLE_WRITE", tensor(I8, 20), variable=state)
    cases = [
        case_of(loop, i=3),
        case_of(loop, i=0),
        case_of(countdown(i), i=5),
        Case(nested(2), [np.float32(2)]),
        case_of(before, after, effects=(before, write, after)),
    ]
    assert_exact(cases)


def test_an_index_out_of_range_is_an_error():
    values, places = tensor(I8, 1, 5, 3), tensor(I32, 1, 2, name="places")
    gather = make("GATHER", values, places)
    scatter = make("SCATTER", values, places, tensor(I8, 1, 2, 3, name="updates"))
    tried = (4, 5, -1, 2**31 - 1, -(2**31))
    cases = [case_of(y, places=[[0, index]]) for y in (gather, scatter) for index in tried]
    failed = [outputs is None for outputs in run(cases, "gcc", CHECKED)]
    assert failed == [False, True, True, True, True] * 2


def test_inputs_that_tosa_leaves_undefined_do_nothing_undefined_in_c():
    a, b = tensor(I32, 4), tensor(I32, 4, name="b")
    ops = ("ADD", "SUB", "MUL", "INTDIV", "LOGICAL_LEFT_SHIFT", "ARITHMETIC_RIGHT_SHIFT")
    narrow = make("RESCALE", a, multiplier=[2**31 - 1], shift=[2], out_type=I8, output_zp=100)
    outputs = [
        *(make(op, a, b) for op in ops),
        make("ABS", a),
        make("REDUCE_SUM", a, axis=0),
        make("TABLE", narrow, table=np.arange(256).astype(np.int8)),
        make("CAST", tensor(DType.FP32, 3, name="f"), out_type=I32),
    ]
    least, most = I32.limits
    case = case_of(
        *outputs, x=[least, least, most, most], b=[-1, 0, most, 40], f=[np.nan, 1e30, -np.inf]
    )
    (found,) = run([case], "gcc", CHECKED)
    assert found[-1].tolist() == [0, most, least]


def test_a_layer_is_named_after_its_module_whatever_text_that_is():
    named, odd = make("NEGATE", tensor(I8, 4)), make("BITWISE_NOT", tensor(I16, 4, name="b"))
    named.origins = (Origin("neg", module="encoder.0"),)
    odd.origins = (Origin("é*/", module='"; #error\n'),)
    cases = [case_of(named, odd)]
    assert "void net0_layer_encoder_0_neg(" in Harness(cases).source
    assert_exact(cases)
