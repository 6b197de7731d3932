"""Writing results so that a failure leaves no partial file."""

import errno
import os
from collections.abc import Mapping
from pathlib import Path

from tosakit.runtime.staging import staging_folder


def write_whole(folder: Path, files: Mapping[str, bytes]) -> None:
    """No file takes its place until all of them have been written in full."""
    for name in files:
        if (folder / name).is_dir():
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), str(folder / name))
    folder.mkdir(parents=True, exist_ok=True)
    with staging_folder(folder, ".deploying-") as staging:
        for name, data in files.items():
            Path(staging, name).write_bytes(data)
        for name in files:
            os.replace(Path(staging, name), folder / name)


def write_file(path: str | os.PathLike[str], data: bytes) -> None:
    write_whole(Path(path).parent, {Path(path).name: data})
