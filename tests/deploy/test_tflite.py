"""A .tflite file is read with the official schema, and run as TensorFlow Lite Micro would."""

import numpy as np
import pytest
import tflite
from flatbuffers import flexbuffers

from tests.deploy import ports, programs
from tosakit.backends.ethos_u.simulator import execute

TYPES = {getattr(tflite.TensorType, n.upper()): n for n in ("uint8", "int8", "int16", "int32")}


class Interpreter:
    """Lays tensors out by the file's memory plan, and gives the simulator the operator's first."""

    def __init__(self, data):
        self.model = model = tflite.Model.GetRootAs(data)
        self.graph = graph = model.Subgraphs(0)
        notes = map(model.Metadata, range(model.MetadataLength()))
        self.notes = {note.Name().decode(): self.data(note.Buffer()) for note in notes}
        version, subgraphs, count, *offsets = self.notes["OfflineMemoryAllocation"].view("<i4")
        assert (version, subgraphs, count) == (0, 1, graph.TensorsLength())
        self.arena, self.memory = np.full(1 << 21, 0x5A, np.uint8), []
        for index, offset in enumerate(offsets):
            tensor = graph.Tensors(index)
            size = int(np.prod(tensor.ShapeAsNumpy())) * np.dtype(TYPES[tensor.Type()]).itemsize
            held = self.data(tensor.Buffer()) if offset < 0 else self.arena[offset : offset + size]
            assert held.size == size and (offset < 0 or offset % 16 == 0)
            self.memory.append(held)
        self.inputs, self.outputs = (
            {graph.Tensors(index).Name().decode(): index for index in side}
            for side in (graph.InputsAsNumpy(), graph.OutputsAsNumpy())
        )

    def data(self, buffer):
        return self.model.Buffers(buffer).DataAsNumpy()

    def port(self, index):
        tensor = self.graph.Tensors(index)
        grid = tensor.Quantization()
        array = self.memory[index].view(TYPES[tensor.Type()]).reshape(tensor.ShapeAsNumpy())
        return array, *((grid.Scale(0), grid.ZeroPoint(0)) if grid else (None, 0))

    def invoke(self):
        operator = self.graph.Operators(0)
        code = self.model.OperatorCodes(operator.OpcodeIndex())
        assert (code.BuiltinCode(), code.CustomCode()) == (
            tflite.BuiltinOperator.CUSTOM,
            b"ethos-u",
        )
        assert flexbuffers.Loads(operator.CustomOptionsAsNumpy().tobytes()) == 1
        commands, *regions = (self.memory[index] for index in operator.InputsAsNumpy()[:4])
        execute(commands.tobytes(), dict(enumerate(regions)))


def assert_gives_the_programs_bits(data, program, calls, nhwc=False):
    file = Interpreter(data)
    state = {name: file.notes[f"initial_{name}"] for name in program.state}
    for call in calls:
        given = dict(zip((spec.name for spec in program.signature.tensors), call))
        for name, index in file.inputs.items():
            array, *grid = file.port(index)
            image = nhwc and array.ndim == 4
            held = (
                state[name]
                if name in state
                else ports.to_bytes(given[name], array.dtype, *grid, image)
            )
            file.memory[index][:] = np.frombuffer(held, np.uint8)
        file.invoke()
        state = {name: file.memory[file.outputs[f"new_{name}"]].copy() for name in state}
        results = programs.results_of(program, call)
        assert file.graph.OutputsLength() == len(results) + len(state)
        for index, expected in zip(file.graph.OutputsAsNumpy(), results):
            array, *grid = file.port(index)
            ports.assert_holds(array, expected, *grid, nhwc and array.ndim == 4)
    return file


@pytest.mark.parametrize(
    "case", ["recurrent", "dedicated_sram", "integer_io", "narrowed", "first_release"]
)
def test_the_commands_give_the_programs_bits(case, tmp_path):
    program, calls = programs.CASES[case]()
    program.to_tflite(tmp_path / "m.tflite")
    data, stream = (tmp_path / "m.tflite").read_bytes(), program.npu[0].stream
    assert_gives_the_programs_bits(data, program, calls, nhwc=case == "recurrent")
    assert tflite.Model.ModelBufferHasIdentifier(data, 0)
    assert data.index(stream.commands) % 16 == data.index(stream.weights) % 16 == 0


def test_ports_have_the_models_order_with_state_last(tmp_path):
    programs.recurrent()[0].to_tflite(tmp_path / "m.tflite")
    file = Interpreter((tmp_path / "m.tflite").read_bytes())
    assert list(file.inputs) == ["image", "bias", "memory"]
    assert list(file.outputs) == ["output_0", "output_1", "new_memory"]


@pytest.mark.parametrize("variant", ["forward", "one step"])
def test_a_variant_is_chosen_by_name(variant, tmp_path):
    program, calls = programs.variants()
    program.to_tflite(tmp_path / "m.tflite", variant)
    calls = [call for call in calls if programs.method_for(program, call) == variant]
    assert_gives_the_programs_bits((tmp_path / "m.tflite").read_bytes(), program, calls)
