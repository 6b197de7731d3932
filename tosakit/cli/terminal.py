"""Output that is styled on a terminal and plain in a pipe.

Names come from users' files, so their control characters are escaped and no markup is read.
"""

import json
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from tosa_ref.ir.text import printable


def _console(stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)


def say(text: object = "", style: str = "", stderr: bool = False) -> None:
    """Print a text, keeping its line breaks. For a name from a file, use `line`."""
    lines = "\n".join(map(printable, str(text).split("\n")))
    _console(stderr).print(Text(lines, style))


def line(text: str, style: str = "") -> None:
    """Print a text on one line, escaping any line breaks in it."""
    say(printable(text), style)


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def table(
    rows: Iterable[Sequence[Any]], header: Sequence[str] = (), right: Sequence[int] = ()
) -> None:
    """Print rows without cutting or wrapping. `right` has the indices of right-aligned columns."""
    cells = [
        [printable(str(cell)) for cell in row] for row in ([header, *rows] if header else rows)
    ]
    widths = [max(map(cell_len, column)) for column in zip(*cells)]

    def padded(column: int, cell: str) -> str:
        gap = " " * (widths[column] - cell_len(cell))
        return gap + cell if column in right else cell + gap

    lines = ["  " + "  ".join(map(padded, range(len(row)), row)).rstrip() for row in cells]
    if header:
        say(lines.pop(0), "bold")
    if lines:
        say("\n".join(lines))


def working(doing: str) -> AbstractContextManager[object]:
    """Show a spinner while the block runs, if stderr is a terminal."""
    return _console(stderr=True).status(Text(printable(doing)))
