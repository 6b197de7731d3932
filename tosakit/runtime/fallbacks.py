"""The operators that run in PyTorch, and where in the model they are."""

from dataclasses import dataclass
from typing import NamedTuple


def place_text(file: str, line: int) -> str:
    return f"{file}:{line}" if file else ""


class Source(NamedTuple):
    module: str
    file: str
    line: int

    def __str__(self) -> str:
        place = place_text(self.file, self.line)
        return f"'{self.module}' ({place})" if self.module and place else self.module or place


@dataclass(frozen=True)
class Fallback:
    """An operator that runs in PyTorch."""

    op: str
    reason: str
    source: Source

    def __str__(self) -> str:
        return f"{self.op} {self.source}".rstrip() + f": {self.reason}"
