"""`tosakit compile`, `ops` and `demo`: the commands that need the compiler."""

import logging
import os
import pickle
import re
import zipfile
from collections import Counter
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import asdict
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import click

import tosakit
from tosakit.backends import Target
from tosakit.cli import options
from tosakit.cli.arrays import ARRAY_SUFFIXES, write_file
from tosakit.cli.inspecting import show_errors
from tosakit.cli.options import PATH
from tosakit.cli.terminal import print_json, say, table, working
from tosakit.inspection.program import accuracy_json
from tosakit.inspection.verdicts import support

if TYPE_CHECKING:
    from torch.export import ExportedProgram

# Each word of --precision, and the field of `Precision` that it sets. Only weights have 4 bits.
_PRECISION_WORDS: dict[str, tuple[str, Any]] = {
    "8": ("bits", 8),
    "16": ("bits", 16),
    "float": ("bits", "float"),
    "4": ("weight_bits", 4),
    **{f"w{bits}": ("weight_bits", bits) for bits in range(3, 9)},
    "per-tensor": ("per_channel", False),
}


class _CompileCommand(click.Command):
    """Lets one -c take all the files that a shell makes of data/*.npy."""

    def parse_args(self, context: click.Context, arguments: list[str]) -> list[str]:
        spelled: list[str] = []
        for argument in arguments:
            follows_data = len(spelled) > 1 and spelled[-2] in ("-c", "--calibration")
            is_folder = any(map(os.path.isdir, (argument, argument.partition("=")[2])))
            is_data = is_folder or argument.lower().endswith(ARRAY_SUFFIXES)
            spelled += ["-c"] * (follows_data and is_data and argument[0] != "-") + [argument]
        return super().parse_args(context, spelled)


