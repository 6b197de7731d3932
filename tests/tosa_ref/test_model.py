"""Running models: inputs, state, control flow, tracing and limits."""

import subprocess
import sys
import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import tosa_ref
from tests.tosa_ref.building import (
    PLAIN_WINDOW,
    countdown,
    graph_of,
    model_of,
    needs_arm,
    nested,
    tensor,
)
from tosa_ref import (
    DType,
    Limits,
    TosaError,
    UnpredictableError,
    Variable,
    arm,
    const,
    load,
    make,
    write,
)

X = tensor(DType.FP32, 2)
ONES = {"x": np.ones(2, np.float32)}


def test_importing_needs_no_torch():
    code = "import sys, tosa_ref; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        ({}, "input 'x' is missing"),
        ({"z": ONES["x"]}, "there is no input 'z'"),
        (ONES | {"z": ONES["x"]}, "there is no input 'z'"),
        ({"x": np.ones(3, np.float32)}, r"input 'x' is float32\[3\]"),
        ({"x": np.ones(2, np.int32)}, r"input 'x' is int32\[2\]"),
        ({"x": [[1], []]}, "input 'x' is not an array"),
        ([ONES["x"]], "must be a dict"),
    ],
)
def test_a_wrong_input_lists_the_models_inputs(inputs, cause):
    with pytest.raises(TosaError, match=cause + r".*; the model takes x: fp32\[2\]"):
        model_of(make("EXP", X)).run(inputs)


def test_integer_inputs_are_narrowed_only_if_they_fit():
    model = model_of(make("IDENTITY", tensor(DType.INT8, 1)))
    assert model.run({"x": [127]})["y0"].dtype == np.int8
    with pytest.raises(TosaError, match="outside the range of int8"):
        model.run({"x": [128]})


@pytest.mark.parametrize("dtype", [DType.INT4, DType.INT48])
def test_an_input_must_fit_a_type_that_is_narrower_than_its_array(dtype):
    model = model_of(make("IDENTITY", tensor(dtype, 1)))
    with pytest.raises(TosaError, match=f"outside the range of {dtype}"):
        model.run({"x": np.array([dtype.limits[1] + 1], dtype.numpy)})


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_bf16_takes_either_array_type(dtype):
    y = model_of(make("NEGATE", tensor(DType.BF16, 1))).run({"x": np.array([1.5], dtype)})["y0"]
    np.testing.assert_array_equal(y, np.array([-1.5], np.float32), strict=True)


def accumulator(initial):
    state = Variable("total", X.type, initial)
    total = make("ADD", make("VARIABLE_READ", variable=state), X)
    return write(graph_of(total, effects=[make("VARIABLE_WRITE", total, variable=state)]))


def test_variables_persist_and_can_be_set_and_reset():
    model = load(accumulator(np.array([0, 10], np.float32)))
    model.run(ONES)["y0"][:] = -1
    assert model.run(ONES)["y0"].tolist() == [2, 12]
    assert model.variables["total"].tolist() == [2, 12]
    model.variables["total"] = np.array([5, 5], np.float32)
    assert model.run(ONES)["y0"].tolist() == [6, 6]
    model.reset()
    assert model.run(ONES)["y0"].tolist() == [1, 11]


@needs_arm
def test_arm_runs_our_variables_and_loops():
    tosa = accumulator(np.array([0, 10], np.float32))
    assert arm.run_reference_model(tosa, ONES)["y0"].tolist() == [1, 11]
    arm.check_profile(tosa, "TOSA-1.0+FP+variable")
    assert (
        arm.run_reference_model(write(graph_of(countdown(tensor(DType.INT32)))), {"x": 3})["y0"]
        == 0
    )
    assert arm.run_reference_model(write(nested(2)), {"x": 3})["y"] == -3


def test_reading_a_variable_without_a_value_is_undefined():
    with pytest.raises(UnpredictableError, match="'total' is read before"):
        load(accumulator(None)).run(ONES)


def test_a_dynamic_operand_is_checked_in_each_run():
    x, zero = tensor(DType.INT16, 1), tensor(DType.INT16, 1, name="zero")
    model = model_of(make("NEGATE", x, input_zp=zero))
    assert model.run({"x": [4], "zero": [0]})["y0"] == -4
    with pytest.raises(TosaError, match="NEGATE 'y0': input_zp must be 0 for int16"):
        model.run({"x": [4], "zero": [1]})


def test_a_dynamic_shape_must_give_the_declared_result():
    start, size = (tensor(DType.SHAPE, 1, name=name) for name in ("start", "size"))
    model = model_of(make("SLICE", X, start=start, size=size, out_shape=(1,)))
    assert model.run({"x": [3.0, 4.0], "start": [1], "size": [1]})["y0"] == 4
    with pytest.raises(TosaError, match=r"declared as fp32\[1\]"):
        model.run({"x": [3.0, 4.0], "start": [0], "size": [2]})


@pytest.mark.parametrize("version", ["1.0", "0.80"])
def test_custom_calls_the_registered_kernel(version):
    names = {"operator_name": "scale", "domain_name": "acme"}
    node = make("CUSTOM", X, **names, implementation_attrs=b"\x03", result_types=(X.type,))

    def result(custom):
        return model_of(node, version=version, custom=custom).run(ONES)["y0"].tolist()

    for key in ("scale", ("acme", "scale")):
        assert result({key: lambda x, implementation_attrs: x * implementation_attrs[0]}) == [3, 3]
    with pytest.raises(TosaError, match="no kernel is registered for 'scale' of domain 'acme'"):
        result({})
    with pytest.raises(TosaError, match=r"gave \(float32\[1\]\), but must give \(fp32\[2\]\)"):
        result({"scale": lambda x, **_: x[:1]})


