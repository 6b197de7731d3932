"""A board's own configuration, SRAM budgets and schedules."""

import re

import pytest
import torch
from torch import nn, randn

import tosakit
from tests.support import U55, U85
from tosakit import Target
from tosakit.backends.ethos_u import NpuWarning, VelaError, schedules

BOARD = """\
[System_Config.Ours]
core_clock=400e6
axi0_port=Sram
axi1_port=OffChipFlash
Sram_clock_scale=1.0
OffChipFlash_clock_scale=0.01
"""


def board_of(tmp_path, data, **options):
    path = tmp_path / "board.ini"
    path.write_bytes(data if isinstance(data, bytes) else data.encode())
    return Target.ethos_u(U55, config=path, **options).backend.board


@pytest.fixture(scope="module")
def build_for():
    torch.manual_seed(0)
    layers = nn.Conv2d(4, 48, 1), nn.Conv2d(48, 48, 3, padding=1, groups=48), nn.Conv2d(48, 4, 1)
    x = randn(1, 4, 40, 40)
    exported = torch.export.export(nn.Sequential(*layers).eval(), (x,))

    def build(name=U55, part=lambda program: program.npu[0], **options):
        target = Target.ethos_u(name, **options)
        return part(tosakit.compile(exported, target=target, calibration=[(x,)]))

    return build


def test_a_boards_file_is_used_and_a_saved_program_does_not_need_it(tmp_path):
    (path := tmp_path / "our board.ini").write_text(BOARD)
    layer, x = nn.Linear(128, 128).eval(), randn(1, 128)
    usual, ours = (
        tosakit.compile(layer, (x,), target, calibration=[(x,)])
        for target in (U55, Target.ethos_u(U55, config=path))
    )
    assert ours.npu[0].cycles > 5 * usual.npu[0].cycles
    ours.save(tmp_path / "out")
    path.unlink()
    assert tosakit.load(tmp_path / "out").target == ours.target
    assert "our board" not in (tmp_path / "out" / "manifest.json").read_text()


@pytest.mark.parametrize(
    "data",
    [
        BOARD.replace("\n", "\r\n").encode("utf-8-sig"),
        ("; 400 MHz \xb1 1%\n" + BOARD).encode("cp1252"),
        BOARD.replace("=", " = ").replace("0.01", "1e-2  ; slow"),
        BOARD.replace("\n", "\n  ").replace("OffChipFlash", "offchipflash"),
        BOARD.upper(),
        BOARD.replace("System_Config.Ours", " system_config . Ours "),
    ],
    ids=["windows", "code_page", "spaces_and_comments", "indented_lower_case", "caps", "title"],
)
def test_a_file_as_people_save_it(tmp_path, data):
    assert board_of(tmp_path, data) == board_of(tmp_path, BOARD)


def test_a_section_inherits_from_arms_or_from_a_later_one(tmp_path):
    text = (
        "[System_Config.A]\ninherit=System_Config.B\ncore_clock=1e6\n"
        "[System_Config.B]\ninherit=System_Config.Ethos_U55_Deep_Embedded\n"
    )
    system = board_of(tmp_path, text, system_config="A").system
    assert (float(system["core_clock"]), float(system["OffChipFlash_clock_scale"])) == (1e6, 0.0625)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("", "has no .System_Config"),
        (BOARD.encode("utf-16"), "save the .ini file as UTF-8"),
        (BOARD.replace("0.01", "0,01"), "offchipflash_clock_scale must be a number.*'0,01'"),
        (BOARD.replace("=Sram", "=TCM"), "axi0_port must be Sram or Dram"),
        (BOARD.replace("axi0_port=Sram\n", ""), "needs axi0_port"),
        (BOARD + "core_clock=1e6\n", "line 7.*already exists"),
        (BOARD + BOARD.replace("System", "system"), "section .System_Config.Ours. twice"),
        (BOARD + "inherit=System_Config.Ours\n", "inherits from itself"),
        (BOARD + BOARD.replace("Ours", "Theirs"), "choose one of Ours, Theirs"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, data, message):
    with pytest.raises(VelaError, match=message):
        board_of(tmp_path, data)


def test_a_misspelt_option_warns(tmp_path):
    with pytest.warns(NpuWarning, match="did you mean Sram_read_latency"):
        board_of(tmp_path, BOARD + "Sram_read_latncy=32\n")


def test_a_misspelt_section_warns(tmp_path):
    with pytest.warns(NpuWarning, match=r"\[Memory_Mod.Ours\] is ignored"):
        board_of(tmp_path, BOARD + "[Memory_Mod.Ours]\n")


def test_the_case_of_a_name_does_not_matter(tmp_path):
    text = "[System_Config.Ours]\ninherit=System_Config.Ethos_U55_Deep_Embedded\n"
    in_lower_case = board_of(tmp_path, text.lower(), system_config="OURS", memory_mode="sram_only")
    assert in_lower_case == board_of(tmp_path, text, memory_mode="Sram_Only")


def test_an_unknown_system_is_reported_with_the_known_ones(build_for):
    with pytest.raises(VelaError, match=r"My_Board.*Ethos_U55_Deep_Embedded"):
        build_for(system_config="My_Board")


def test_the_default_is_smaller_than_velas_and_about_as_fast(build_for, monkeypatch):
    ours = build_for()
    monkeypatch.setattr(schedules.Search, "try_smaller", lambda _: None)
    velas = build_for()
    assert ours.sram_bytes < velas.sram_bytes and ours.cycles <= 1.01 * velas.cycles


@pytest.mark.parametrize("mode", ["Shared_Sram", "Sram_Only"])
def test_a_budget_is_met_or_the_least_is_named(build_for, mode):
    with pytest.raises(VelaError, match="does not fit in 1,000 bytes") as caught:
        build_for(memory_mode=mode, sram_bytes=1000)
    least = int(re.search(r"sram_bytes=(\d+)", str(caught.value))[1])
    build = build_for(memory_mode=mode, sram_bytes=least)
    assert build.verified and build.sram_bytes <= least
    footprint = build_for(part=lambda program: program.footprint, memory_mode=mode, smallest=True)
    assert footprint.sram_bytes == least


def test_each_memory_mode_counts_every_byte_once(build_for):
    for mode, in_sram in ("Sram_Only", "all"), ("Dedicated_Sram", "cache"):
        build = build_for(U85, memory_mode=mode, sram_bytes=150_000)
        stream = build.stream
        sizes = {"cache": stream.fast_arena_bytes}
        sizes["all"] = len(stream.weights + stream.commands) + stream.arena_bytes + sizes["cache"]
        assert 0 < build.sram_bytes == sizes[in_sram] <= 150_000
        assert build.sram_bytes + build.flash_bytes + build.dram_bytes == sizes["all"]
    assert build_for(U85, memory_mode="Dedicated_Sram", smallest=True).sram_bytes < build.sram_bytes
