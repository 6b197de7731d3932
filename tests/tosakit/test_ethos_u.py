"""What an NPU lacks is done another way or left on the host, and Vela takes all the rest."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn

import tosakit
from tests.support import U55, U85, Net, check_integer, counts, module_of
from tosakit.backends.ethos_u import NAMES, limits, tuning

EQUAL_FORMS = {
    "padded_long_stride": lambda: (nn.Conv2d(3, 4, 5, 4, 2), randn(1, 3, 17, 17)),
    "dilated_long_stride": lambda: (nn.Conv2d(3, 4, 3, 4, dilation=2), randn(1, 3, 17, 17)),
    "depthwise_long_stride": lambda: (nn.Conv2d(4, 4, 3, 6, groups=4), randn(1, 4, 15, 15)),
    "conv3d": lambda: (nn.Conv3d(2, 4, 3, (2, 1, 1), 1), randn(2, 2, 5, 6, 6)),
    "transposed": lambda: (nn.ConvTranspose2d(3, 4, 4, 4), randn(1, 3, 4, 5)),
    "padded_max_pool": lambda: (nn.MaxPool2d(4, 4, 1), randn(1, 3, 10, 10) - 3),
    "bilinear": lambda: (nn.Upsample(scale_factor=2, mode="bilinear"), randn(1, 3, 5, 5)),
    "nearest": lambda: (nn.Upsample(scale_factor=2), randn(1, 3, 5, 5)),
    "flip": lambda: (module_of(lambda x: x.flip(0)), randn(7)),
    "long_transpose": lambda: (module_of(torch.t), randn(70_000, 2)),
    "long_sum": lambda: (module_of(lambda x: x.sum(0)), randn(3, 150, 150)),
    "constant_indices": lambda: (module_of(lambda x: x[[8, 1, 6, 3, 0, 5, 2, 7]]), randn(9, 4)),
    "argmax": lambda: (module_of(lambda x: x.argmax(0)), torch.randperm(60).reshape(20, 3) / 9),
}


@pytest.mark.parametrize("name", EQUAL_FORMS)
def test_an_equal_form_on_u55(name):
    assert check_integer(*EQUAL_FORMS[name](), target=U55, decibels=28).npu[0].cycles > 0


def test_what_u55_lacks_falls_back_with_the_reason():
    model = nn.Sequential(nn.Embedding(10, 8), nn.Linear(8, 4))
    program = check_integer(model, torch.arange(10), target=U55, host=["aten.embedding.default"])
    assert program.fallbacks[0].reason == "Ethos-U55 has no GATHER"
    check_integer(model, torch.arange(10), target=U85)


def test_a_model_too_long_for_one_command_stream_takes_several(monkeypatch):
    def shuffled(x):
        for _ in range(6):
            x = x.permute(2, 4, 1, 3, 0).reshape(x.shape).tanh() * 2
        return x

    # The hardware's 16 MiB would take minutes to simulate.
    monkeypatch.setattr(limits, "_MAX_STREAM_BYTES", 32 << 10)
    program = check_integer(shuffled, randn(7, 8, 3, 4, 4), target=U55)
    sizes = [len(build.stream.commands) for build in program.npu]
    assert max(sizes) <= 32 << 10 < sum(sizes)


def test_every_size_compiles_and_a_larger_one_is_faster():
    layer, x = nn.Conv2d(32, 32, 3), randn(1, 32, 20, 20)
    programs = {name: tosakit.compile(layer, (x,), name, calibration=[(x,)]) for name in NAMES}
    cycles = {name: program.npu[0].cycles for name, program in programs.items()}
    assert cycles["ethos-u55-32"] > 2 * cycles["ethos-u55-256"]
    assert f"{cycles[U55]:,} cycles" in str(programs[U55])


def test_system_and_memory_configuration():
    layer, x = nn.Linear(256, 256), randn(1, 256)

    def build(**options):
        target = tosakit.Target.ethos_u(U55, **options)
        return tosakit.compile(layer, (x,), target, calibration=[(x,)]).npu[0]

    assert build().flash_bytes > 50_000
    assert build(memory_mode="Sram_Only").cycles < build().cycles
    with pytest.raises(RuntimeError, match="No_Such_Mode"):
        build(memory_mode="No_Such_Mode")


def attention(m, x):
    q, k = (layer(m.norm(x)).view(1, 32, 4, 16).transpose(1, 2) for layer in (m.q, m.k))
    return F.scaled_dot_product_attention(q, k, q)


@pytest.mark.parametrize(
    ("build", "target"),
    [
        (lambda: (nn.Conv2d(3, 32, 7, 2, 3), randn(1, 3, 64, 64)), U55),
        (
            lambda: (
                Net(attention, norm=nn.LayerNorm(64), q=nn.Linear(64, 64), k=nn.Linear(64, 64)),
                randn(1, 32, 64),
            ),
            U85,
        ),
        (lambda: (nn.Conv1d(2, 8, 3), randn(1, 2, 4096)), U85),
        (lambda: (module_of(lambda x: x.permute(2, 4, 3, 5, 0, 1)), randn(1, 1, 8, 9, 2, 16)), U55),
    ],
    ids=["first_convolution", "attention", "long_transpose", "transpose_of_high_rank"],
)
def test_tuning_saves_cycles_and_keeps_every_bit(monkeypatch, build, target):
    model, x = build()
    tuned = check_integer(model, x, target=target)
    monkeypatch.setattr(tuning, "_tuned", lambda *_: None)
    plain = check_integer(model, x, target=target)
    assert counts(tuned) != counts(plain) and tuned.npu[0].cycles < plain.npu[0].cycles
    assert torch.equal(tuned(x), plain(x))
