"""Building nodes, and what targets take."""

import numpy as np
import pytest

import tosa_ref
from tests.tosa_ref.building import PLAIN_WINDOW, countdown, graph_of, needs_arm, nested, tensor
from tosa_ref import (
    DType,
    Op,
    Origin,
    Target,
    TosaError,
    arm,
    const,
    make,
    objection,
    originating,
    requirements,
    results,
    supports,
    verify,
)
from tosa_ref.ir.text import all_graphs

FP, INT = Target.parse("TOSA-1.0+FP"), Target.parse("TOSA-1.0+INT")
IMAGE, MATRIX = tensor(DType.FP32, 1, 4, 4, 8), tensor(DType.FP32, 2, 3)
BYTES, WORDS = tensor(DType.INT8, 4), tensor(DType.INT32, 4)
HALVE = {"multiplier": [2**30], "shift": [31]}


def conv(x=IMAGE, weight=(2, 1, 1, 8), **attrs):
    operands = const(np.ones(weight), x.dtype), const([0], x.dtype)
    return make("CONV2D", x, *operands, **PLAIN_WINDOW | attrs)


def max_pool(kernel, stride):
    x = tensor(DType.FP32, 1, kernel, 1, 1)
    return make("MAX_POOL2D", x, kernel=(kernel, 1), stride=(stride, 1), pad=(0,) * 4)


def resize(factor):
    return make("RESIZE", IMAGE, scale=(factor, 1, 1, 1), offset=(0, 0), border=(0, 0))


def test_defaults_are_filled_in_and_sequences_become_tuples():
    node = conv(stride=[np.int64(3), 1])
    assert node.type == (DType.FP32, (1, 2, 4, 2))
    extras = {"input_zp": 0, "weight_zp": 0, "acc_type": DType.FP32, "local_bound": False}
    assert node.attrs == PLAIN_WINDOW | extras | {"stride": (3, 1)}
    assert type(node.attrs["stride"][0]) is int


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: conv(weight=(2, 1, 1, 4)), "CONV2D: weight has 4 input channels, input has 8"),
        (lambda: conv(stride=(2, 1)), "stride 2 must divide the distance 3"),
        (lambda: conv(weight=(2, 5, 1, 8)), "would be empty on axis 1"),
        (lambda: conv(input_zp=1), "input_zp must be 0 for fp32"),
        (lambda: conv(groups=2), "has no attribute 'groups'"),
        (lambda: make("RESHAPE", MATRIX), "attribute 'shape' is missing"),
        (lambda: make("RESHAPE", MATRIX, shape=(-2, -3)), "does not hold the 6 elements"),
        (lambda: make("ADD", MATRIX), "takes 2 tensor operands, but has 1"),
        (lambda: make("ADD", MATRIX, IMAGE), "equal rank"),
        (lambda: make("ADD", BYTES, WORDS), "are int8 and int32"),
        (lambda: make("CLAMP", BYTES, min_val=0, max_val=200), "max_val must be a value of int8"),
        (lambda: make("CLAMP", MATRIX, min_val=np.nan, max_val=1), "must be at most max_val"),
        (lambda: make("MAXIMUM", MATRIX, MATRIX, nan_mode="no"), "PROPAGATE or IGNORE"),
        (lambda: make("TABLE", BYTES, table=np.arange(256)), "table must hold values of int8"),
        (lambda: make("NEGATE", BYTES, input_zp=BYTES), r"must be int8\[1\], but is int8\[4\]"),
        (lambda: make("RESULT", countdown(tensor(DType.INT32)), index=1), "has no result 1"),
        (lambda: make("SOFTPLUS", MATRIX), "unknown operator 'SOFTPLUS'"),
    ],
)
def test_an_invalid_operator_gives_its_cause(build, message):
    with pytest.raises(TosaError, match=message):
        build()