@click.command(cls=_CompileCommand)
@click.argument("model", type=PATH)
@click.option("-o", "--output", type=PATH, required=True, help="The folder to save in.")
@options.target
@click.option(
    "-c",
    "--calibration",
    multiple=True,
    metavar="DATA",
    help="Samples: .npz or .npy files, or folders of them.",
)
@click.option("--shape", metavar="SHAPES", help="Fix a dynamic export's inputs, as in 1x32,32.")
@click.option("--variant", multiple=True, metavar="NAME=SHAPES", help="Compile for these too.")
@click.option("--keep-on-host", multiple=True, metavar="NAME", help="Leave this in PyTorch.")
@click.option(
    "--precision", multiple=True, metavar="NAME=BITS", help="8, 16, float, or w3 to w8 for weights."
)
@click.option(
    "--min-sqnr", default="auto", metavar="DB", help="Fail below this accuracy; or auto, or none."
)
@click.option("--validate", metavar="MODULE:FUNCTION", help="Your own score of a model.")
@click.option("--max-drop", type=float, help="Fail if that score falls by more than this.")
@click.option("--whole", is_flag=True, help="Fail rather than leave anything in PyTorch.")
@click.option("--nhwc", is_flag=True, help="Make the file's 4-D ports channels-last.")
@click.option("--integer-io", is_flag=True, help="Take and give the ports' integers.")
@click.option("--port-scale", multiple=True, metavar="PORT=SCALE,ZERO", help="Fix this port.")
@click.option("--system-config", help="The system around an Ethos-U.")
@click.option("--memory-mode", help="An Ethos-U's memory mode.")
@click.option("--config", metavar="FILE", help="An Ethos-U board's own .ini file.")
@click.option("--sram-bytes", type=int, metavar="N", help="The most SRAM that the program may use.")
@click.option("--flash-bytes", type=int, metavar="N", help="The most flash that it may use.")
@click.option("--smallest", is_flag=True, help="Use the least SRAM, at any cost in cycles.")
@click.option("--no-errors", is_flag=True, help="Do not measure each quantized layer's error.")
@options.html
@options.imports
def compile(
    model: Path,
    output: Path,
    target: str,
    calibration: tuple[str, ...],
    shape: str | None,
    variant: tuple[str, ...],
    keep_on_host: tuple[str, ...],
    precision: tuple[str, ...],
    min_sqnr: str,
    validate: str | None,
    max_drop: float | None,
    whole: bool,
    nhwc: bool,
    integer_io: bool,
    port_scale: tuple[str, ...],
    system_config: str | None,
    memory_mode: str | None,
    config: str | None,
    sram_bytes: int | None,
    flash_bytes: int | None,
    smallest: bool,
    no_errors: bool,
    html: Path | None,
) -> None:
    """Compile an exported model, and save the program.

    MODEL is a .pt2 file from torch.export.save. A NAME is a module's path, such as layer1.0, or an
    operator, such as aten.sigmoid. SHAPES has a shape for each input, or is an .npz file of
    inputs. -c, --variant, --keep-on-host and --precision may be repeated.

    \b
    Examples:
      tosakit compile model.pt2 -o out
      tosakit compile dynamic.pt2 -o out --shape 1x64 --variant long=1x256
      tosakit compile model.pt2 -t TOSA-1.0+INT -c data.npz -o out --html report.html
      tosakit compile model.pt2 -t ethos-u55-128 -c samples/ -o out --precision fc=16
    """
    settings = {
        "system_config": system_config,
        "memory_mode": memory_mode,
        "config": config,
        "sram_bytes": sram_bytes,
        "flash_bytes": flash_bytes,
        "smallest": smallest or None,
    }
    chosen = Target.parse(
        target, **{k: value for k, value in settings.items() if value is not None}
    )
    port_scales = dict(map(_port_scale, port_scale))
    precisions = dict(map(_precision, precision))
    least_sqnr, scorer = _min_sqnr(min_sqnr), _validate(validate)
    with working(f"Loading {model}"):
        exported = _load(model)
        from tosakit.cli.examples import Examples

        examples = Examples(exported)
        inputs = examples.saved if shape is None else examples.described(shape)
        others = {name: examples.described(text) for name, text in _variants(variant).items()}
        shapes = [list(tensors.values()) for tensors in (inputs, *others.values())]
        batches = examples.batches(calibration, shapes) if calibration else None
        args, kwargs = (None, None) if shape is None else examples.call(inputs)
    # Calibration shows a progress bar of its own.
    with nullcontext() if batches else working(f"Compiling for {chosen}"):
        try:
            program = tosakit.compile(
                exported,
                args,
                target=chosen,
                example_kwargs=kwargs,
                variants={name: examples.call(tensors) for name, tensors in others.items()},
                calibration=batches,
                keep_on_host=keep_on_host,
                whole=whole,
                precision=precisions,
                integer_io=integer_io,
                nhwc_io=nhwc,
                port_scales=port_scales,
                min_sqnr=least_sqnr,
                validate=scorer,
                max_drop=max_drop,
            )
        except tosakit.AccuracyError as error:
            raise ValueError(_with_command_line_options(str(error))) from error
        except tosakit.CalibrationError as error:
            if batches is not None:
                raise
            raise ValueError(
                f"{chosen} needs calibration data: add --calibration data.npz"
            ) from error
    with working("Saving"):
        program.save(output, errors=not no_errors)
    say(program)
    show_errors([asdict(layer) for layer in program.errors or ()])
    say(f"wrote {output}", stderr=True)
    _write_page(program, html)


def _variants(arguments: Sequence[str]) -> dict[str, str]:
    variants: dict[str, str] = {}
    for name, equals, shapes in (argument.partition("=") for argument in arguments):
        if not name or not equals:
            raise ValueError(f"--variant takes NAME=SHAPES, as in long=1x256, not {name!r}")
        if name in variants:
            raise ValueError(f"variant {name!r} is given twice")
        variants[name] = shapes
    return variants


