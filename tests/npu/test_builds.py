"""What a build tells of itself, and what happens when Vela or the simulator cannot be trusted."""

import json
import subprocess
import sys
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch import nn, randn

import tosa_ref
import tosakit
from tests.cases.npu_graphs import graph
from tests.npu_fuzz import FAMILIES, GOOD, commands_agree, outcome, target_for
from tests.support import U55, U85, Net, check_integer, module_of, sqnr
from tosakit.backends.ethos_u import NpuBuild, NpuWarning, VelaError, checking, simulator, vela
from tosakit.backends.ethos_u.workarounds import WORKAROUNDS


def compiled(model, *args, target=U55, **options):
    return tosakit.compile(model.eval(), args, target, calibration=[args], **options)


def accumulate(m, unread, x):
    m.total.copy_(m.total * 0.5 + m.linear(x))
    return m.total.tanh()


@pytest.fixture(scope="module")
def stateful():
    model = Net(accumulate, linear=nn.Linear(8, 4), total=randn(2, 4))
    args = randn(3, 5), randn(2, 8)
    return compiled(model, *args, min_sqnr=None), args


def test_ports_have_names_and_offsets_and_state_is_paired(stateful):
    program, args = stateful
    (build,), (delegate,) = program.npu, program.delegates
    assert list(build.inputs) == [port.name for port in delegate.inputs] == ["args_1", "b_total"]
    assert build.state == {"b_total": "output_1"}
    source, update = build.inputs["b_total"], build.outputs["output_1"]
    assert (source.scale, source.zero_point) == (update.scale, update.zero_point)
    # Drive the NPU as firmware would, by offsets alone.
    arena, (given,) = np.zeros(build.stream.arena_bytes, np.uint8), program.delegate_inputs(*args)
    for name, port in build.inputs.items():
        arena[port.offset :][: port.size_bytes] = given[name].ravel().view(np.uint8)
    weights = np.frombuffer(build.stream.weights, np.uint8)
    simulator.execute(build.stream.commands, {0: weights, 1: arena})
    for name, expected in tosa_ref.load(delegate.tosa).run(given).items():
        port = build.outputs[name]
        assert arena[port.offset :][: port.size_bytes].tobytes() == expected.tobytes()


def test_run_names_a_bad_input(stateful):
    program, args = stateful
    (given,) = program.delegate_inputs(*args)
    with pytest.raises(ValueError, match=r"the inputs are .*b_total"):
        program.npu[0].run({"args_1": given["args_1"]})
    with pytest.raises(ValueError, match=r"'args_1' must be int8\[2, 8\], but is float32"):
        program.npu[0].run(given | {"args_1": args[1].numpy()})


def test_a_saved_build_keeps_all_that_it_knew(stateful, tmp_path):
    program, args = stateful
    program.save(tmp_path)
    loaded = tosakit.load(tmp_path)
    assert loaded.npu == program.npu and loaded.npu[0].verified and commands_agree(loaded, args)
    entry = json.loads((tmp_path / "manifest.json").read_text())["delegates"][0]["vela"]
    assert [port["offset"] for port in entry["inputs"]] == [
        port.offset for port in program.npu[0].inputs.values()
    ]


def test_layers_go_by_module_and_add_up():
    model = nn.Sequential(nn.Conv2d(4, 8, 1), nn.ReLU(), nn.Sequential(nn.Conv2d(8, 32, 5)))
    (build,) = compiled(model, randn(1, 4, 12, 12), nhwc_io=True).npu
    small, large = build.layers
    assert (small.name, large.name) == ("0", "2.0")
    assert large.macs == 8 * 8 * 32 * 5 * 5 * 8 and large.cycles > 5 * small.cycles
    assert small.cycles + large.cycles == build.cycles


def test_an_unverified_build_can_be_checked_later():
    x = randn(2, 8)
    (left,), (right,) = (
        compiled(module_of(lambda x, at=at: x[:, at : at + 4].tanh()), x).npu for at in (0, 4)
    )
    assert replace(left, verified=False).checked().verified
    with pytest.raises(VelaError, match="other results than the TOSA"):
        replace(left, verified=False, command_stream=right.command_stream).checked()


def as_an_earlier_release_saved_it(program, folder):
    def without_the_revision(build, stem, pack=NpuBuild.pack):
        entry, files = pack(build, stem)
        del entry["vela"]["check"]
        return entry, files

    with patch.object(NpuBuild, "pack", without_the_revision):
        program.save(folder)
    # Saving it again must not vouch for it.
    tosakit.load(folder).save(folder.with_suffix(".again"))
    return tosakit.load(folder.with_suffix(".again"))


