"""C that runs a program with no runtime, and the files that build it into firmware."""

import os
from collections.abc import Sequence
from pathlib import Path

from tosakit.deploy import DeployError
from tosakit.deploy.c.build_files import cmake_file, linker_fragment
from tosakit.deploy.c.bundle import Bundle
from tosakit.deploy.c.footprint import Footprint
from tosakit.deploy.c.header import header
from tosakit.deploy.c.source import source
from tosakit.deploy.c.text import NOTICE_TEXT, model_identifier
from tosakit.deploy.files import write_whole
from tosakit.deploy.methods import methods_of, verified
from tosakit.runtime.contents import Contents


def write(
    program: Contents,
    folder: str | os.PathLike[str],
    name: str | None = None,
    output_names: Sequence[str] = (),
) -> Footprint:
    """Without `output_names`, the outputs are numbered."""
    folder = Path(folder)
    stem = model_identifier(Path(os.path.abspath(folder)).name if name is None else name)
    bundle = Bundle.of(stem, verified(methods_of(program)), output_names)
    writers = {"h": header, "c": source, "cmake": cmake_file, "ld": linker_fragment}
    files = {f"{stem}.{suffix}": writer(bundle).encode() for suffix, writer in writers.items()}
    if bundle.weights:
        files[bundle.weights_file] = bundle.weights
    for file in files:
        # The binary weights cannot hold the notice, so the header beside them is checked instead.
        witness = f"{stem}.h" if file == bundle.weights_file else file
        if (folder / file).is_file() and not _is_generated(folder / witness):
            raise DeployError(
                f"deploying would overwrite '{folder / file}', which tosakit did not write"
            )
    write_whole(folder, files)
    return Footprint.of(bundle)


def _is_generated(path: Path) -> bool:
    return path.is_file() and NOTICE_TEXT.encode() in path.read_bytes().partition(b"\n")[0]