def test_trace_gives_tensors_and_times():
    doubled = make("ADD", X, X)
    doubled.name = "doubled"
    model = model_of(make("NEGATE", doubled))
    trace = model.trace(ONES, keep={"doubled"})
    assert {name: y.tolist() for name, y in trace.tensors.items()} == {"doubled": [2, 2]}
    assert trace.outputs["y0"].tolist() == [-2, -2]
    assert [node.op for node, seconds in trace.seconds.items() if seconds > 0] == ["ADD", "NEGATE"]
    assert {"x", "doubled", "y0"} <= model.trace(ONES).tensors.keys()


def test_weights_that_are_inputs_are_not_remembered():
    a, b = (tensor(DType.INT8, 1, 1, 1, name=name) for name in "ab")
    model = model_of(make("MATMUL", a, b))
    assert [model.run({"a": [[[2]]], "b": [[[n]]]})["y0"].item() for n in (3, 4)] == [6, 8]


def test_intermediates_are_freed_at_their_last_use():
    y = tensor(DType.FP32, 2**18)
    for _ in range(50):
        y = make("TANH", y)
    model, inputs = model_of(y), {"x": np.ones(2**18, np.float32)}
    tracemalloc.start()
    model.run(inputs)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 2.5 * inputs["x"].nbytes


def test_a_deep_graph_needs_no_recursion():
    y = X
    for _ in range(5 * sys.getrecursionlimit()):
        y = make("ADD", y, X)
    model = model_of(y)
    assert model.run(ONES)["y0"][0] == 5 * sys.getrecursionlimit() + 1
    assert tosa_ref.listing(model.graph).count("ADD") == 5 * sys.getrecursionlimit()


def test_tensor_sizes_are_limited_before_anything_is_allocated():
    with pytest.raises(TosaError, match=r"TILE 'y0'.*Limits\.tensor_bytes"):
        model_of(
            make("TILE", make("RESHAPE", X, shape=(1, 2)), multiples=(2**20, 2**20)), level="none"
        )
    tiles = [make("TILE", X, multiples=(100,)) for _ in range(3)]
    assert model_of(*tiles, limits=Limits(live_bytes=2500)).run(ONES)["y2"].shape == (200,)
    with pytest.raises(TosaError, match=r"Limits\.live_bytes, 2000"):
        model_of(*tiles, limits=Limits(live_bytes=2000))


def test_iterations_are_limited_in_each_run():
    model = model_of(countdown(tensor(DType.INT32)), limits=Limits(iterations=100))
    assert [model.run({"x": 90})["y0"] for _ in range(2)] == [0, 0]
    with pytest.raises(TosaError, match=r"WHILE_LOOP 'y0'.*Limits\.iterations, 100"):
        model.run({"x": 2**31 - 1})


def filled(*shape):
    return make("TILE", const(np.ones([1] * len(shape)), DType.FP32), multiples=shape)


def test_a_small_file_cannot_ask_for_hours_of_arithmetic():
    x, weight = filled(1, 8192, 8192, 1), filled(1, 4096, 4096, 1)
    model = model_of(make("CONV2D", x, weight, const([0], DType.FP32), **PLAIN_WINDOW))
    with pytest.raises(TosaError, match=r"Limits\.work"):
        model.run()


def test_work_adds_up_over_the_rounds_of_a_loop():
    model = model_of(countdown(tensor(DType.INT32)), limits=Limits(work=0))
    assert [model.run({"x": 100})["y0"] for _ in range(20)] == [0] * 20
    with pytest.raises(TosaError, match=r"WHILE_LOOP 'y0'.*Limits\.work, 0"):
        model.run({"x": 10_000})


def test_large_inputs_account_for_their_work():
    x = tensor(DType.FP32, 1, 512, 512)
    model = model_of(make("MATMUL", x, x), limits=Limits(work=0))
    assert (model.run({"x": np.ones(x.shape)})["y0"] == 512).all()
    with pytest.raises(TosaError, match=r"Limits\.work, 0"):
        model_of(make("MATMUL", *[filled(*x.shape)] * 2), limits=Limits(work=0)).run()


def test_nesting_is_limited():
    tosa = write(nested(40))
    with pytest.raises(TosaError, match=r"Limits\.nesting, 32"):
        load(tosa, level="none")
    assert load(tosa, level="none", limits=Limits(nesting=40)).run({"x": 1.0})["y"] == -1


def test_a_target_narrows_what_loads():
    with pytest.raises(TosaError, match=r"needs \+FP"):
        model_of(make("ADD", X, const([1], DType.FP32)), target="TOSA-1.0+INT")


def test_an_unknown_level_is_named():
    with pytest.raises(TosaError, match="unknown level '8K': expected '8k' or 'none'"):
        load(tosa_ref.write(graph_of(make("ABS", X))), level="8K")


def test_an_unknown_version_is_named():
    with pytest.raises(TosaError, match=r"unknown version '1\.1'"):
        tosa_ref.requirements(graph_of(make("ABS", X)), "1.1")
