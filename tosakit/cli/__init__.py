"""The `tosakit` command. Only the commands that need torch import it, and only when they run."""

import atexit
import gc
import os
import sys
import warnings

import click

from tosakit.cli import compiling, deploying, inspecting, running
from tosakit.cli.terminal import say


@click.group(
    commands=[
        compiling.compile,
        running.run,
        compiling.evaluate,
        deploying.deploy,
        inspecting.inspect,
        compiling.ops,
        compiling.demo,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="tosakit", message="%(prog)s %(version)s")
def app() -> None:
    """Compile PyTorch models to TOSA, and run and inspect the result.

    \b
    Examples:
      tosakit demo
      tosakit compile model.pt2 --target TOSA-1.0+INT --calibration data.npz -o out
      tosakit inspect out --html report.html
      tosakit run out x.npy -o y.npz
    """


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    say(f"warning: {message}", "yellow", stderr=True)


def main(arguments: list[str] | None = None) -> None:
    # Otherwise Python spends the command's last moments collecting all of PyTorch's objects.
    atexit.register(gc.freeze)
    try:
        # PyTorch warns of its own use of things that it has deprecated.
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            warnings.showwarning = _show_warning
            app(arguments, prog_name="tosakit")
    except Exception as error:
        if os.environ.get("TOSAKIT_TRACEBACK"):
            raise
        cause = str(error) or type(error).__name__
        if isinstance(error, OSError) and error.filename:
            cause = f"{error.filename}: {error.strerror}"
        elif isinstance(error, LookupError | AssertionError | AttributeError):
            cause = f"unexpected {error!r}; set TOSAKIT_TRACEBACK=1 to see where"
        say(f"error: {cause}", "red", stderr=True)
        sys.exit(1)