def test_a_composite_runs_with_its_kernel_but_no_target_takes_it():
    tosa_ref.define("TEST_SCALE", lambda x, factor: x.type)
    graph = graph_of(make("TEST_SCALE", WORDS, factor=3))
    executor = tosa_ref.Executor(graph, {"TEST_SCALE": lambda x, factor: x * factor})
    assert executor.run([np.arange(4)])[0].tolist() == [0, 3, 6, 9]
    with pytest.raises(TosaError, match="has no TEST_SCALE"):
        tosa_ref.write(graph)
    with pytest.raises(ValueError, match="ADD is a TOSA operator"):
        tosa_ref.define("ADD", lambda x: x.type)


def test_an_operator_given_by_name_becomes_a_member_of_the_enum():
    node = make("CLAMP", MATRIX, min_val=0, max_val=6)
    assert node.op is Op.CLAMP and node.op == "CLAMP"


@pytest.mark.parametrize("version", ["1.0", "0.80"])
def test_nodes_read_from_a_file_hold_members_of_the_enum(version):
    graphs = [
        graph_of(make("RESHAPE", conv(), shape=[32])),
        graph_of(*results(countdown(tensor(DType.INT32)))),
    ]
    read = [tosa_ref.load(tosa_ref.write(graph, version)).graph for graph in graphs]
    ops = [node.op for graph in read for inner in all_graphs(graph) for node in inner.nodes]
    assert {Op.INPUT, Op.CONST, Op.CONV2D, Op.WHILE_LOOP, Op.RESULT} <= set(ops)
    assert {type(op) for op in ops} == {Op}


def test_a_composite_takes_only_what_its_inference_does():
    tosa_ref.define("TEST_SHIFT", lambda x, *, by: x.type)
    assert make("TEST_SHIFT", WORDS, by=1).type == WORDS.type
    for inputs, attrs in [([], {"by": 1}), ([WORDS] * 2, {"by": 1}), ([WORDS], {"to": 1})]:
        with pytest.raises(TosaError, match="TEST_SHIFT: wrong operands or attributes"):
            make("TEST_SHIFT", *inputs, **attrs)


def test_int64_runs_but_no_target_takes_it():
    big = const([2**40], DType.INT64)
    node = make("MUL", big, const([3], DType.INT64))
    assert tosa_ref.evaluate(node, big.array, node.inputs[1].array).tolist() == [3 * 2**40]
    assert objection(node, INT) == "TOSA 1.0 has no MUL of int64"


@pytest.mark.parametrize(
    ("node", "target", "reason"),
    [
        (make("RESHAPE", WORDS, shape=(2, 2)), "TOSA-1.0+FP", "RESHAPE of int32 needs +INT"),
        (make("TABLE", tensor(DType.INT16), table=[0] * 513), "TOSA-1.0+INT", "needs +int16"),
        (make("CAST", tensor(DType.BOOL), out_type=DType.FP32), "TOSA-1.0+INT+FP", "no CAST of"),
        (make("SIN", MATRIX), "TOSA-0.80+MI", "TOSA 0.80 has no SIN"),
        (make("EXP", MATRIX), "TOSA-0.80+BI", "needs +MI"),
        (make("MAXIMUM", MATRIX, MATRIX, nan_mode="IGNORE"), "TOSA-0.80+MI", "cannot ignore NaN"),
        (
            make("RESCALE", BYTES, **HALVE, out_type=DType.INT32, input_unsigned=True),
            "TOSA-1.0+INT",
            "no RESCALE from uint8 to int32",
        ),
        (make("TRANSPOSE", tensor(), perms=()), "TOSA-1.0+FP", "rank 0"),
        (make("EXP", tensor(DType.FP32, 2, 0)), "TOSA-1.0+FP", "no empty tensors"),
    ],
)
def test_an_objection_says_why(node, target, reason):
    assert reason in objection(node, Target.parse(target))


