"""Compiles a delegate for an Ethos-U with Arm's Vela."""

import csv
import importlib.util
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from tosakit.backends.backend import BuildError


class VelaError(BuildError):
    """Vela is missing, or refused a file."""


@dataclass(frozen=True)
class NpuBuild:
    """What Vela made of one delegate, with its estimates for one inference."""

    cycles: int
    sram_bytes: int
    flash_bytes: int
    dram_bytes: int
    command_stream: bytes = field(repr=False)
    """Vela's raw output: an .npz of commands, weights and port layouts."""

    def __str__(self) -> str:
        memories = {"SRAM": self.sram_bytes, "flash": self.flash_bytes, "DRAM": self.dram_bytes}
        sizes = (f"{size / 1024:,.1f} KiB {name}" for name, size in memories.items())
        return "Vela: " + ", ".join([f"{self.cycles:,} cycles", *sizes])

    def pack(self, stem: str) -> tuple[dict[str, Any], dict[str, bytes]]:
        figures, file = asdict(self), f"{stem}.vela.npz"
        stream = figures.pop("command_stream")
        return {"vela": {"file": file, "figures": figures}}, {file: stream}

    @classmethod
    def unpack(cls, entry: Mapping[str, Any], files: Mapping[str, bytes]) -> Self:
        return cls(**entry["vela"]["figures"], command_stream=files[entry["vela"]["file"]])


def require_vela() -> None:
    if importlib.util.find_spec("ethosu") is None:
        raise VelaError("Ethos-U targets need Vela: install the 'ethos-u' extra, tosakit[ethos-u]")


def build(tosa: bytes, accelerator: str, system_config: str, memory_mode: str) -> NpuBuild:
    require_vela()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "model.tosa").write_bytes(tosa)
        options = {
            "accelerator-config": accelerator,
            "config": "Arm/vela.ini",
            "system-config": system_config,
            "memory-mode": memory_mode,
            "output-format": "raw",
            "output-dir": ".",
        }
        # In a process of its own, because it prints, and aborts on some errors.
        command = [sys.executable, "-m", "ethosu.vela", "model.tosa"]
        command += [f"--{name}={value}" for name, value in options.items()]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
        streams, summaries = (list(Path(folder).glob(name)) for name in ("*.npz", "*summary*.csv"))
        if done.returncode or not streams or not summaries:
            log = (done.stdout + done.stderr).strip()[-2000:]
            raise VelaError(f"Vela failed for {accelerator} (exit {done.returncode}):\n{log}")
        figures = next(csv.DictReader(summaries[0].read_text().splitlines()))
        sizes = (
            float(figures[f"{name}_memory_used"]) for name in ("sram", "off_chip_flash", "dram")
        )
        sram, flash, dram = (round(size * 1024) for size in sizes)
        cycles = round(float(figures["cycles_total"]))
        return NpuBuild(cycles, sram, flash, dram, streams[0].read_bytes())
