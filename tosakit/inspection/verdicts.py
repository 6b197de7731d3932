"""Keeps the operators' verdicts between runs, since finding them means importing all of PyTorch."""

import hashlib
import json
from contextlib import suppress
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from platformdirs import user_cache_path

from tosakit.backends import Target

_PACKAGES = ("tosa_ref", "lowering", "quantizer", "partitioner", "tosakit")


class Support(NamedTuple):
    operator: str
    route: str
    verdict: str
    reason: str


def support(target: Target, containing: str = "", cached: bool = True) -> list[Support]:
    """A row for each operator whose name contains the text."""
    path = user_cache_path("tosakit") / f"operators-{_digest(str(target).encode())}.json"
    code = _code_digest()
    if cached:
        with suppress(OSError, ValueError, TypeError, KeyError):
            rows = [Support(*row) for row in json.loads(path.read_bytes())[code]]
            return [row for row in rows if containing.lower() in row.operator.lower()]
    from tosakit.inspection.operators import tried

    rows = tried(target, containing)
    if cached and not containing:
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps({code: rows}))
    return rows


def _code_digest() -> str:
    """Changes with any line of the compiler, and with PyTorch's version."""
    specs = (find_spec(package) for package in _PACKAGES)
    folders = [Path(spec.origin).parent for spec in specs if spec and spec.origin]
    sources = (path.read_bytes() for folder in folders for path in sorted(folder.rglob("*.py")))
    return _digest(b"".join([version("torch").encode(), *sources]))


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