def _precision(argument: str) -> tuple[str, "tosakit.Precision"]:
    name, equals, text = argument.rpartition("=")
    words = [_PRECISION_WORDS.get(word.strip().lower()) for word in text.split(",")]
    fields = dict(word for word in words if word)
    if not equals or len(fields) != len(words):
        raise ValueError(
            "--precision takes NAME=8, NAME=16 or NAME=float for activations, NAME=w3 to w8 for "
            f"weights, NAME=per-tensor, or several as in NAME=8,w4; not {argument!r}"
        )
    return name, tosakit.Precision(**fields)


def _min_sqnr(argument: str) -> Any:
    try:
        words = {"auto": "auto", "none": None}
        return words[argument.lower()] if argument.lower() in words else float(argument)
    except ValueError:
        raise ValueError(f"--min-sqnr takes decibels, auto or none, not {argument!r}") from None


def _validate(argument: str | None) -> Any:
    try:
        return None if argument is None else options.resolved(argument)
    except (AttributeError, ImportError, ValueError) as error:
        raise ValueError(f"--validate takes MODULE:FUNCTION, and {error}") from error


def _with_command_line_options(advice: str) -> str:
    advice = advice.replace(", or take the error's `program`", "")
    advice = advice.replace("pass max_drop=None", "leave out --max-drop")
    advice = re.sub(r'precision=\{name: "?(\w+)"?\}', r"--precision NAME=\1", advice)
    return advice.replace("min_sqnr=None", "--min-sqnr none")


def _port_scale(argument: str) -> tuple[str, tuple[float, int, int]]:
    name, _, numbers = argument.partition("=")
    try:
        scale, zero_point, *bits = numbers.split(",", 2)
        return name, (float(Fraction(scale)), int(zero_point), int(bits[0]) if bits else 8)
    except (ValueError, ZeroDivisionError):
        raise ValueError(
            f"--port-scale takes PORT=SCALE,ZERO_POINT, such as x=1/255,-128, not {argument!r}"
        ) from None


def _check_is_exported(path: Path, file: BinaryIO) -> None:
    """Name what PyTorch's other ways of saving wrote, which torch.export.load calls corrupted."""
    is_pickle = file.read(1) == pickle.PROTO
    try:
        # PyTorch puts all the members of an archive in one folder.
        members = {name.split("/", 1)[-1] for name in zipfile.ZipFile(file).namelist()}
    except zipfile.BadZipFile:
        members = set()
    if "constants.pkl" in members:
        found = "holds TorchScript, from torch.jit.save"
    elif "data.pkl" in members or is_pickle:
        found = "holds weights or a pickled module, as torch.save writes"
    elif members.isdisjoint({"archive_format", "serialized_exported_program.json"}):
        found = "is not a whole .pt2 file"
    else:
        return
    raise ValueError(
        f"'{path}' {found}. Export the model in Python: "
        "torch.export.save(torch.export.export(model, example), 'model.pt2')"
    )


def _load(path: Path) -> "ExportedProgram":
    with path.open("rb") as file:
        _check_is_exported(path, file)
        import torch

        import lowering.ops  # noqa: F401  (registers the operators of quantized models)

        # On failure, torch logs the cause with a traceback, and raises an error that lacks it.
        log, causes = logging.getLogger("torch.export"), []

        def withhold(record: logging.LogRecord) -> bool:
            if record.exc_info:
                causes.append(record.exc_info[1])
            return not record.exc_info

        log.addFilter(withhold)
        try:
            file.seek(0)
            return torch.export.load(file)
        except RuntimeError as error:
            raise ValueError(
                f"cannot load '{path}': {causes[0] if causes else error}\n"
                "It must come from torch.export.save. If it uses custom operators or output "
                "classes, name their module, as in --import transformers.modeling_outputs"
            ) from error
        finally:
            log.removeFilter(withhold)


def _write_page(program: "tosakit.Program", path: Path | None) -> None:
    if path:
        with working("Writing the report"):
            write_file(path, program.html().encode())
        say(f"wrote {path}", stderr=True)


