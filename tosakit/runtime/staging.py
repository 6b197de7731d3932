"""A place to write files in full before they are moved to where they belong. Needs no torch."""

import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def staging_folder(parent: Path, prefix: str) -> Iterator[Path]:
    """A new folder inside `parent`, which is removed afterwards.

    `tempfile` would make it private, and on Windows a file stays private when it is moved out.
    """
    folder = parent / f"{prefix}{secrets.token_hex(6)}"
    folder.mkdir()
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
