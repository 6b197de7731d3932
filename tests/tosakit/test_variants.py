"""One program for several shapes."""

import copy
import json

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from torch import nn

import tosakit
from tosakit.cli import app


class Running(nn.Module):
    """Long calls write `level`, which single steps only read. Only single steps count."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.register_buffer("steps", torch.zeros(1))
        self.register_buffer("level", torch.zeros(4))

    def forward(self, x):
        y = self.linear(x)
        if len(x) > 1:
            self.level.add_(y.mean(0))
            return y
        self.steps.add_(1)
        return y + self.level + self.steps


def running(**options):
    model = Running()
    variants = {"step": (torch.randn(1, 4),), "pair": ((torch.randn(2, 4),), {})}
    return model, tosakit.compile(model, (torch.randn(8, 4),), variants=variants, **options)


@torch.no_grad()
def follows(program, model, rows=(8, 1, 2, 1, 1, 8, 1)):
    for x in (torch.randn(count, 4) for count in rows):
        torch.testing.assert_close(program(x), model(x))
    torch.testing.assert_close(program.state, dict(model.named_buffers()))


@pytest.mark.parametrize(
    "options", [{}, {"keep_on_host": ["linear"]}, {"target": "TOSA-1.0+FP+variable"}]
)
def test_variants_share_one_state_through_saving(options, tmp_path):
    model, program = running(**options)
    follows(program, model)
    program.save(tmp_path)
    loaded = tosakit.load(tmp_path)
    assert list(loaded.variants) == ["step", "pair"]
    for name, variant in program.variants.items():
        assert loaded.variants[name].delegates == variant.delegates
        assert len(loaded.variants[name].fallbacks) == ("keep_on_host" in options)
    follows(copy.deepcopy(program), copy.deepcopy(model))
    follows(loaded, model)
    loaded.variants["step"].reset()
    assert not loaded.state["level"].any()


def test_another_shape_is_refused_with_those_compiled():
    _, program = running()
    with pytest.raises(ValueError, match=r"(?s)\[3, 4\].*\[8, 4\].*'step'.*\[1, 4\].*\[2, 4\]"):
        program(torch.randn(3, 4))
    assert program.variant_for(torch.randn(2, 4)) is program.variants["pair"]
    assert "variant 'step'" in str(program)


def test_saving_one_variant_over_its_program_removes_the_other_files(tmp_path):
    _, program = running()
    for saved in (program, program.variants["step"]):
        saved.save(tmp_path)
    assert [path.name for path in tmp_path.glob("*.tosa")] == ["delegate_0.tosa"]


def test_a_failure_names_its_variant():
    with pytest.raises(RuntimeError, match="variant 'wide'"):
        tosakit.compile(nn.Linear(4, 2), torch.randn(1, 4), variants={"wide": torch.randn(1, 5)})
    with pytest.raises(TypeError, match="maps names to examples"):
        tosakit.compile(nn.Linear(4, 2), torch.randn(1, 4), variants=[torch.randn(2, 4)])


def tosakit_command(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_the_command_line_inspects_and_runs_variants(tmp_path):
    model, program = running()
    program.save(out := tmp_path / "out")
    assert "variant 'pair'" in tosakit_command("inspect", out, "--html", tmp_path / "page.html")
    shown = json.loads(tosakit_command("inspect", out, "--json"))
    assert shown["variants"]["step"]["delegates"][0]["inputs"][0]["shape"] == [1, 4]
    np.save(tmp_path / "x.npy", (x := torch.randn(2, 4)).numpy())
    tosakit_command("run", out, tmp_path / "x.npy", "-o", tmp_path / "y.npy", "--timings")
    torch.testing.assert_close(torch.from_numpy(np.load(tmp_path / "y.npy")), model(x))
