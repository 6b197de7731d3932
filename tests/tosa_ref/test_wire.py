"""Writing and reading files, whole or damaged."""

import io
import time
import tracemalloc
import zipfile

import numpy as np
import pytest

import tosa_ref
from tests.tosa_ref.building import graph_of, model_of, needs_arm, tensor
from tests.tosa_ref.damage import damaged, exercise, sample_files
from tosa_ref import (
    DType,
    Graph,
    Limits,
    Origin,
    TosaError,
    arm,
    const,
    load,
    make,
    originating,
    read,
    write,
)
from tosa_ref.wire.codec import encode
from tosa_ref.wire.data import Blob
from tosa_ref.wire.schema import SCHEMAS

VERSIONS = pytest.mark.parametrize("version", ["1.0", "0.80"])


def operator(op, inputs, outputs, version="1.0", **attrs):
    schema = SCHEMAS[version]
    tag, fields = schema.attributes[op]
    record = {"op": schema.opcodes[op], "inputs": list(inputs), "outputs": list(outputs)}
    return record | {"tag": tag, "attribute": (fields, attrs)}


def block(operators, inputs="x", outputs="y", tensors="xy", name="main", **overrides):
    """A block whose tensors have one-letter names, and are fp32[1] unless overridden."""
    plain = {"shape": (1,), "type": SCHEMAS["1.0"].type_codes[DType.FP32]}
    declared = [plain | {"name": letter} | overrides.get(letter, {}) for letter in tensors]
    return {
        "name": name,
        "operators": operators,
        "tensors": declared,
        "inputs": list(inputs),
        "outputs": list(outputs),
    }


def file(*blocks, major=1, minor=0):
    version = {"major": major, "minor": minor, "patch": 0, "draft": False}
    return encode({"version": version, "regions": [{"name": "main", "blocks": list(blocks)}]})


def awkward_outputs():
    x, unused = tensor(DType.FP32, 2), tensor(DType.FP32, 1, name="unused")
    y = make("NEGATE", x)
    inputs = {"x": np.array([1, 2], np.float32), "unused": np.zeros(1, np.float32)}
    return Graph((x, unused), (y, y, x, const([5], DType.FP32))), inputs


@VERSIONS
def test_outputs_may_repeat_or_be_inputs_or_constants(version):
    graph, inputs = awkward_outputs()
    outputs = load(write(graph, version)).run(inputs)
    assert [y.tolist() for y in outputs.values()] == [[-1, -2], [-1, -2], [1, 2], [5]]
    arrays = [*outputs.values(), inputs["x"]]
    assert not any(np.shares_memory(a, b) for i, a in enumerate(arrays) for b in arrays[:i])
    assert all(y.flags.writeable for y in outputs.values())


@needs_arm
def test_arm_gives_every_awkward_output():
    graph, inputs = awkward_outputs()
    outputs = arm.run_reference_model(write(graph), inputs)
    assert [y.tolist() for y in outputs.values()] == [[-1, -2], [-1, -2], [1, 2], [5]]


@pytest.mark.parametrize(("first", "second"), [("1.0", "0.80"), ("0.80", "1.0")])
def test_a_file_can_be_written_as_the_other_version(first, second):
    y = make("RESHAPE", make("NEGATE", tensor(DType.INT8, 2), input_zp=1), shape=(2, 1))
    model = load(write(model_of(y, version=first).graph, second))
    assert (model.version, model.run({"x": [3, 4]})["y0"].tolist()) == (second, [[-2], [-3]])


def test_fully_connected_becomes_a_convolution_in_1_0():
    weight, bias = const([[1, 2], [3, -4]], DType.INT4), const([10], DType.INT32)
    old = model_of(make("FULLY_CONNECTED", tensor(DType.INT8, 1, 2), weight, bias), version="0.80")
    for model in (old, load(write(old.graph))):
        assert model.run({"x": [[5, 6]]})["y0"].tolist() == [[27, 1]]


def test_writing_is_deterministic():
    assert sample_files() == sample_files()


def test_two_ports_cannot_share_a_name():
    with pytest.raises(TosaError, match="both named 'x'"):
        write(graph_of(make("ADD", tensor(), tensor())))


