"""`tosakit deploy`."""

from pathlib import Path

import click

from tosakit.cli import options
from tosakit.cli.options import PATH
from tosakit.cli.terminal import say, table, working
from tosakit.deploy import MemoryUse

_FORMATS = ("c", "tflite", "pte", "vgf")


@click.command()
@click.argument("path", type=PATH)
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
    path: Path, output: Path, form: str | None, name: str | None, variant: str | None
) -> None:
    """Write a saved program as files that a device can load, and say what memory they take.

    PATH is the program's folder, or for C it may be a single .tosa file.

    \b
    Examples:
      tosakit deploy out -o model.pte
      tosakit deploy out --format c -o firmware --name keywords
      tosakit deploy model.tosa --format c -o firmware
    """
    if form is None and output.suffix[1:].lower() not in ("tflite", "pte", "vgf"):
        raise click.UsageError(f"give --format, as one of {', '.join(_FORMATS)}")
    form = form or output.suffix[1:].lower()
    if name is not None and form != "c":
        raise click.UsageError("--name is only for --format c")
    if variant is not None and form in ("c", "pte"):
        raise click.UsageError(f"--format {form} holds every variant, so it takes no --variant")
    if path.is_file() and form != "c":
        raise click.UsageError(f"--format {form} needs a saved program's folder, not a file")
    with working(f"Writing {output}"):
        memory = _write(path, output, form, name, variant)
    say(f"wrote {output}", stderr=True)
    table(((what, f"{size:,} bytes", parts) for what, size, parts in memory if size), right=(1,))


def _write(
    path: Path, output: Path, form: str, name: str | None, variant: str | None
) -> list[MemoryUse]:
    """Returns the memory that the files take on the device."""
    from tosakit.deploy import c, pte, tflite, vgf
    from tosakit.deploy.bare_file import contents_of_file
    from tosakit.program import load

    if path.is_file():
        contents = contents_of_file(path)
        names = [port.name for port in contents.delegates[0].outputs]
        return c.write(contents, output, name, names).rows()
    contents = load(path).contents
    if form == "c":
        return c.write(contents, output, name).rows()
    if form == "pte":
        memory = pte.write(contents, output)
    elif form == "tflite":
        memory = tflite.write(contents, output, variant)
    else:
        vgf.write(contents, output, variant)
        memory = iter(())
    return [MemoryUse("file", output.stat().st_size), *memory]
