"""Stores an operator's PyTorch origins in its location text, as JSON."""

import json
from pathlib import PureWindowsPath

from tosa_ref.ir.nodes import Origin

_FIELD_TYPES = [str, str, str, str, int]


def to_text(origins: tuple[Origin, ...]) -> str:
    # Only a file's name is kept, so that no model gives away its author's folders. The Windows
    # rules split at both kinds of slash.
    rows = [origin._replace(file=PureWindowsPath(origin.file).name) for origin in origins]
    return json.dumps({"origins": rows}, separators=(",", ":"))


def from_text(text: str) -> tuple[Origin, ...]:
    """Text that another tool wrote is kept whole, as the name of one origin."""
    if text in ("", "loc(unknown)"):
        return ()
    try:
        rows = json.loads(text)["origins"]
        if all([type(field) for field in row] == _FIELD_TYPES for row in rows):
            return tuple(Origin(*row) for row in rows)
    except (ValueError, TypeError, KeyError, RecursionError):
        pass
    return (Origin(text),)
