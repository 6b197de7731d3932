"""Programs for two devices, what builds declare, and subclasses of the Ethos-U back end."""

import json
import pickle
from collections import Counter
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn

import tosakit
from tests.support import U55, Net, sqnr
from tosa_ref import Op, TargetError, make
from tosakit import DeployError, Target
from tosakit.backends import Build, Estimates, Refusal
from tosakit.backends.ethos_u import EthosU, NpuBuild


class Core(tosakit.Backend):
    """It builds nothing."""

    name, tosa = "test-core", "TOSA-1.0+INT+int16+doubleround"


@dataclass
class Blob:
    """A build need not derive from `Build`."""

    data: bytes

    def pack(self, stem):
        return {"blob": f"{stem}.blob"}, {f"{stem}.blob": self.data}

    def for_executorch(self):
        return "DspBackend", self.data


@dataclass(frozen=True)
class Dsp(Core):
    name, compiler = "test-dsp", "Dspc"
    lanes: int = 4

    def build(self, delegate):
        return Blob(b"code for the DSP")

    def unpack(self, entry, files):
        return Blob(files[entry["blob"]])

    def estimates(self, build):
        return Estimates({"words": len(build.data)}, {}, verified=True)


def embedder():
    torch.manual_seed(0)
    model = Net(
        lambda m, ids: m.layer(m.table(ids)), table=nn.Embedding(50, 8), layer=nn.Linear(8, 4)
    )
    return model, [(torch.randint(50, (1, 16)),) for _ in range(12)]


def mixed(target):
    model, data = embedder()
    return tosakit.compile(model, data[0], target, calibration=data[:8])


@pytest.fixture(scope="module")
def with_core():
    return mixed(f"{U55}+test-core")


@pytest.fixture(scope="module")
def with_dsp():
    npu = Target.parse(U55, sram_bytes=1 << 16)
    return mixed(Target(**vars(npu) | {"companion": Target.parse("test-dsp", lanes=8)}))


def test_two_names_make_one_target():
    target = Target.parse(f"{U55}+test-dsp", sram_bytes=4096)
    assert str(target) == f"{U55}+test-dsp"
    assert target.region_targets == (Target.parse(U55, sram_bytes=4096), Target.parse("test-dsp"))
    for name in (f"{U55}+absent", "absent+test-dsp"):
        with pytest.raises(TargetError, match="unknown target 'absent'"):
            Target.parse(name)


def test_one_name_may_hold_a_plus_sign():
    class Plus(Core):
        name = "test-core+"

    assert Target.parse("test-core+").region_targets == (Target.parse(Plus()),)


def test_the_second_device_takes_what_the_npu_lacks(with_core):
    assert mixed(U55).fallbacks and not with_core.fallbacks
    assert list(map(str, with_core.delegate_targets)) == ["test-core", U55]
    assert with_core.builds == [None, *with_core.npu]
    model, data = embedder()
    for (ids,) in data[8:]:
        assert sqnr(model(ids).detach(), with_core(ids)) > 30
    first, second = str(with_core).split(f"delegate 1 on {U55}")
    assert "delegate 0 on test-core" in first and "Vela" not in first and "Vela" in second


@pytest.mark.parametrize("name", ["with_core", "with_dsp"])
def test_a_mixed_program_is_saved_whole(name, request, tmp_path):
    program, (ids,) = request.getfixturevalue(name), embedder()[1][-1]
    program.save(tmp_path)
    for copy in (tosakit.load(tmp_path), pickle.loads(pickle.dumps(program))):
        assert (copy.target, copy.builds) == (program.target, program.builds)
        assert copy.delegate_targets == program.delegate_targets
        assert torch.equal(copy(ids), program(ids))


def test_each_device_has_its_own_figures(with_dsp, cli):
    with_dsp.save("out")
    summary = json.loads(cli("inspect", "out", "--json").out)
    npu, dsp = summary["devices"]
    assert (npu["delegates"], npu["estimates"]["cycles"]) == ([1], with_dsp.builds[1].cycles)
    assert (dsp["delegates"], dsp["estimates"]) == ([0], {"words": 16})
    assert [file["device"] for file in summary["delegates"]] == ["test-dsp", U55]
    shown = cli("inspect", "out", "--target", f"{U55}+test-dsp").out
    assert "test-dsp takes this file" in shown and f"{U55} takes this file" in shown
    for text in (shown, with_dsp.html()):
        assert "Vela cycles" in text and "Dspc words" in text


def test_a_format_needs_every_build_to_offer_it(with_core, with_dsp, tmp_path):
    with_dsp.to_pte(tmp_path / "m.pte")
    data = (tmp_path / "m.pte").read_bytes()
    for part in (b"DspBackend", b"code for the DSP", with_dsp.builds[1].for_executorch()[1]):
        assert part in data
    with pytest.raises(DeployError, match="no back end that we know of for test-core"):
        with_core.to_pte(tmp_path / "m.pte")
    with pytest.raises(DeployError, match="delegate 0 is for test-dsp"):
        with_dsp.to_c(tmp_path)


