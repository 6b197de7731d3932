"""A header and a source file that run a program on Arm's Ethos-U driver, with no runtime."""

import os
from pathlib import Path

from tosakit.deploy import DeployError
from tosakit.deploy.c.bundle import FORM, Bundle
from tosakit.deploy.c.header import header
from tosakit.deploy.c.source import source
from tosakit.deploy.c.text import NOTICE, model_identifier
from tosakit.deploy.files import write_whole
from tosakit.deploy.methods import command_streams, methods_of, require_wholly_delegated, verified
from tosakit.deploy.plan import make_plan
from tosakit.runtime.contents import Contents


def write(program: Contents, folder: str | os.PathLike[str], name: str | None = None) -> None:
    folder, methods = Path(folder), methods_of(program)
    for method in methods.values():
        command_streams(method, FORM)  # A wrong target is the first thing to report.
    require_wholly_delegated(methods.values(), FORM)
    stem = model_identifier(Path(os.path.abspath(folder)).name if name is None else name)
    for path in (folder / f"{stem}.h", folder / f"{stem}.c"):
        if path.is_file() and not path.read_bytes().startswith(NOTICE.encode()):
            raise DeployError(f"deploying would overwrite '{path}', which tosakit did not write")
    bundle = Bundle.of(stem, make_plan(verified(methods), own_types=False))
    write_whole(
        folder, {f"{stem}.h": header(bundle).encode(), f"{stem}.c": source(bundle).encode()}
    )
