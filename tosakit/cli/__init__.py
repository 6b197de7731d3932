"""The `tosakit` command. Only the commands that need torch import it, and only when they run."""

import os
import sys
import warnings
from inspect import cleandoc
from typing import Annotated

import typer

from tosakit.cli import compiling, inspecting, running
from tosakit.cli.terminal import say

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for command in (compiling.compile, running.run, inspecting.inspect, compiling.ops, compiling.demo):
    # A line of \b keeps the paragraph after it from being wrapped.
    app.command(help=cleandoc(command.__doc__ or "").replace("Examples:", "\b\nExamples:"))(command)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        say(f"tosakit {version('tosakit')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Compile PyTorch models to TOSA, and run and inspect the result.

    \b
    Examples:
      tosakit demo
      tosakit compile model.pt2 --target TOSA-1.0+INT --calibration data.npz -o out
      tosakit inspect out --html report.html
      tosakit run out x.npy -o y.npz
    """


def main(arguments: list[str] | None = None) -> None:
    try:
        # PyTorch warns of its own use of things that it has deprecated.
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            app(arguments, prog_name="tosakit")
    except Exception as error:
        if os.environ.get("TOSAKIT_TRACEBACK"):
            raise
        cause = str(error) or type(error).__name__
        if isinstance(error, OSError) and error.filename:
            cause = f"{error.filename}: {error.strerror}"
        say(f"error: {cause}", "red", stderr=True)
        sys.exit(1)