def test_supports_reads_the_tables():
    assert supports(FP, "ADD", DType.INT32)
    assert not supports(FP, "GATHER", DType.INT32)
    assert not supports(INT, "CLAMP", DType.INT16)
    assert supports(Target.parse("TOSA-0.80+MI"), "CLAMP", DType.INT16)


def test_verify_names_the_operator_inside_a_subgraph():
    with originating((Origin("gt", "aten.gt", "counter", "net.py", 9),)):
        graph = graph_of(countdown(tensor(DType.INT32)))
    with pytest.raises(TosaError, match=r"GREATER 'counter' \(net.py:9\): .* needs \+INT"):
        verify(graph, "TOSA-1.0+FP+controlflow")


AT_AND_PAST_LEVEL_8K = {
    "rank": lambda more: graph_of(make("EXP", tensor(DType.FP32, *[1] * (6 + more)))),
    "kernel size": lambda more: graph_of(max_pool(8192 + more, 1)),
    "stride": lambda more: graph_of(max_pool(1, 8192 + more)),
    "padding": lambda more: graph_of(conv(pad=(8192 + more, 0, 0, 0))),
    "scale": lambda more: graph_of(resize(256 + more)),
    "tensor count": lambda more: graph_of(make("CONCAT", *[MATRIX] * (64 + more), axis=0)),
    "larger": lambda more: graph_of(make("EXP", tensor(DType.FP32, 2**29 - 1 + more))),
    "nests": lambda more: nested(6 + more),
}


@pytest.mark.parametrize("limit", AT_AND_PAST_LEVEL_8K)
def test_level_8k_ends_where_the_specification_says(limit):
    at, past = map(AT_AND_PAST_LEVEL_8K[limit], (0, 1))
    assert (requirements(at).level, requirements(past).level) == ("8k", "none")
    tosa = tosa_ref.write(past)
    with pytest.raises(TosaError, match=f"{limit}.*level 8k"):
        tosa_ref.load(tosa)
    assert tosa_ref.read(tosa, level="none").fault is None


@needs_arm
@pytest.mark.parametrize("limit", sorted(AT_AND_PAST_LEVEL_8K.keys() - {"nests"}))
def test_arm_agrees_on_level_8k(limit):
    at, past = (tosa_ref.write(AT_AND_PAST_LEVEL_8K[limit](more)) for more in (0, 1))
    arm.check_profile(at, FP)
    with pytest.raises(TosaError, match="level"):
        arm.check_profile(past, FP)


NEEDS = {
    "TOSA-1.0+FP": make("CAST", BYTES, out_type=DType.FP16),
    "TOSA-1.0+INT+FP": make("CAST", make("ABS", WORDS), out_type=DType.FP32),
    "TOSA-1.0+FP+bf16+fp8e4m3": make("CAST", tensor(DType.BF16, 2), out_type=DType.FP8E4M3),
    "TOSA-1.0+FP+fft": make("RFFT2D", tensor(DType.FP32, 1, 2, 2)),
    "TOSA-1.0+INT+doubleround": make(
        "RESCALE", WORDS, **HALVE, out_type=DType.INT8, rounding_mode="DOUBLE_ROUND"
    ),
    "TOSA-1.0+INT+inexactround": make(
        "RESCALE", WORDS, **HALVE, out_type=DType.INT8, rounding_mode="INEXACT_ROUND"
    ),
    "TOSA-1.0+INT+dynamic": make("NEGATE", BYTES, input_zp=tensor(DType.INT8, 1, name="zero")),
    "TOSA-1.0+INT+controlflow": countdown(tensor(DType.INT32)),
}


@pytest.mark.parametrize("target", NEEDS)
def test_requirements_are_the_least_target(target):
    assert str(requirements(graph_of(NEEDS[target]))) == target


@needs_arm
@pytest.mark.parametrize("target", NEEDS)
def test_arm_accepts_the_least_target(target):
    arm.check_profile(tosa_ref.write(graph_of(NEEDS[target])), target)
