"""Dynamic exports, and Hugging Face's models as they come."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from torch import nn
from torch.export import Dim
from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

import tosakit


class Pairs(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x, y):
        return self.linear(x + y).reshape(x.shape[0] * 2, 2)


def pair(rows, others=None, columns=4):
    return torch.randn(rows, columns), torch.randn(others or rows, columns)


@pytest.fixture(scope="module")
def dynamic(tmp_path_factory):
    model, path = Pairs(), tmp_path_factory.mktemp("dynamic") / "model.pt2"
    rows = {0: Dim("rows", max=16)}
    torch.export.save(torch.export.export(model, pair(3), dynamic_shapes=(rows, rows)), path)
    return model, path


def test_a_dynamic_export_takes_the_shapes_of_its_examples(dynamic):
    model, exported = dynamic[0], torch.export.load(dynamic[1])
    as_saved = tosakit.compile(exported, keep_on_host=["linear"], variants={"one": pair(1)})
    assert as_saved.variants["one"].fallbacks[0].source.module == "linear"
    larger = tosakit.compile(exported, pair(16), whole=True)
    for program, inputs in ((as_saved, pair(3)), (as_saved, pair(1)), (larger, pair(16))):
        torch.testing.assert_close(program(*inputs), model(*inputs))


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (pair(17), "dimension 0 of input 'x' is 17, but it was exported as at most 16"),
        (pair(2, columns=5), "dimension 1 of input 'x' is 5, but it was exported as a static 4"),
        (pair(2, 3), r"constraint of the export: y.size\(\)\[0\] == x.size\(\)\[0\]"),
    ],
)
def test_a_variant_must_meet_the_constraints_of_the_export(dynamic, inputs, message):
    with pytest.raises(ValueError, match=f"variant 'bad': .*{message}"):
        tosakit.compile(torch.export.load(dynamic[1]), variants={"bad": inputs})


def test_a_static_export_has_no_variants():
    with pytest.raises(ValueError, match="exported with static shapes"):
        tosakit.compile(torch.export.export(Pairs(), pair(2)), variants={"other": pair(3)})


def test_tensors_in_plain_objects_become_state():
    class Summing(nn.Module):
        def __init__(self):
            super().__init__()
            self.cache = SimpleNamespace(layers=[SimpleNamespace(total=torch.zeros(3))])

        def forward(self, x):
            return self.cache.layers[0].total.add_(x) * 2

    model, x = Summing(), torch.randn(3)
    program = tosakit.compile(model, x)
    assert not model.cache.layers[0].total.any()
    assert not list(model.buffers())
    assert program.evaluate(model, [x, x]).sqnr > 100
    for _ in range(3):
        torch.testing.assert_close(program(x), model(x))


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=64, num_hidden_layers=1, **sizes)
    return transformers.LlamaForCausalLM(config).eval()


def cached_llama():
    model = llama()
    model.generation_config.cache_implementation = "static"
    return TorchExportableModuleWithStaticCache(model, batch_size=1, max_cache_len=16)


def tokens(start, length):
    positions = torch.arange(start, start + length)
    return {"input_ids": torch.randint(64, (1, length)), "cache_position": positions}


@torch.no_grad()
def test_the_static_cache_module_compiles_and_is_left_as_it_was():
    model = cached_llama()
    options = {"example_kwargs": tokens(0, 4), "variants": {"decode": tokens(0, 1)}}
    program = tosakit.compile(model, whole=True, **options)
    assert not any(model.get_buffer(name).any() for name in program.state)
    for call in (tokens(0, 4), tokens(4, 1), tokens(5, 4)):
        torch.testing.assert_close(program(**call), model(**call))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("strict", [False, True])
def test_the_static_cache_module_compiles_after_the_users_own_export(strict):
    exported = torch.export.export(cached_llama(), (), tokens(0, 4), strict=strict)
    program, model = tosakit.compile(exported, keep_on_host=["aten.neg"]), cached_llama()
    assert {fallback.source.module for fallback in program.fallbacks} == {
        "model.model.layers.0.self_attn"
    }
    for call in (tokens(0, 4), tokens(4, 4)):
        torch.testing.assert_close(program(**call), model(**call))


def test_a_growing_cache_is_refused_with_what_to_pass():
    with pytest.raises(ValueError, match=r"use_cache.*False.*WithStaticCache"):
        tosakit.compile(llama(), torch.randint(64, (1, 4)))


@pytest.mark.parametrize("positional", [False, True])
def test_calibration_dicts_may_lack_constants_and_carry_labels(positional):
    model, ids = llama(), torch.randint(64, (8, 1, 4))
    args, kwargs = ((ids[0],), {}) if positional else ((), {"input_ids": ids[0]})
    data = [transformers.BatchEncoding({"labels": row, "input_ids": row}) for row in ids]
    program = tosakit.compile(
        model, args, "TOSA-1.0+INT", example_kwargs=kwargs | {"use_cache": False}, calibration=data
    )
    assert program.accuracy.held_back and program.accuracy.calls == len(data) // 4


def test_the_command_line_compiles_a_dynamic_export(dynamic, cli, tmp_path):
    model, path = dynamic
    data, example, out = tmp_path / "data.npz", tmp_path / "example.npz", tmp_path / "out"
    np.savez(data, *pair(256))
    np.savez(example, *pair(5))
    shapes = ("--shape", "8x4,8x4", "--variant", "one=1x4,1x4", "--variant", f"five={example}")
    cli("compile", path, "-t", "TOSA-1.0+INT", "-c", data, "-o", out, *shapes)
    accuracy = tosakit.load(out).evaluate(model, [pair(8), pair(1), pair(5)])
    assert len(accuracy.outputs) == 3
    assert accuracy.sqnr > 30
    cli("compile", path, "-o", out)
    assert tosakit.load(out)(*pair(3)).shape == (6, 2)


@pytest.mark.parametrize(
    ("variant", "message"),
    [
        ("1x4,1x4", "takes NAME=SHAPES"),
        ("a=1x4", "a shape for each of x, y, as in 3x4,3x4"),
        ("a=1x4,4", "'y' has 2 dimensions"),
        ("a=99999999x99999999,1x4", "elements"),
        ("a=20x4,20x4", "at most 16"),
    ],
)
def test_the_command_line_names_a_bad_variant(dynamic, cli, tmp_path, variant, message):
    assert message in cli("compile", dynamic[1], "-o", tmp_path, "--variant", variant, status=1).err


def test_a_stateful_module_may_be_used_twice_in_a_sequential():
    class Total(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(4))

        def forward(self, x):
            return self.total.add_(x) * 2

    model, x = nn.Sequential(*[Total()] * 2), torch.randn(4)
    program = tosakit.compile(model, (x,))
    for _ in range(2):
        torch.testing.assert_close(program(x), model(x))
