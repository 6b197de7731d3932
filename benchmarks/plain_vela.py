"""Runs Vela's own command line on Arm's own configuration, as a witness for our figures."""

import csv
import subprocess
import sys
import tempfile
from pathlib import Path

from tosakit.backends.ethos_u.stream import Stream


def plain_vela(program):
    """Vela's summary and its commands, for a program's one delegate and its chosen schedule."""
    (build,), npu = program.npu, program.target.backend
    scheduling = ("--optimise", "--arena-cache-size", "--disable-")
    command = [
        *(sys.executable, "-m", "ethosu.vela", "model.tosa", "--config=Arm/vela.ini"),
        f"--accelerator-config={npu.accelerator}",
        f"--system-config={npu.system_config}",
        f"--memory-mode={npu.memory_mode}",
        *("--output-format=raw", "--output-dir=."),
        *(option for option in build.vela_arguments if option.startswith(scheduling)),
    ]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "model.tosa").write_bytes(build.tosa)
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
        (summary,) = csv.DictReader(next(folder.glob("*summary*.csv")).read_text().splitlines())
        return summary, Stream.from_npz((folder / "model_vela.npz").read_bytes())