@VERSIONS
def test_views_of_one_memory_are_stored_once_aligned_and_read_in_place(version):
    weights = np.arange(64 * 512, dtype=np.float32).reshape(64, 512)
    views = [
        weights[None],
        weights[:, None, None],
        weights.T,
        np.broadcast_to(weights[0], (64, 512)),
    ]
    tosa = write(graph_of(*(const(view, DType.FP32) for view in views)), version)
    assert 3 * weights.nbytes < len(tosa) < 3.1 * weights.nbytes
    buffer = np.frombuffer(tosa, np.uint8).copy()
    stored = [node.array for node in load(buffer).graph.nodes if node.op == "CONST"]
    for have, want in zip(stored, views, strict=True):
        np.testing.assert_array_equal(have, want)
        assert np.shares_memory(have, buffer)
        assert (have.ctypes.data - buffer.ctypes.data) % 8 == 0


def test_a_large_file_is_mapped(tmp_path):
    weights = np.ones(4 << 20, np.float32)
    (tmp_path / "model.tosa").write_bytes(write(graph_of(const(weights, DType.FP32))))
    tracemalloc.start()
    model = load(tmp_path / "model.tosa")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < weights.nbytes / 10
    np.testing.assert_array_equal(model.run()["y0"], weights)


def test_equal_small_constants_are_written_once():
    y = tensor(DType.FP32, 1)
    for _ in range(5):
        y = make("MUL", make("RESHAPE", y, shape=(1,)), const([2], DType.FP32))
    ops = [node.op for node in model_of(y).graph.nodes]
    assert (ops.count("CONST"), ops.count("CONST_SHAPE")) == (2, 1)


def test_writing_takes_twice_the_weights():
    weights = [np.ones((1024, 1024), np.float32).T for _ in range(4)]
    graph = graph_of(*(const(each, DType.FP32) for each in weights))
    tracemalloc.start()
    write(graph)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 2.05 * sum(each.nbytes for each in weights)


def test_constants_that_no_file_could_hold_are_refused():
    with pytest.raises(TosaError, match="at most 2 GiB"):
        write(graph_of(const(np.broadcast_to(np.float32(0), (2**15, 2**15)), DType.FP32)))
    with pytest.raises(TosaError, match="-7 to 7"):
        write(graph_of(const([-8], DType.INT4)))


def test_origins_come_back_without_their_folders():
    origins = (
        Origin("a", "aten.exp", 'odd "name"', "/home/me/net.py", 3),
        Origin("b", file=r"C:\me\b.py"),
    )
    with originating(origins):
        y = make("ADD", tensor(), const(1, DType.FP32))
    found = {node.op: node.origins for node in model_of(y).graph.nodes}
    assert found["ADD"] == (origins[0]._replace(file="net.py"), origins[1]._replace(file="b.py"))
    assert found["CONST"] == ()


@pytest.mark.parametrize("text", ['loc("a\x1b[2J")', '{"origins": [[1]]}', "[" * 5000])
def test_a_foreign_location_is_kept_and_printed_safely(text):
    graph = load(file(block([operator("EXP", "x", "y") | {"location": {"text": text}}]))).graph
    assert graph.outputs[0].origins == (Origin(text),)
    assert "\x1b" not in tosa_ref.listing(graph)


def test_listing():
    with originating((Origin("relu", "aten.relu", "", "net.py", 7),)):
        y = make(
            "CLAMP", make("RESHAPE", tensor(DType.INT8, 2), shape=(1, 2)), min_val=0, max_val=9
        )
    assert tosa_ref.listing(model_of(y).graph).splitlines() == [
        "@main(%x: int8[2]):",
        "  %reshape_1: int8[1, 2] = RESHAPE(%x, shape=[1, 2])  # relu aten.relu net.py:7",
        "  %y0: int8[1, 2] = CLAMP(%reshape_1, min_val=0, max_val=9)  # relu aten.relu net.py:7",
        "  return %y0",
    ]


def test_read_gives_what_precedes_a_fault():
    operators = [operator("EXP", "x", "t"), operator("ABS", "t", "y")]
    found = read(file(block(operators, tensors="xty", y={"shape": (2,)})))
    assert found.fault == ("ABS 'y': the result is fp32[1], but 'y' is declared as fp32[2]", 1)
    assert [node.op for node in found.graph.nodes][:2] == ["INPUT", "EXP"]


