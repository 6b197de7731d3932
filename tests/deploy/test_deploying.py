"""What all formats share: refusals, whole files, loaded programs and the command."""

import os
import subprocess
import sys

import pytest
import torch

import tosakit
from tests.deploy import programs
from tests.support import FP, MI, U55, Net
from tests.tosakit.conftest import cli  # noqa: F401
from tosakit.backends.ethos_u import VelaError

NPU_FORMATS = ["c", "tflite", "pte"]


def float_program(function, target=FP, dtype=torch.float32, **parts):
    return tosakit.compile(Net(function, **parts), (torch.ones(2, dtype=dtype),), target)


def returning_doubles():
    call = torch.randn(4), torch.ones(2, dtype=torch.float64)
    return tosakit.compile(Net(lambda m, x, kept: (x * 2, kept)), call, U55, calibration=[call])


def counting(target):
    return float_program(lambda m, x: m.total.add_(x) * 2, target, total=torch.zeros(2))


@pytest.mark.parametrize(
    ("form", "make", "message"),
    [
        ("c", lambda: programs.on_the_host()[0], r"(?s)on the host.*aten\.sin"),
        ("c", lambda: counting(MI), "from TOSA 1.0"),
        ("c", lambda: float_program(lambda m, x: x * 2, dtype=torch.float16), "no fp16"),
        ("pte", lambda: programs.recurrent("cortex-m4")[0], "code for cortex-m4"),
        ("tflite", lambda: programs.recurrent("cortex-m4")[0], "is for cortex-m4"),
        ("tflite", lambda: programs.recurrent(FP)[0], r"is for TOSA-1.0\+FP"),
        ("tflite", lambda: programs.in_a_row()[0], "holds one delegate"),
        ("tflite", lambda: programs.variants()[0], "one variant.*one step"),
        ("tflite", returning_doubles, "'output_1', which does not come"),
        ("vgf", returning_doubles, "'output_1', which the delegate"),
        ("vgf", lambda: float_program(lambda m, x: x.double().sin()), r"(?s)host.*aten\.sin"),
        ("vgf", lambda: float_program(lambda m, x: x, dtype=torch.float64), "computes nothing"),
        ("vgf", lambda: counting(MI), "TOSA 1.0"),
        ("vgf", lambda: counting(FP + "+variable"), "TOSA variables"),
        ("pte", lambda: counting(FP + "+variable"), "TOSA variables"),
        ("pte", lambda: float_program(lambda m, x: x, dtype=torch.complex64), "complex64"),
    ],
)
def test_what_a_format_cannot_hold_is_named_and_nothing_is_written(form, make, message, tmp_path):
    with pytest.raises(tosakit.DeployError, match=message):
        getattr(make(), f"to_{form}")(tmp_path / "new" / "out")
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("form", NPU_FORMATS)
def test_wrong_commands_from_the_first_release_are_not_deployed(form, tmp_path):
    program = tosakit.load(programs.FIXTURES / "v1_miscompiled")
    with pytest.raises(VelaError, match="Compile the model again"):
        getattr(program, f"to_{form}")(tmp_path / "out")
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("form", NPU_FORMATS)
def test_a_full_disk_leaves_the_earlier_files(form, tmp_path, monkeypatch):
    def files():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}

    def fill_the_disk(path, data):
        with open(path, "wb") as file:
            file.write(data[:9])
        if path.suffix != ".h":
            raise OSError("No space left on device")

    getattr(programs.first_release()[0], f"to_{form}")(tmp_path / "out")
    before, program = files(), programs.recurrent()[0]
    monkeypatch.setattr(type(tmp_path), "write_bytes", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        getattr(program, f"to_{form}")(tmp_path / "out")
    assert files() == before


def test_a_loaded_program_deploys_the_same_files_without_the_compiler(tmp_path):
    program, calls = programs.recurrent()
    for form in NPU_FORMATS:
        getattr(program, f"to_{form}")(tmp_path / "compiled" / form)
    program(*calls[0])
    program.save(tmp_path / "saved")
    script = (
        "import sys, tosakit; program = tosakit.load('saved')\n"
        f"for form in {NPU_FORMATS}: getattr(program, 'to_' + form)('loaded/' + form)\n"
        "tosakit.load(sys.argv[1]).to_pte('old.pte'); print(*sys.modules)"
    )
    command = [sys.executable, "-c", script, programs.FIXTURES / "v1_unread"]
    loaded = subprocess.check_output(command, cwd=tmp_path, text=True).split()
    unwanted = ("lowering.ops", "lowering.passes", "quantizer", "partitioner", "tosakit.compil")
    assert [name for name in loaded if name.startswith((*unwanted, "executorch"))] == []
    for name in ("c/c.h", "c/c.c", "tflite", "pte"):
        first, second = (tmp_path / source / name for source in ("compiled", "loaded"))
        assert first.read_bytes() == second.read_bytes()


def test_the_command(cli):  # noqa: F811
    programs.variants()[0].save("saved")
    shown = cli("deploy", "saved", "-o", "m.pte").out
    assert f"{os.path.getsize('m.pte'):,} bytes" in shown and "planned memory" in shown
    shown = cli("deploy", "saved", "--format", "c", "-o", "firmware", "--name", "net").out
    assert f"{programs.variants()[0].footprint.flash_bytes:,} bytes" in shown
    assert "one step" in cli("deploy", "saved", "-o", "m.tflite", status=1).err
    cli("deploy", "saved", "-o", "m.tflite", "--variant", "one step")
    assert sorted(os.listdir()) == ["firmware", "m.pte", "m.tflite", "saved"]
    assert sorted(os.listdir("firmware")) == "net.c net.cmake net.h net.ld net_weights.bin".split()
    assert "--format" in cli("deploy", "saved", "-o", "m.bin", status=2).err
    assert "--name" in cli("deploy", "saved", "-o", "m.pte", "--name", "n", status=2).err
    assert "Is a directory" in cli("deploy", "saved", "-f", "pte", "-o", "saved", status=1).err
    assert "not a saved program" in cli("deploy", "firmware", "-o", "m.pte", status=1).err
