"""Arrays in NumPy's files, matched to a model's inputs."""

import io
import math
import re
import zipfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import cycle
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import numpy as np

from tosa_ref import Array, Graph, Node, Shape

ARRAY_SUFFIXES = (".npy", ".npz")
_ZIP_PREFIX = b"PK"
# numpy.savez calls the arrays that it is given by position arr_0, arr_1 and so on.
_UNNAMED_PREFIX = "arr_"
_Choice = TypeVar("_Choice")
_Result = TypeVar("_Result")


def read_inputs(arguments: Sequence[str], names: Sequence[str]) -> list[dict[str, Array]]:
    """Sets of an array for each name, from arguments such as `x.npy`, `mask=m.npy`, `all.npz` or
    a folder of such files. The nth array of each input goes into the nth set."""
    columns: dict[str, list[Array]] = {name: [] for name in names}
    takes = f"the model takes {', '.join(map(repr, names)) or 'no inputs'}"
    # Each of these goes to the next input that has no name given: one array, or a folder's.
    unnamed: list[list[Array]] = []
    for argument in arguments:
        name, equals, path = argument.partition("=")
        if not equals or Path(argument).exists():
            name, path = "", argument
        in_folder: list[Array] = []
        is_folder = Path(path).is_dir()
        for file in _files_in(Path(path)) if is_folder else [path]:
            arrays = _load(file)
            if name and len(arrays) != 1:
                raise ValueError(f"{argument!r} names one input, but has {len(arrays)} arrays")
            if all(wanted in arrays for wanted in names) and not name:
                # A file that names every input may hold more, such as labels.
                arrays = {wanted: arrays[wanted] for wanted in names} or arrays
            for key, array in arrays.items():
                # The name of an only array, for an only input, does not matter.
                owner = name or (names[0] if len(arrays) == len(names) == 1 else key)
                if owner in columns:
                    columns[owner].append(array)
                elif name or not key.startswith(_UNNAMED_PREFIX):
                    raise ValueError(f"there is no input {owner!r}: {takes}")
                elif is_folder and len(arrays) == 1:
                    in_folder.append(array)
                elif len(arrays) > len(names):
                    raise ValueError(f"{len(arrays)} arrays were given in {file!r}, but {takes}")
                else:
                    unnamed.append([array])
        unnamed += [in_folder] if in_folder else []

    unfilled = [name for name in names if not columns[name]]
    if missing := unfilled[len(unnamed) :]:
        raise ValueError(f"input {missing[0]!r} is missing: {takes}")
    if unnamed and (not unfilled or len(unnamed) % len(unfilled)):
        given = sum(map(len, [*unnamed, *columns.values()]))
        raise ValueError(f"{given} arrays were given, but {takes}")
    for name, group in zip(cycle(unfilled), unnamed):
        columns[name] += group
    if len({len(column) for column in columns.values()}) > 1:
        fewest, *_, most = sorted(names, key=lambda name: len(columns[name]))
        often, rarely = (_times(len(columns[name])) for name in (most, fewest))
        raise ValueError(f"input {most!r} is given {often}, but {fewest!r} {rarely}")
    return [dict(zip(names, row)) for row in zip(*columns.values())] or [{}]


def _times(count: int) -> str:
    return {1: "once", 2: "twice"}.get(count, f"{count} times")


def _files_in(folder: Path) -> list[str]:
    """A folder's arrays in the order of their names, in which 2.npy comes before 10.npy."""
    files = [
        str(path)
        for path in folder.iterdir()
        if path.suffix.lower() in ARRAY_SUFFIXES and not path.name.startswith(".")
    ]
    if not files:
        raise ValueError(
            f"the folder '{folder}' has no .npy or .npz file: write them with numpy.save"
        )
    return sorted(files, key=lambda file: (re.sub(r"\d+", lambda n: n[0].zfill(20), file), file))


def _load(path: str) -> dict[str, Array]:
    with open(path, "rb") as file:
        if not file.peek().startswith((np.lib.format.MAGIC_PREFIX, _ZIP_PREFIX)):
            raise ValueError(f"{path!r} is not a .npy or .npz file: write it with numpy.save")
        try:
            arrays = _read_whole(file)
        # Damage can raise nearly anything, from zipfile, a decompressor or Python's own parser.
        except Exception as error:
            cause = str(error) or type(error).__name__
            raise ValueError(f"cannot read {path!r} as arrays of numbers: {cause}") from None
    if not all(isinstance(a, np.ndarray) and a.dtype.kind in "biufc" for a in arrays.values()):
        raise ValueError(f"{path!r} holds something other than arrays of numbers")
    return {k: np.asarray(a, a.dtype.newbyteorder("="), order="C") for k, a in arrays.items()}


