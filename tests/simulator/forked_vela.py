"""Runs Vela on TOSA bytes as they are, with none of the back end's checks or workarounds."""

import multiprocessing
import os
import tempfile
from pathlib import Path

from ethosu.vela import vela

from tosakit.backends.ethos_u.stream import Stream

_SYSTEMS = {
    "u55": "Ethos_U55_High_End_Embedded",
    "u65": "Ethos_U65_High_End",
    "u85": "Ethos_U85_SYS_DRAM_Mid",
}
_SECONDS = 120


class Refused(Exception):
    """Vela gave no stream. The message is the end of what it printed."""


def compile_stream(tosa: bytes, npu: str, *options: str) -> Stream:
    """`npu` is a name such as `u55-128`. Later options override the defaults."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "model.tosa").write_bytes(tosa)
        arguments = [
            "model.tosa",
            f"--accelerator-config=ethos-{npu}",
            "--config=Arm/vela.ini",
            f"--system-config={_SYSTEMS[npu[:3]]}",
            "--memory-mode=Shared_Sram",
            "--output-format=raw",
            "--output-dir=.",
            *options,
        ]
        # Vela aborts on some files, and a fork spares us the time that it takes to import.
        child = multiprocessing.get_context("fork").Process(target=_run, args=(folder, arguments))
        child.start()
        child.join(_SECONDS)
        child.kill()
        outputs = list(Path(folder).glob("*.npz"))
        if child.exitcode != 0 or len(outputs) != 1:
            raise Refused(Path(folder, "log").read_text(errors="replace")[-2000:])
        return Stream.from_npz(outputs[0].read_bytes())


def _run(folder: str, arguments: list[str]) -> None:
    os.chdir(folder)
    with open("log", "w") as log:
        for descriptor in (1, 2):
            os.dup2(log.fileno(), descriptor)
        raise SystemExit(vela.main(arguments))