def test_what_an_earlier_release_verified_is_checked_again(stateful, monkeypatch, tmp_path):
    with monkeypatch.context() as earlier:
        earlier.delitem(WORKAROUNDS, "reverse_of_int32")
        earlier.setattr(checking, "fault", lambda *_: None)
        forbidden = compiled(module_of(lambda x: x.flip(1) + 1), torch.ones(1, 4, 6, 8).int())
    loaded = as_an_earlier_release_saved_it(forbidden, tmp_path / "forbidden")
    assert "earlier release" in str(loaded.npu[0])
    with pytest.raises(VelaError, match=r"pooling of 32-bit values.*Compile the model again"):
        loaded.to_c(tmp_path / "c", "net")
    allowed = as_an_earlier_release_saved_it(stateful[0], tmp_path / "allowed")
    assert allowed.npu[0].checked() == stateful[0].npu[0] != allowed.npu[0]


def test_timm_attention_needs_no_repair(caplog):
    def attend(m, x):
        q, k, v = m.qkv(x).reshape(1, -1, 3, 2, 8).permute(2, 0, 3, 1, 4).unbind(0)
        return nn.functional.scaled_dot_product_attention(q, k, v)

    caplog.set_level("INFO", "tosakit.backends.ethos_u")
    for target in (U55, U85):
        model = Net(attend, qkv=nn.Linear(8, 48))
        assert compiled(model, randn(1, 6, 8), target=target, min_sqnr=None).npu[0].verified
    assert "mended" not in caplog.text


def test_what_the_simulator_lacks_is_not_called_verified(monkeypatch):
    def lacking(*_):
        raise simulator.NotModelled("a new opcode")

    monkeypatch.setattr(checking, "simulated", lacking)
    with pytest.warns(NpuWarning, match="not verified.*a new opcode"):
        program = compiled(nn.Linear(4, 4), randn(1, 4))
    assert not program.npu[0].verified and "NOT verified" in str(program)


def test_what_cannot_be_mended_goes_to_the_host_and_the_data_is_read_once(monkeypatch):
    monkeypatch.delitem(WORKAROUNDS, "shift_that_rounds")
    model = Net(lambda m, x, n: (m.linear(x), (n + 1 >> 2) * 3), linear=nn.Linear(4, 4))
    args, *data = [(randn(8, 4), torch.randint(-99, 99, (16,)).int()) for _ in range(9)]
    program = tosakit.compile(model, data[0], U55, calibration=iter(data))
    (fallback,) = program.fallbacks
    assert "rshift" in fallback.op and "other results than the TOSA" in fallback.reason
    assert all(build.verified for build in program.npu) and commands_agree(program, args)
    (y, shifted), expected = program(*args), model(*args)
    assert sqnr(expected[0].detach(), y) > 25 and torch.equal(shifted, expected[1])
    with pytest.raises(tosakit.DelegationError, match="other results than the TOSA"):
        tosakit.compile(model, data[0], U55, calibration=data, whole=True)


def test_indices_are_checked_within_their_range():
    program = check_integer(nn.Embedding(5, 8), torch.arange(5), target=U85)
    assert program.npu[0].verified


@pytest.mark.parametrize("target", [U55, U85])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.ones_like(x),
        lambda x: (x, x.relu(), x.relu()),
        lambda x: (x > 0, x.argmax()),
    ],
    ids=["constant", "passed_on_and_repeated", "booleans_and_scalars"],
)
def test_unusual_outputs(function, target):
    x = randn(2, 8)
    program = compiled(module_of(function), x, target=target)
    assert all(build.verified for build in program.npu) and commands_agree(program, (-x,))
    assert not any("Vela" in fallback.reason for fallback in program.fallbacks)


def test_training_mode_warns():
    model, x = nn.Sequential(nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2)), randn(2, 2, 4, 4)
    with pytest.warns(NpuWarning, match=r"training mode, so its BatchNorm2d '1'.*model\.eval\(\)"):
        tosakit.compile(model, (x,), U55, calibration=[(x,)], min_sqnr=None)


def test_a_file_that_vela_cannot_read_gives_a_message_and_the_next_run_works(stateful):
    (build,) = stateful[0].npu
    with pytest.raises(VelaError, match=r"^Vela (failed|crashed)") as caught:
        vela.compile_raw(b"not a TOSA file", build.vela_config, build.vela_arguments)
    assert "Traceback" not in str(caught.value)
    again = vela.compile_raw(build.tosa, build.vela_config, build.vela_arguments)
    assert replace(build, command_stream=again.npz).stream == build.stream


def test_vela_neither_prints_nor_runs_the_users_script_again(stateful, tmp_path):
    (build,) = stateful[0].npu
    (tmp_path / "script.py").write_text(
        "import sys\nfrom tosakit.backends.ethos_u import vela\nprint('once', flush=True)\n"
        f"vela.compile_raw({build.tosa!r}, {build.vela_config!r}, {build.vela_arguments!r})\n"
        "assert 'torch' not in sys.modules and 'ethosu.vela' not in sys.modules\n"
    )
    done = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "once\n", "")


@pytest.mark.parametrize("seed", range(30))
def test_random_graphs(seed):
    model, calls, options = graph(seed)
    target = target_for(FAMILIES[seed % 3], seed // 3)
    verdict, notes = outcome(torch.export.export(model, calls[1]), calls, target, **options)
    assert verdict in GOOD[:2], notes
