"""`tosakit deploy`."""

from pathlib import Path

import click

from tosakit.cli import options
from tosakit.cli.options import PATH
from tosakit.cli.terminal import say, working

_FORMATS = ("c", "tflite", "pte", "vgf")


@click.command()
@click.argument("folder", type=PATH)
@click.option("-o", "--output", type=PATH, required=True, help="The file, or for C the folder.")
@click.option(
    "-f",
    "--format",
    "form",
    type=click.Choice(_FORMATS, case_sensitive=False),
    help="The default is the output's extension.",
)
@click.option("--name", help="For C: the start of every identifier. The default is the folder's.")
@click.option("--variant", help="For .tflite and VGF, which hold one. The example is 'forward'.")
@options.imports
def deploy(
    folder: Path, output: Path, form: str | None, name: str | None, variant: str | None
) -> None:
    """Write a saved program as files that a device can load.

    \b
    Examples:
      tosakit deploy out -o model.pte
      tosakit deploy out --format c -o firmware --name keywords
    """
    if form is None and (form := output.suffix[1:].lower()) not in ("tflite", "pte", "vgf"):
        raise click.UsageError(f"give --format, as one of {', '.join(_FORMATS)}")
    if name is not None and form != "c":
        raise click.UsageError("--name is only for --format c")
    if variant is not None and form in ("c", "pte"):
        raise click.UsageError(f"--format {form} holds every variant, so it takes no --variant")
    from tosakit.program import load

    with working(f"Writing {output}"):
        given = [option for option in (name, variant) if option is not None]
        getattr(load(folder), f"to_{form}")(output, *given)
    say(f"wrote {output}", stderr=True)
