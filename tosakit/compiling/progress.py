"""Shows what a long compile is doing, if there is a terminal."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from tosa_ref.forking import delays_forks


@delays_forks  # Rich imports modules as it goes, and a child would find one half imported.
def _bar() -> Progress:
    console = Console(stderr=True)
    columns = SpinnerColumn(), TextColumn("{task.description}"), TimeElapsedColumn()
    return Progress(*columns, console=console, transient=True, disable=not console.is_terminal)


@contextmanager
def showing(activity: str) -> Iterator[None]:
    with _bar() as bar:
        bar.add_task(activity)
        yield