@click.command()
@click.argument("folder", type=PATH)
@click.argument("model", type=PATH)
@click.argument("data", nargs=-1, required=True)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@options.imports
def evaluate(folder: Path, model: Path, data: tuple[str, ...], as_json: bool) -> None:
    """Compare a saved program with its float model, on your own data.

    MODEL is the .pt2 file that the program was compiled from. DATA are .npz or .npy files, or
    folders of them, as for --calibration.

    \b
    Examples:
      tosakit evaluate out model.pt2 test_images.npz
      tosakit evaluate out model.pt2 samples/ --json
    """
    with working(f"Loading {model}"):
        exported, program = _load(model), tosakit.load(folder)
        from tosakit.cli.examples import Examples

        shapes = [member.signature.tensors for member in (program, *program.variants.values())]
        examples = Examples(exported)
        if list(examples.saved) != (names := [spec.name for spec in shapes[0]]):
            raise ValueError(
                f"'{folder}' was not compiled from '{model}': "
                f"it takes {names}, and the model {list(examples.saved)}"
            )
        batches = examples.batches(data, shapes)
    accuracy = program.evaluate(exported, batches)
    if as_json:
        print_json(accuracy_json(accuracy))
    else:
        say(accuracy)


@click.command()
@click.argument("containing", default="")
@options.target
@click.option("--markdown", is_flag=True, help="Print the manual's page, for the main targets.")
@options.imports
def ops(containing: str, target: str, markdown: bool) -> None:
    """List the PyTorch operators that a target takes.

    Each verdict comes from lowering one small call. Other shapes and arguments may fare otherwise.

    \b
    Examples:
      tosakit ops --target TOSA-1.0+INT
      tosakit ops pool --target ethos-u55-128
    """
    chosen = Target.parse(target)
    # Some of the operators that are tried log that they are in beta.
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    if markdown:
        from tosakit.inspection.operators import manual_page

        say(manual_page())
        return
    with working("Trying each operator"):
        # An imported module may add lowerings, which the cache knows nothing of.
        found = support(chosen, containing, cached=not options.imported())
    if not found:
        raise ValueError(f"no listed operator has {containing!r} in its name")
    table(found, ("operator", "route", "delegated", "reason"))
    counts = Counter(row.verdict for row in found)
    say(f"\n{chosen}: " + ", ".join(f"{count} {word}" for word, count in counts.most_common()))


@click.command()
@click.option("-o", "--output", type=PATH, default="demo.tosa", help="Where to leave the file.")
@options.html
def demo(output: Path, html: Path | None) -> None:
    """Compare a small built-in network in float and int8.

    \b
    Examples:
      tosakit demo
      tosakit demo --html report.html
    """
    with working("Training a small network to tell which way stripes run"):
        import torch

        from tosakit.demo import DIRECTIONS, stripes, trained_network

        torch.manual_seed(0)
        network = trained_network()
        calibration = [(picture,) for picture in stripes(64)[0].split(1)]
        pictures, labels = stripes(200)
    with working("Compiling it to int8"):
        program = tosakit.compile(network, calibration[0], "TOSA-1.0+INT", calibration=calibration)
        exact, quantized = network(pictures), torch.cat(list(map(program, pictures.split(1))))
    say(program)
    say("\nThe network tells which way stripes run. Its scores for one new picture:")
    scores = zip(DIRECTIONS, exact[0], quantized[0])
    table([(name, f"{a:.3f}", f"{b:.3f}") for name, a, b in scores], ("", "float", "int8"), (1, 2))
    right = [int((result.argmax(1) == labels).sum()) for result in (exact, quantized)]
    sqnr = 10 * torch.log10(exact.square().sum() / (exact - quantized).square().sum())
    say(f"\nOf {len(labels)} new pictures, float gets {right[0]} right and int8 {right[1]}.")
    say(f"The SQNR of int8 against float is {sqnr:.1f} dB.")
    write_file(output, program.delegates[0].tosa)
    say(f"\nwrote {output}; next, try: tosakit inspect {output} --list")
    _write_page(program, html)
