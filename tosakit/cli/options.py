"""The options that several commands share."""

import pkgutil
import sys
from pathlib import Path
from typing import Any

import click

# click does not check the path, so that a failure to open it is reported like any other error.
PATH = click.Path(path_type=Path, readable=False)
_IMPORTED = "tosakit.imported"


def imported() -> tuple[str, ...]:
    """The modules that --import named."""
    return tuple(click.get_current_context().meta[_IMPORTED])


def _import_modules(
    context: click.Context, option: click.Parameter, modules: tuple[str, ...]
) -> None:
    context.meta[_IMPORTED] = modules
    for module in modules:
        resolved(module)


def resolved(name: str) -> Any:
    """The module of this name, or what `module:name` names in it."""
    sys.path.append(".")  # An installed script does not look in the current folder.
    return pkgutil.resolve_name(name if ":" in name else f"{name}:")


target = click.option(
    "-t",
    "--target",
    default="TOSA-1.0+FP",
    metavar="TARGET",
    help="TOSA-1.0+FP (the default), TOSA-1.0+INT, ethos-u55-128, cortex-m55, ...",
)
html = click.option("--html", type=PATH, help="Also write a report, as one page.")
imports = click.option(
    "--import",
    multiple=True,
    metavar="MODULE",
    callback=_import_modules,
    expose_value=False,
    help="First import a module that defines custom operators or output classes.",
)
