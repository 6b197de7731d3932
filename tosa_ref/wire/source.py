"""Opens a path or a buffer, and says what it holds if that is not a TOSA file."""

import mmap
import os
import re
import stat
from typing import TypeAlias

from tosa_ref.errors import TosaError
from tosa_ref.ir.dtypes import Array
from tosa_ref.wire.schema import IDENTIFIER

Source: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview | Array

# A smaller file is read into memory, so that it may be overwritten while its model is in use.
_MIN_MAPPED_BYTES = 8 << 20
# Windows lets nobody replace or delete a file while it is mapped.
_MAPS_FILES = os.name != "nt"
# Patterns for the first bytes of files that are often mistaken for TOSA.
_OTHER_FORMATS = {
    rb"....ET\d\d": "an ExecuTorch program (.pte)",
    rb"....TFL3": "a TensorFlow Lite model (.tflite)",
    rb"PK\x03\x04": "a zip archive, such as a PyTorch .pt2 file, which must be compiled first",
    rb"ML\xefR": "MLIR bytecode, which tosa-translate can serialize",
    rb'\s*[{\[]\s*["\w{\]}]': "JSON, which flatc can convert if it follows TOSA's schema",
    rb'\s*(//|#\w|"?(builtin\.)?module|"?func\.func)': "MLIR text, for tosa-translate",
    rb"version https://git-lfs": "a Git LFS pointer",
}


def tosa_bytes(source: Source) -> memoryview:
    data = memoryview(_read_or_map(source) if isinstance(source, str | os.PathLike) else source)  # type: ignore[arg-type]
    if not data.nbytes:
        raise TosaError("the file is empty: expected a TOSA flatbuffer (.tosa)")
    data = data.cast("B") if data.c_contiguous else memoryview(data.tobytes())
    if data[4:8] != IDENTIFIER:
        start = data[:256].tobytes()
        guesses = (
            what for pattern, what in _OTHER_FORMATS.items() if re.match(pattern, start, re.S)
        )
        found = next((f"looks like {what}" for what in guesses), "lacks the identifier 'TOSA'")
        raise TosaError(f"the file {found}: expected a TOSA flatbuffer (.tosa)")
    return data.toreadonly()


def _read_or_map(path: str | os.PathLike[str]) -> bytes | mmap.mmap:
    try:
        with open(path, "rb") as file:
            status = os.fstat(file.fileno())
            if _MAPS_FILES and stat.S_ISREG(status.st_mode) and status.st_size >= _MIN_MAPPED_BYTES:
                return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            return file.read()
    except OSError as error:
        raise TosaError(f"cannot read {os.fspath(path)!r}: {error.strerror}") from error