def layer_for(target):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Tanh()).eval(), torch.randn(4, 8)
    return tosakit.compile(model, (x,), target, calibration=[(x,)]), model, x


def test_any_build_that_declares_commands_is_deployed(tmp_path):
    theirs = layer_for(U55)[0]

    class Commands(Build):
        def for_firmware(self):
            return theirs.npu[0].stream

    class Wrapping(EthosU):
        def build(self, delegate):
            return Commands()

    ours = layer_for(Wrapping.configured(U55))[0]
    for folder, program in (("theirs", theirs), ("ours", ours)):
        program.to_c(tmp_path / folder, "net")
    assert (tmp_path / "ours/net.c").read_bytes() == (tmp_path / "theirs/net.c").read_bytes()


HOOKS = [
    *("options", "require_tools", "review", "objection", "substitute", "fits", "policy"),
    *("rules", "tune", "build", "build_and_check", "unpack", "estimates"),
]


def test_every_hook_of_an_ethos_u_subclass_is_called(tmp_path):
    calls = Counter()

    def counted(hook):
        def method(self, *args):
            calls[hook] += 1
            return getattr(EthosU, hook)(self, *args)

        return method

    members = {"name": "test-spy", "default_accelerator": U55, "compiler": "Spyc"}
    spy = type("Spy", (EthosU,), members | {hook: counted(hook) for hook in HOOKS})
    layer_for("test-spy")  # Only a region of several operators is asked whether it fits.
    program = mixed("test-spy")
    program.save(tmp_path)
    loaded = tosakit.load(tmp_path)
    assert "Spyc cycles" in loaded.html()
    assert set(calls) == set(HOOKS) and calls["build"] == 2
    assert type(loaded.target.backend) is spy and type(Target.parse(U55).backend) is EthosU
    plain = mixed(U55)
    assert (loaded.delegates, loaded.npu) == (plain.delegates, plain.npu)


def test_an_ethos_u_subclass_keeps_its_name_and_options(tmp_path):
    @dataclass(frozen=True)
    class Board(EthosU):
        name, tosa = "test-board", "TOSA-1.0+INT+int16+doubleround"
        cached: bool = True

    program = layer_for(Board.configured("ethos-u55-64", cached=False))[0]
    program.save(tmp_path)
    loaded = tosakit.load(tmp_path).target
    assert loaded == program.target and str(loaded) == "test-board"
    assert (loaded.backend.accelerator, loaded.backend.cached) == ("ethos-u55-64", False)
    assert "int4" not in loaded.extensions


def test_the_rules_of_an_ethos_u_subclass_reach_the_device():
    rules = tosakit.RuleSet()
    rules.on(Op.MAXIMUM)(lambda node, graph: make(Op.MINIMUM, *node.inputs))

    class Swapping(EthosU):
        def rules(self):
            return rules

    a, b = torch.tensor([[1, 5, -3], [2, 4, -7]], dtype=torch.int32)
    program = tosakit.compile(Net(lambda m, a, b: a.maximum(b)), (a, b), Swapping.configured(U55))
    (result,) = program.npu[0].runner()(*program.delegate_inputs(a, b)).values()
    np.testing.assert_array_equal(result, a.minimum(b))


def test_an_ethos_u_subclass_may_refuse_in_its_build():
    class Wary(EthosU):
        def build(self, delegate):
            for node in delegate.graph().nodes:
                if node.op == Op.TABLE:
                    raise Refusal("no tables today", node.origins)
            return super().build(delegate)

    program, model, x = layer_for(Wary.configured(U55))
    assert [fallback.reason for fallback in program.fallbacks] == ["no tables today"]
    assert isinstance(program.npu[0], NpuBuild) and sqnr(model(x).detach(), program(x)) > 30


def test_an_ethos_u_subclass_may_keep_unread_inputs():
    class Keeping(EthosU):
        keeps_unread_inputs = True

    a, model = torch.arange(4, dtype=torch.int32), Net(lambda m, a, b: a + a)
    for backend, count in ((EthosU, 1), (Keeping, 2)):
        program = tosakit.compile(model, (a, a.clone()), backend.configured(U55))
        assert len(program.delegates[0].inputs) == count


def test_a_tensor_keeps_its_grid_from_one_device_to_the_next(with_core):
    [made], [read] = with_core.delegates[0].outputs, with_core.delegates[1].inputs
    assert (made.dtype, made.scale, made.zero_point) == (read.dtype, read.scale, read.zero_point)