def _read_whole(file: BinaryIO) -> dict[str, Array]:
    """NumPy reads only as far as a header says, so a damaged header could give wrong values."""
    loaded = np.load(file, allow_pickle=False)
    if isinstance(loaded, np.ndarray):
        if file.read(1):
            raise ValueError("it is damaged, or holds several arrays; use numpy.savez for several")
        return {f"{_UNNAMED_PREFIX}0": loaded}
    if damaged := loaded.zip.testzip():
        raise ValueError(f"its member {damaged!r} is damaged")
    return dict(loaded)


def samples(arrays: Mapping[str, Array], shapes: Sequence[Shape]) -> list[tuple[Array, ...]]:
    """Split arrays into tuples of inputs that have the given shapes.

    For an input of shape [B, C], an array may have the shape [N, B, C], [N, C], [B, C] or [C].
    """
    columns = []
    for (name, array), shape in zip(arrays.items(), shapes):
        if array.ndim and array.size and array.shape[1:] == shape:
            columns.append(array)
        elif array.shape == shape:
            columns.append(array[None])
        elif shape and array.shape == shape[1:]:
            columns.append(np.resize(array, (1, *shape)))
        elif shape and array.size and array.ndim == len(shape) and array.shape[1:] == shape[1:]:
            # The last batch is filled up with the first samples.
            batches = math.ceil(len(array) / shape[0])
            columns.append(np.resize(array, (batches, *shape)))
        else:
            forms = [", ".join(map(str, ("N", *tail))) for tail in (shape, shape[1:])]
            raise ValueError(
                f"input {name!r} is {array.dtype}{list(array.shape)}, but the model takes "
                f"{list(shape)}. Of several samples, it expected [{forms[0]}] or [{forms[1]}]"
            )
    if len({len(column) for column in columns}) > 1:
        counts = ", ".join(f"{len(column)} for {name!r}" for name, column in zip(arrays, columns))
        raise ValueError(f"the inputs have different numbers of samples: {counts}")
    return list(zip(*columns))


def first_that_fits(attempt: Callable[[_Choice], _Result], choices: Iterable[_Choice]) -> _Result:
    """The result for the first choice that raises no ValueError, or else the first one's error."""
    refusals = []
    for choice in choices:
        try:
            return attempt(choice)
        except ValueError as error:
            refusals.append(error)
    raise refusals[0]


def to_tensor(name: str, array: Array, dtype: Any) -> Any:
    """A tensor of a torch dtype. Floats are rounded to it, and integers must fit it."""
    import torch

    given = torch.from_numpy(np.array(array))
    if (
        given.is_floating_point() != dtype.is_floating_point
        or given.is_complex() != dtype.is_complex
    ):
        raise ValueError(f"input {name!r} is {array.dtype}, but the model takes {dtype}")
    tensor = given.to(dtype)
    if array.dtype.kind in "iu" and not np.array_equal(tensor.numpy(), array):
        raise ValueError(f"input {name!r} has values outside the range of {dtype}")
    return tensor


def to_port(array: Array, port: Node, graph: Graph) -> Array:
    """An array for an input of a bare file. Integers keep their values, and must fit the port.

    `Model.run` would take a uint8 of 200 as a bit pattern, and so as the int8 -56.
    """
    if array.dtype.kind not in "iu" or not port.dtype.is_int or not array.size:
        return array
    # TOSA 1.0 has no unsigned types: a RESCALE says that it reads its input as unsigned.
    readers = graph.users[port]
    read_as_unsigned = bool(readers) and all(node.attrs.get("input_unsigned") for node in readers)
    if port.name in graph.unsigned or (read_as_unsigned and array.min() >= 0):
        low, high = 0, 2**port.dtype.bits - 1
        type_name, storage = f"u{port.dtype}", np.dtype(f"u{port.dtype.numpy.itemsize}")
    else:
        low, high = port.dtype.limits
        type_name, storage = str(port.dtype), port.dtype.numpy
    least, greatest = int(array.min()), int(array.max())
    if least < low or greatest > high:
        raise ValueError(
            f"input {port.name!r} has values from {least} to {greatest}, but the file takes "
            f"{type_name}, from {low} to {high}: quantize the data for this port first"
        )
    return array.astype(storage).view(port.dtype.numpy)


def write_outputs(path: Path, arrays: Mapping[str, Array]) -> None:
    buffer = io.BytesIO()
    if path.suffix == ".npy":
        if len(arrays) != 1:
            raise ValueError(f"a .npy file holds one array, and there are {len(arrays)}: use .npz")
        np.save(buffer, next(iter(arrays.values())))
    else:
        # np.savez takes names as keywords, and so refuses some, such as "file".
        with zipfile.ZipFile(buffer, "w") as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)
    write_file(path, buffer.getvalue())


def write_file(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