def test_a_block_may_use_tensors_of_the_block_around_it():
    branch = operator("COND_IF", "c", "y", then_graph="then", else_graph="else")
    main = block([branch], inputs="cxz", tensors="cxyz", c={"type": 1})
    then = block([operator("ABS", "x", "t")], "", "t", "t", name="then")
    model = load(file(main, then, block([], "", "z", "", name="else")))
    for condition, want in ((True, 3), (False, 7)):
        assert model.run({"c": [condition], "x": [-3.0], "z": [7.0]})["y"] == want


EXP = [operator("EXP", "x", "y")]
RECURSIVE = operator("COND_IF", "xx", "y", then_graph="main", else_graph="main")


def test_a_1_1_file_with_only_1_0_features_runs():
    assert load(file(block(EXP), minor=1)).run({"x": [0.0]})["y"] == 1


@pytest.mark.parametrize(
    ("tosa", "message"),
    [
        (file(block([{"op": 101}]), minor=1), "ARGMIN is new in TOSA 1.1"),
        (file(block(EXP, x={"type": 17}), minor=1), "int64 is new in TOSA 1.1"),
        (file(block(EXP, x={"scale_type": 16}), minor=1), "block scaling is new in TOSA 1.1"),
        (
            file(block([operator("CAST", "x", "y", input_unsigned=True)]), minor=1),
            "input_unsigned is new",
        ),
        (file(block(EXP), major=0, minor=60), "is TOSA 0.60.0: expected"),
        (file(block([{"op": 999}])), "unknown opcode 999"),
        (file(block(EXP, x={"shape": (-1,)})), "must be static"),
        (file(block(EXP, tensors="x")), "'y' is not declared"),
        (file(block(EXP, inputs="")), "'x' is used before"),
        (file(block(EXP * 2)), "given a value twice"),
        (
            file(block([operator("CONST", "", "y")], y={"data": Blob(1, DType.INT8)})),
            "needs 4 bytes",
        ),
        (file(block([operator("MAXIMUM", "xx", "y")])), "nan_mode must be"),
        (file(block([RECURSIVE])), "nests deeper than Limits.nesting"),
        (file(block(EXP))[:60], "truncated or damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_invalid_file_gives_its_cause(tosa, message):
    with pytest.raises(TosaError, match=message):
        load(tosa)


def zip_archive():
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("model.json", "{}")
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("data", "guess"),
    [
        (b"", "empty"),
        (b"TO", "identifier"),
        (b"\x1c\0\0\0ET12" + bytes(40), r"\.pte"),
        (b"\x1c\0\0\0TFL3" + bytes(40), r"\.tflite"),
        (zip_archive(), r"\.pt2"),
        (b"module {\n  func.func @main() {}\n}", "MLIR"),
        (b"ML\xefR\x0dMLIR", "MLIR"),
        (b'{\n  "version": {}}', "JSON"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_foreign_file_is_named(tmp_path, data, guess):
    (tmp_path / "model").write_bytes(data)
    with pytest.raises(TosaError, match=f"{guess}.*expected a TOSA flatbuffer"):
        load(tmp_path / "model")


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(TosaError, match=r"cannot read .*absent\.tosa"):
        load(tmp_path / "absent.tosa")


def test_a_damaged_file_runs_or_raises_tosa_error_promptly():
    rng, limits, ran = np.random.default_rng(0), Limits(1 << 22, iterations=1000), []
    for tosa in sample_files():
        assert exercise(tosa, limits)
        for _ in range(400):
            started = time.process_time()
            ran.append(exercise(damaged(tosa, rng), limits))
            assert time.process_time() - started < 5
    assert 0 < sum(ran) < len(ran)


@VERSIONS
def test_names_need_not_be_ascii(version):
    x = tosa_ref.placeholder("größe", DType.FP32, (2,))
    model = load(write(Graph((x,), (make(tosa_ref.Op.ABS, x),), ("出力",)), version))
    assert model.run({"größe": np.float32([-1, 2])})["出力"].tolist() == [1, 2]
