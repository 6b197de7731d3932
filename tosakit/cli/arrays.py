"""Arrays in NumPy's files, matched to a model's inputs."""

import io
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tosa_ref import Array, Shape


def read_inputs(arguments: Sequence[str], names: Sequence[str]) -> dict[str, Array]:
    """An array for each name, from arguments such as `x.npy`, `mask=m.npy` or `all.npz`."""
    named: list[tuple[str, Array]] = []
    positional: list[Array] = []
    for argument in arguments:
        name, equals, path = argument.partition("=")
        if not equals or Path(argument).exists():
            name, path = "", argument
        arrays = _load(path)
        if name and len(arrays) != 1:
            raise ValueError(f"{argument!r} names one input, but has {len(arrays)} arrays")
        for key, array in arrays.items():
            unnamed = key.startswith("arr_") or (len(arrays) == len(names) == 1)
            if not name and key not in names and unnamed:
                positional.append(array)
            else:
                named.append((name or key, array))

    takes = f"the model takes {', '.join(map(repr, names)) or 'no inputs'}"
    given: dict[str, Array] = {}
    for name, array in named:
        if name not in names:
            raise ValueError(f"there is no input {name!r}: {takes}")
        if name in given:
            raise ValueError(f"input {name!r} is given twice")
        given[name] = array
    waiting = [name for name in names if name not in given]
    if len(positional) > len(waiting):
        raise ValueError(f"{len(named) + len(positional)} arrays were given, but {takes}")
    if missing := waiting[len(positional) :]:
        raise ValueError(f"input {missing[0]!r} is missing: {takes}")
    given.update(zip(waiting, positional))
    return {name: given[name] for name in names}


def _load(path: str) -> dict[str, Array]:
    with open(path, "rb") as file:
        if not file.peek().startswith((np.lib.format.MAGIC_PREFIX, b"PK")):
            raise ValueError(f"{path!r} is not a .npy or .npz file: write it with numpy.save")
        try:
            loaded = np.load(file, allow_pickle=False)
            arrays = {"arr_0": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
        except (ValueError, EOFError, zipfile.BadZipFile) as error:
            raise ValueError(f"cannot read {path!r} as arrays of numbers: {error}") from None
    if not all(isinstance(a, np.ndarray) and a.dtype.kind in "biufc" for a in arrays.values()):
        raise ValueError(f"{path!r} holds something other than arrays of numbers")
    return {k: np.asarray(a, a.dtype.newbyteorder("="), order="C") for k, a in arrays.items()}


def samples(arrays: Mapping[str, Array], shapes: Sequence[Shape]) -> list[tuple[Array, ...]]:
    """Input tuples from arrays that stack them on a new first axis, or batch them on the first."""
    columns = []
    for (name, array), shape in zip(arrays.items(), shapes):
        if array.ndim and array.size and array.shape[1:] == shape:
            columns.append(array)
        elif array.shape == shape:
            columns.append(array[None])
        elif shape and array.size and array.ndim == len(shape) and array.shape[1:] == shape[1:]:
            # The last batch is filled up with the first samples.
            columns.append(np.resize(array, (-(-len(array) // shape[0]), *shape)))
        else:
            forms = [", ".join(map(str, ("N", *tail))) for tail in (shape, shape[1:])]
            raise ValueError(
                f"the calibration data for {name!r} has shape {list(array.shape)}: "
                f"expected [{forms[0]}] or [{forms[1]}], with N at least 1"
            )
    if len({len(column) for column in columns}) > 1:
        counts = ", ".join(f"{len(column)} for {name!r}" for name, column in zip(arrays, columns))
        raise ValueError(f"the inputs have different numbers of calibration samples: {counts}")
    return list(zip(*columns))


def to_tensor(name: str, array: Array, dtype: Any) -> Any:
    """A tensor of a torch dtype. Floats are rounded to it, and integers must fit it."""
    import torch

    given = torch.from_numpy(np.array(array))
    tensor = given.to(dtype)
    if (given.is_floating_point(), given.is_complex()) != (
        dtype.is_floating_point,
        dtype.is_complex,
    ):
        raise ValueError(f"input {name!r} is {array.dtype}, but the model takes {dtype}")
    if array.dtype.kind in "iu" and not np.array_equal(tensor.numpy(), array):
        raise ValueError(f"input {name!r} has values outside the range of {dtype}")
    return tensor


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
