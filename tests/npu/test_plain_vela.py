"""Our figures against those of Vela's own command line, on Arm's own configuration."""

import pytest
import torch
from torch import nn

import tosakit
from benchmarks.plain_vela import plain_vela
from tests.support import U55, U85
from tosakit import Target

U65 = "ethos-u65-256"


@pytest.fixture(scope="module")
def program_for():
    """The convolutions wait for the arena's memory, and the linear layer for its weights."""
    torch.manual_seed(0)
    convolutions = nn.Conv2d(4, 48, 1), nn.Conv2d(48, 4, 3, stride=2)
    model = nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(4 * 15 * 15, 64)).eval()
    x = torch.randn(1, 4, 32, 32)
    exported = torch.export.export(model, (x,))
    return lambda target: tosakit.compile(exported, target=target, calibration=[(x,)])


@pytest.mark.parametrize(
    ("npu", "system", "mode"),
    [
        (U55, None, "Shared_Sram"),
        (U55, "Ethos_U55_Deep_Embedded", "Sram_Only"),
        (U65, None, "Shared_Sram"),
        (U65, "Ethos_U65_Embedded", "Sram_Only"),
        (U65, None, "Dedicated_Sram"),
        (U85, None, "Shared_Sram"),
        (U85, "Ethos_U85_SYS_Flash_Low", "Sram_Only"),
        (U85, "Ethos_U85_SYS_DRAM_High", "Dedicated_Sram_256KB"),
    ],
)
def test_cycles_memory_and_commands_are_plain_velas(program_for, npu, system, mode):
    program = program_for(Target.ethos_u(npu, system, mode))
    (build,) = program.npu
    summary, stream = plain_vela(program)
    assert build.cycles == float(summary["cycles_total"])
    assert build.stream == stream
    used = {key.removesuffix("_memory_used"): text for key, text in summary.items()}
    # Vela calls weights in SRAM "on-chip flash". Its summary leaves out the commands.
    differences = (
        build.sram_bytes - 1024 * (float(used["sram"]) + float(used["on_chip_flash"])),
        build.flash_bytes - 1024 * float(used["off_chip_flash"]),
        build.dram_bytes - 1024 * float(used["dram"]),
    )
    assert sorted(differences) == [0, 0, len(stream.commands)]


@pytest.mark.parametrize(
    ("npu", "name"), [(U55, "Ours"), (U55, "Ethos_U85_Ours"), (U65, "Ethos_U55_Ours")]
)
def test_the_bus_is_the_npus_whatever_the_system_is_called(program_for, tmp_path, npu, name):
    arms = Target.ethos_u(npu)
    path = tmp_path / "board.ini"
    path.write_text(f"[System_Config.{name}]\ninherit=System_Config.{arms.backend.system_config}")
    renamed = Target.ethos_u(npu, config=path)
    assert program_for(renamed).npu[0].cycles == program_for(arms).npu[0].cycles


def test_a_memory_that_no_option_describes_has_velas_defaults(program_for, tmp_path):
    cycles, path = [], tmp_path / "board.ini"
    for extra in ("", "Sram_clock_scale=1\nOffChipFlash_clock_scale=1"):
        path.write_text(f"[System_Config.Ours]\naxi0_port=Sram\naxi1_port=OffChipFlash\n{extra}")
        cycles.append(program_for(Target.ethos_u(U55, config=path)).npu[0].cycles)
    assert cycles[0] == cycles[1]
