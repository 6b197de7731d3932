""".pte files, as ExecuTorch's own runtime verifies and runs them."""

import sys

import numpy as np
import pytest
import torch
from torch import nn

import tosakit
from tests.deploy import programs
from tests.deploy.executorch_runtime import Runtime, blocks_of
from tests.support import FP, INT, U55, Net
from tosakit.deploy import pte, vgf, vulkan
from tosakit.deploy.pte.kernels import into_port


@pytest.fixture(scope="session")
def runtime(tmp_path_factory):
    return Runtime(tmp_path_factory.mktemp("backend"))


def assert_gives_the_programs_results(methods, program, calls, tolerance=0):
    assert set(methods) == {"forward", *program.variants}
    for call in calls:
        results = methods[programs.method_for(program, call)].execute(call)
        expected = programs.results_of(program, call)
        torch.testing.assert_close(list(results), expected, rtol=tolerance, atol=tolerance)


@pytest.mark.system
@pytest.mark.parametrize("case", programs.CASES)
def test_the_runtime_gives_the_programs_bits(case, runtime, tmp_path):
    program, calls = programs.CASES[case]()
    program.to_pte(tmp_path / "m.pte")
    assert_gives_the_programs_results(runtime.methods(tmp_path / "m.pte"), program, calls)


@pytest.mark.system
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_values_at_rounding_boundaries_quantize_as_in_the_program(dtype, runtime, tmp_path):
    ranges = torch.linspace(1, 3, 16).tolist()
    example = tuple(torch.linspace(-high, high, 765).to(dtype) for high in ranges)
    model = Net(lambda m, *inputs: tuple(-x for x in inputs))
    program = tosakit.compile(model, example, U55, calibration=[example], min_sqnr=None)
    ports = program.delegates[0].inputs
    # Some of the scales have a float32 that ExecuTorch inverts to our factor, and some have none.
    assert len({len(into_port(port)) for port in ports}) == 2
    halves = [(torch.arange(255) - 127.5 - port.zero_point) * port.scale for port in ports]
    call = [torch.cat([x, x.nextafter(x + 1), x.nextafter(x - 1)]).to(dtype) for x in halves]
    program.to_pte(tmp_path / "m.pte")
    assert_gives_the_programs_results(runtime.methods(tmp_path / "m.pte"), program, [call])


@pytest.mark.system
@pytest.mark.parametrize(("case", "target"), [("recurrent", INT), ("passing_through", FP)])
def test_plain_tosa_runs_through_the_vgf_back_end(case, target, runtime, tmp_path):
    program, calls = programs.CASES[case](target)
    [delegate] = program.delegates

    def on_vulkan(blob, tensors):
        assert blob == vgf.convert(delegate.tosa)
        given = zip(delegate.inputs, tensors)
        arrays = {port.name: data.view(port.dtype).reshape(port.shape) for port, data in given}
        outputs = vulkan.run_file(blob, delegate, arrays).values()
        for data, array in zip(tensors[len(arrays) :], outputs, strict=True):
            data[:] = np.frombuffer(array.tobytes(), np.uint8)

    program.to_pte(tmp_path / "m.pte")
    assert b"VgfBackend" in (tmp_path / "m.pte").read_bytes()
    methods = runtime.methods(tmp_path / "m.pte", on_vulkan)
    assert_gives_the_programs_results(methods, program, calls, 1e-5 if target == FP else 0)


@pytest.mark.system
def test_integer_ports_and_state_need_no_kernels(tmp_path):
    from executorch.exir._serialize._program import deserialize_pte_binary

    programs.integer_io()[0].to_pte(tmp_path / "m.pte")
    [plan] = deserialize_pte_binary((tmp_path / "m.pte").read_bytes()).program.execution_plan
    assert plan.operators == [] and [delegate.id for delegate in plan.delegates] == [
        "EthosUBackend"
    ]


@pytest.mark.system
@pytest.mark.parametrize("host", [(), ["aten.mean"]])
def test_a_camera_frame_does_not_pass_through_floats(host, runtime, tmp_path):
    from executorch.exir._serialize._program import deserialize_pte_binary

    def draw():
        return [(torch.randint(256, (1, 3, 64, 64), dtype=torch.uint8),)]

    model = Net(lambda m, x: m.conv(x.float() / 255).mean((2, 3)), conv=nn.Conv2d(3, 1, 3, 4))
    program, _ = programs.compiled(model, draw, U55, keep_on_host=host)
    planned = next(pte.write(program.contents, path := tmp_path / "m.pte")).size_bytes
    [plan] = deserialize_pte_binary(path.read_bytes()).program.execution_plan
    assert planned == sum(plan.non_const_buffer_sizes) < (3.1 if host else 2.1) * 3 * 64 * 64
    assert_gives_the_programs_results(runtime.methods(path), program, draw(), 1e-6 * len(host))


@pytest.mark.system
def test_a_host_operator_without_a_kernel_is_named(tmp_path):
    model = Net(lambda m, x: torch.special.bessel_j0(x.double()))
    with pytest.warns(UserWarning, match="no kernel for aten::special_bessel_j0"):
        tosakit.compile(model, (torch.ones(2),), FP).to_pte(tmp_path / "m.pte")


def test_the_blob_has_the_blocks_that_the_back_end_reads(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "executorch", None)
    program, _ = programs.recurrent()
    program.to_pte(tmp_path / "m.pte")
    data, (backend, blob) = (tmp_path / "m.pte").read_bytes(), program.npu[0].for_executorch()
    assert data[4:12] == b"ET12eh00" and data.index(blob) % 16 == 0 and backend == "EthosUBackend"
    names = "vela_bin_stream cmd_data weight_data scratch_size inputs outputs vela_end_stream"
    assert list(blocks_of(blob)) == names.split()
    assert blocks_of(blob)["cmd_data"] == program.npu[0].stream.commands
    with pytest.raises(tosakit.DeployError, match=r"tosakit\[executorch\].*aten\."):
        programs.on_the_host()[0].to_pte(tmp_path / "host.pte")
