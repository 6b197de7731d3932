"""A model and its data may be on any device, and give the program that the CPU gives."""

import copy
from collections import UserDict

import pytest
import torch
from torch import nn
from torch.export.passes import move_to_device_pass

import lowering
import partitioner
import tosa_ref
import tosakit
from lowering.frontend.attributes import leaves
from lowering.frontend.devices import CpuCopies
from tests.support import start_lazy_device
from tosakit.testing import ArmTester

INT = "TOSA-1.0+INT"


@pytest.fixture(params=["lazy", "cuda"])
def device(request):
    """The lazy device holds values and is not the CPU, so it stands in for a GPU."""
    if request.param == "lazy":
        start_lazy_device()
    elif not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    return request.param


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.place, self.gains = nn.Linear(8, 4), "cpu", (torch.rand(4),)

    def forward(self, x):
        y = self.linear(x.to(self.place).float() + torch.arange(8, device=x.device))
        return y * self.gains[0] + torch.ones(4, device=self.place)

    def moved(self, device):
        twin = copy.deepcopy(self).to(device)
        twin.place, twin.gains = device, (self.gains[0].to(device),)
        return twin


def files(program):
    assert not program.fallbacks
    return [delegate.tosa for delegate in program.delegates]


def compiled(model, data, **options):
    return tosakit.compile(model, data[0], INT, calibration=data, **options)


def test_a_model_and_its_data_give_the_same_files_and_stay_where_they_are(device):
    model, data = Net(), [torch.randn(size, 8) for size in (1, 2) * 4]
    twin, moved = model.moved(device), [x.to(device) for x in data]
    before = leaves(twin)
    program = compiled(twin, moved, variants={"two": moved[1]}, precision={twin.linear: 8})
    expected = compiled(model, data, variants={"two": data[1]}, precision={model.linear: 8})
    assert files(program) == files(expected)
    assert files(program.variants["two"]) == files(expected.variants["two"])
    assert all(leaf is before[path] for path, leaf in leaves(twin).items())
    assert twin.linear.weight.device.type == device


def test_calibration_data_may_be_any_mapping(device):
    model, data = Net(), list(torch.randn(4, 1, 8))
    batches = [UserDict(x=x.to(device)) for x in data]
    assert files(tosakit.compile(model, data[0], INT, calibration=batches)) == files(
        compiled(model, data)
    )


def test_a_student_is_prepared_and_compiled_from_any_device(device):
    model, data = Net(), list(torch.randn(4, 1, 8))
    moved = [x.to(device) for x in data]
    student = tosakit.prepare_qat(model.moved(device), moved[0], calibration=moved)
    expected = tosakit.compile(tosakit.prepare_qat(model, data[0], calibration=data), data[0], INT)
    assert files(tosakit.compile(student.to(device), moved[0], INT)) == files(expected)
    assert student.model.linear.weight.device.type == device


def test_an_exported_program_is_left_on_its_device(device):
    model, x = Net(), torch.randn(1, 8)
    exported = torch.export.export(model, (x,))
    exported = move_to_device_pass(copy.deepcopy(exported), device)
    graph = str(exported.graph)
    for program in tosakit.compile(exported), partitioner.partition(exported, "TOSA-1.0+FP"):
        assert not program.fallbacks
        torch.testing.assert_close(program(x), model(x))
    assert isinstance(lowering.lower(exported), tosa_ref.Graph)
    assert str(exported.graph) == graph
    assert exported.state_dict["linear.weight"].device.type == device


def test_devices_in_a_traced_graph_keep_nothing_on_the_host():
    class Normalize(nn.Module):
        def forward(self, x):
            y = x.to(x.device, torch.float32) / 255 + torch.arange(4, device=x.device)
            return torch.cond(y.sum() > 0, lambda y: y + y.new_ones(4), torch.neg, (y,))

    x, target = torch.tensor([[0, 9, 99, 255]], dtype=torch.uint8), "TOSA-1.0+FP+controlflow"
    for model in Normalize(), torch.export.export(Normalize(), (x.to("meta"),)):
        program = tosakit.compile(model, x.to("meta"), target, whole=True)
        torch.testing.assert_close(program(x), Normalize()(x))


def test_code_that_names_a_gpu_compiles_without_one():
    class OnGpu(nn.Module):
        def forward(self, x):
            return x.cuda() + torch.ones(4, device="cuda") + torch.arange(4).to("cuda:0")

    x = torch.zeros(4)
    assert tosakit.compile(OnGpu(), x, whole=True)(x).tolist() == [1, 2, 3, 4]


def test_weights_and_data_without_values_are_refused():
    x = torch.randn(1, 8)
    with pytest.raises(ValueError, match="'weight' is on the meta device"):
        tosakit.compile(nn.Linear(8, 4, device="meta"), x)
    with pytest.raises(tosakit.CalibrationError, match="batch 0 is on the meta device"):
        compiled(nn.Linear(8, 4), [x.to("meta")])


def test_copies_of_views_share_memory_with_each_other_only():
    whole, copies = torch.zeros(2, 3), CpuCopies()
    whole_copy, column_copy = copies((), whole), copies((), whole[:, 1])
    column_copy.fill_(1)
    assert whole_copy.tolist() == [[0, 1, 0]] * 2 and not whole.any()


def test_the_tester_takes_a_model_on_any_device(device):
    model, x = nn.Linear(8, 4).to(device), torch.randn(1, 8).to(device)
    tester = ArmTester(model, (x,), INT).quantize().export().to_edge_transform_and_lower()
    tester.to_executorch().run_method_and_compare_outputs(inputs=(x,), qtol=1)
    assert model.weight.device.type == device
