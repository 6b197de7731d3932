"""Runs Vela on TOSA bytes as they are, with none of the back end's checks or workarounds."""

import tempfile
from pathlib import Path

from tosakit.backends.ethos_u import EthosU, vela
from tosakit.backends.ethos_u.board import ARM_CONFIG
from tosakit.backends.ethos_u.stream import Stream


def compile_stream(tosa: bytes, npu: str, *options: str) -> Stream:
    """`npu` is a name such as `u55-128`. The options override the defaults."""
    device = EthosU.configured(f"ethos-{npu}")
    config = (vela.vela_folder() / "config_files" / ARM_CONFIG).read_text()
    arguments = [
        f"--accelerator-config={device.accelerator}",
        f"--system-config={device.system_config}",
        f"--memory-mode={device.memory_mode}",
        "--output-format=raw",
        *options,
    ]
    with tempfile.TemporaryDirectory() as folder:
        vela.run(Path(folder), tosa, config, arguments)
        return Stream.from_npz(Path(folder, "model_vela.npz").read_bytes())
