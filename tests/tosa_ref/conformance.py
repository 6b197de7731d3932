"""Runs a conformance suite: `python -m tests.tosa_ref.conformance SUITE [OPERATOR ...]`.

A suite is a folder, or a tar.gz of one, with an index.json that lists its cases. Each case has a
model.tosa and an io.npz, which holds the inputs and expected outputs under their tensor names.
"""

import io
import json
import sys
import tarfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np

import tosa_ref


class Case(NamedTuple):
    """`expected` is None if the model must be refused."""

    name: str
    op: str
    tosa: bytes
    inputs: dict
    expected: dict | None
    tolerance: dict
    entry: dict


def cases(suite: Path) -> Iterator[Case]:
    if suite.is_dir():
        files = {
            p.relative_to(suite).as_posix(): p.read_bytes() for p in suite.rglob("*") if p.is_file()
        }
    else:
        with tarfile.open(suite) as archive:
            files = {
                str(PurePosixPath(member.name)): archive.extractfile(member).read()
                for member in archive
                if member.isfile()
            }
    index = min((name for name in files if name.endswith("index.json")), key=len)
    for entry in json.loads(files[index])["cases"]:
        folder = index.removesuffix("index.json") + entry["path"]
        with np.load(io.BytesIO(files[f"{folder}/io.npz"])) as arrays:
            inputs = {name: arrays[name] for name in entry["inputs"]}
            valid = entry["expect"] == "ok"
            expected = {name: arrays[name] for name in entry["outputs"]} if valid else None
        tolerance = {key: entry.get("compare", {}).get(key, 0) for key in ("rtol", "atol")}
        tosa = files[f"{folder}/model.tosa"]
        yield Case(entry["path"], entry["op"], tosa, inputs, expected, tolerance, entry)


def failure(case: Case) -> str | None:
    """What is wrong with our result, or with that of the file written again."""
    try:
        model = tosa_ref.load(case.tosa)
        outputs = model.run(case.inputs)
    except tosa_ref.TosaError as error:
        return None if case.expected is None else f"refused: {error}"
    if case.expected is None:
        return "ran, but must be refused"
    again = tosa_ref.load(tosa_ref.write(model.graph, model.version)).run(case.inputs)
    for name, want in case.expected.items():
        have = outputs[name]
        if (have.dtype, have.shape) != (want.dtype, want.shape):
            return f"{name} is {have.dtype}{have.shape}, not {want.dtype}{want.shape}"
        if not _close(have, want, case.tolerance):
            return f"{name} is {have.ravel()[:8]}, not {want.ravel()[:8]}"
        if again[name].dtype != have.dtype or not _close(again[name], have, {"rtol": 0, "atol": 0}):
            return f"{name} changes when the file is written and read again"
    return None


def _close(have, want, tolerance) -> bool:
    if want.dtype.kind != "f":
        return np.array_equal(have, want)
    with np.errstate(all="ignore"):
        return np.allclose(
            have.astype(np.float64), want.astype(np.float64), equal_nan=True, **tolerance
        )


def main(suite: str, *operators: str) -> int:
    chosen = [case for case in cases(Path(suite)) if not operators or case.op in operators]
    failures = [f"{case.name}: {reason}" for case in chosen if (reason := failure(case))]
    print(*failures, f"{len(chosen) - len(failures)} of {len(chosen)} cases pass", sep="\n")
    return 1 if failures or not chosen else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if len(sys.argv) > 1 else __doc__)
