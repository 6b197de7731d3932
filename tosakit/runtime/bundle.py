"""A saved program's folder: a manifest and the files that it lists. Needs no torch."""

import hashlib
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tosa_ref import TargetError
from tosakit.runtime.staging import staging_folder

FORMAT, VERSION = "tosakit-program", 3
MANIFEST, HOST_GRAPH, TENSORS = "manifest.json", "host_graph.json", "tensors.bin"
TIMELINE = "memory.json"
_SHARED_KEYS = ("target", "npu", "devices", "state")
_OUR_NAMES = re.compile(
    r"(variant_\d+\.)?(delegate_\d+(\.\w+)+|host_graph\.json|memory\.json)|tensors\.bin"
)


class StorageError(ValueError):
    """A program cannot be saved there, or a folder holds no program that this release can load."""


@dataclass(frozen=True)
class Bundle:
    manifest: dict[str, Any]
    files: dict[str, bytes]

    @property
    def prefix(self) -> str:
        """What the names of a variant's files start with."""
        return str(self.manifest.get("prefix", ""))

    @property
    def host_graph(self) -> list[dict[str, Any]]:
        stored = self.files.get(self.prefix + HOST_GRAPH)
        nodes: list[dict[str, Any]] = json.loads(stored) if stored else self.manifest["wiring"]
        return nodes

    @property
    def error_rows(self) -> list[dict[str, Any]]:
        """The rows of the error report. Formats 1 and 2 keep any places in a list apart."""
        rows = self.manifest["errors"] or ()
        places = self.manifest.get("error_places") or [{}] * len(rows)
        return [row | place for row, place in zip(rows, places)]

    @property
    def devices(self) -> list[tuple[str, dict[str, Any]]]:
        """The name and options of each device. Formats 1 and 2 have only one."""
        only = self.manifest["npu"] or {"name": self.manifest["target"]}
        stored = map(dict, self.manifest.get("devices") or [only])
        return [(options.pop("name"), options) for options in stored]

    @property
    def delegate_devices(self) -> list[int]:
        """For each delegate, the position of its device."""
        return list(self.manifest.get("delegate_devices") or [0] * len(self.manifest["delegates"]))

    @property
    def variants(self) -> dict[str, "Bundle"]:
        """Each variant as a bundle of its own, with the program's target, state and files."""
        shared = {key: self.manifest[key] for key in _SHARED_KEYS if key in self.manifest}
        entries = self.manifest.get("variants", {})
        return {name: Bundle(shared | entry, self.files) for name, entry in entries.items()}


def to_json(value: Any) -> bytes:
    return json.dumps(value, indent=1, allow_nan=False).encode() + b"\n"


@contextmanager
def reading(folder: Path) -> Iterator[None]:
    """Report whatever goes wrong in making sense of a folder as damage to it."""
    try:
        yield
    except (StorageError, TargetError):
        raise
    except (ValueError, TypeError, LookupError, AttributeError, RuntimeError) as error:
        cause = f"{type(error).__name__}: {error}"
        raise StorageError(f"the program in '{folder}' is damaged ({cause})") from error


def read(folder: Path) -> Bundle:
    """Read a folder, and check each file against its checksum."""
    if not (folder / MANIFEST).is_file():
        found = f"it has no {MANIFEST}" if folder.is_dir() else "there is no such folder"
        raise StorageError(f"'{folder}' is not a saved program: {found}")
    with reading(folder):
        manifest = _manifest(folder)
        if manifest.pop("sha256") != _checksum(manifest):
            raise StorageError(f"'{folder / MANIFEST}' is damaged: its checksum does not match")
        files = {name: _contents(folder, name, entry) for name, entry in manifest["files"].items()}
    return Bundle(manifest, files)


def write(bundle: Bundle, folder: Path) -> None:
    """Replace the program in a folder. Until the manifest is replaced, the earlier one loads."""
    folder.mkdir(parents=True, exist_ok=True)
    earlier = _earlier_files(folder)
    for name, data in bundle.files.items():
        path = folder / name
        ours = path.is_file() and (name in earlier or path.read_bytes() == data)
        if os.path.lexists(path) and not ours:
            raise StorageError(f"saving would overwrite '{path}', which is no part of a program")
    entries = {name: _entry(data) for name, data in bundle.files.items()}
    manifest = {"format": FORMAT, "version": VERSION, **bundle.manifest, "files": entries}
    contents = {**bundle.files, MANIFEST: to_json({**manifest, "sha256": _checksum(manifest)})}
    spares = {name: _spare(folder, name, entry) for name, entry in earlier.items()}
    added = [name for name in contents if not (folder / name).exists()]

    with staging_folder(folder, ".saving-") as staging:
        for name, data in contents.items():
            with open(Path(staging, name), "wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
        try:
            for name in contents:
                # A spare that is there already was left by a save that was killed.
                if name in spares and name not in added and not spares[name].exists():
                    os.replace(folder / name, spares[name])
                os.replace(Path(staging, name), folder / name)
        except BaseException:
            if Path(staging, MANIFEST).exists():
                _roll_back([folder / name for name in added], spares)
            raise

    for name, entry in earlier.items():
        with suppress(OSError):
            spares[name].unlink(missing_ok=True)
            if name not in entries and _entry((folder / name).read_bytes()) == entry:
                (folder / name).unlink()


def _roll_back(added: list[Path], spares: dict[str, Path]) -> None:
    for path in added:
        path.unlink(missing_ok=True)
    for name, spare in spares.items():
        if spare.exists():
            os.replace(spare, spare.with_name(name))


def _entry(data: bytes) -> dict[str, Any]:
    return {"bytes": len(data), "sha256": hashlib.sha256(data).hexdigest()}


def _checksum(manifest: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()


def _spare(folder: Path, name: str, entry: dict[str, Any]) -> Path:
    """Where a file waits while a save is replacing it."""
    return folder / f".{name}.{int(entry['sha256'][:16], 16):x}.old"


def _manifest(folder: Path) -> dict[str, Any]:
    path = folder / MANIFEST
    try:
        manifest = json.loads(path.read_bytes())
    except ValueError as error:
        raise StorageError(f"'{path}' is damaged or not tosakit's: bad JSON ({error})") from None
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise StorageError(f"'{path}' is not the manifest of a tosakit program")
    if manifest["version"] > VERSION:
        raise StorageError(
            f"'{folder}' was saved by a newer tosakit, in format version {manifest['version']}; "
            f"this release reads up to version {VERSION}: upgrade tosakit"
        )
    if strange := [name for name in manifest["files"] if not _OUR_NAMES.fullmatch(name)]:
        raise StorageError(f"'{path}' is damaged: no program has a file named {strange[0]!r}")
    return manifest


def _earlier_files(folder: Path) -> dict[str, dict[str, Any]]:
    if not os.path.lexists(folder / MANIFEST):
        return {}
    try:
        with reading(folder):
            return dict(_manifest(folder)["files"])
    except StorageError as error:
        raise StorageError(f"{error}; it is left as it is, so save to another folder") from None


def _contents(folder: Path, name: str, entry: dict[str, Any]) -> bytes:
    for path in (folder / name, _spare(folder, name, entry)):
        sized = path.is_file() and path.stat().st_size == entry["bytes"]
        if sized and _entry(data := path.read_bytes()) == entry:
            return data
    fault = "does not match its checksum" if (folder / name).exists() else "is missing"
    raise StorageError(f"the program in '{folder}' is damaged: {name} {fault}")
