"""Runs Arm's Vela compiler, in another process, and reads what it wrote."""

import atexit
import csv
import importlib.metadata
import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import threading
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from tosakit.backends.backend import BuildError

_MAX_MESSAGE_CHARACTERS = 1000
# Each release of Vela has faults and limits of its own, and we know only this one's.
_TESTED_RELEASE = "5.2"
_REPORTING = ("--output-format=raw", "--enable-debug-db", "--verbose-allocation")
_INSTALL_EXTRA = "install the 'ethos-u' extra, tosakit[ethos-u]"


class VelaError(BuildError):
    """Vela is missing, or cannot build a file as it was asked to."""


class VelaFailure(VelaError):
    """Vela refused a file, or crashed on it."""


class NpuWarning(UserWarning):
    """Something that a user should know before an NPU's commands are shipped."""


class Step(NamedTuple):
    """One operation of the NPU, with Vela's estimates."""

    operator: int | None
    """The position in the TOSA file of the operator that it comes from."""
    kind: str
    cycles: int
    macs: int
    sram_bytes: int
    time: int
    """When it starts, in the allocator's ticks. The operations of a cascade start together."""
    command_bytes: int


class Placement(NamedTuple):
    """Where Vela put a tensor, from one tick to another, both included."""

    name: str
    block: str
    """One of "arena", "fast_arena" or "constants"."""
    offset: int
    size_bytes: int
    start: int
    end: int


@dataclass(frozen=True)
class VelaOutput:
    npz: bytes = field(repr=False)
    cycles: int
    steps: tuple[Step, ...] = field(repr=False)
    warnings: tuple[str, ...]
    placements: tuple[Placement, ...] = field(repr=False)


def vela_folder() -> Path:
    """Where Vela is installed. Raises `VelaError` unless it is a release that we have tested."""
    try:
        vela = importlib.metadata.distribution("ethos-u-vela")
    except importlib.metadata.PackageNotFoundError:
        raise VelaError(f"Ethos-U targets need Vela: {_INSTALL_EXTRA}") from None
    if not vela.version.startswith(f"{_TESTED_RELEASE}."):
        raise VelaError(
            f"Vela {vela.version} is installed, but tosakit is tested only with Vela "
            f'{_TESTED_RELEASE}: run pip install "ethos-u-vela=={_TESTED_RELEASE}.*"'
        )
    return Path(str(vela.locate_file("ethosu")))


def has_numba() -> bool:
    return importlib.util.find_spec("numba") is not None


def require_numba() -> None:
    if not has_numba():
        raise VelaError(f"the Ethos-U simulator needs numba: {_INSTALL_EXTRA}")


def compile_raw(tosa: bytes, config: str, arguments: Sequence[str]) -> VelaOutput:
    """Vela's raw output for a file, with its estimates."""
    # A TemporaryDirectory would also be deleted when a forked copy of this process exits.
    folder = Path(tempfile.mkdtemp())
    try:
        log = run(folder, tosa, config, [*arguments, *_REPORTING])
        (summary,) = csv.DictReader(
            next(folder.glob("*summary*.csv")).read_text("utf-8").splitlines()
        )
        warnings = dict.fromkeys(re.findall(r"^Warning\b\W*(.+)", log, re.MULTILINE))
        return VelaOutput(
            (folder / "model_vela.npz").read_bytes(),
            round(float(summary["cycles_total"])),
            _steps((folder / "model_debug.xml").read_text(encoding="utf-8")),
            # Users cannot act on a warning about an option that we chose.
            tuple(text for text in warnings if not any(option in text for option in arguments)),
            _placements(log),
        )
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def run(folder: Path, tosa: bytes, config: str, arguments: Sequence[str]) -> str:
    """Run Vela with the text of an .ini file. It writes `model_*` files; its log is returned."""
    (folder / "model.tosa").write_bytes(tosa)
    (folder / "board.ini").write_text(config, encoding="utf-8")
    code = _server.run(folder, ["model.tosa", "--config=board.ini", "--output-dir=.", *arguments])
    log = (folder / "log.txt").read_text(encoding="utf-8", errors="replace")
    if code:
        said = " ".join(log.split())[-_MAX_MESSAGE_CHARACTERS:]
        how = f"crashed (signal {-code})" if code < 0 else "failed"
        raise VelaFailure(f"Vela {how}: {said}".removesuffix(": "))
    return log


def _steps(database: str) -> tuple[Step, ...]:
    """Reads Vela's debug database, which holds tables of comma-separated values."""
    tables = dict(re.findall(r'<table name="(\w+)">\s*<!\[CDATA\[\n(.*?)]]>', database, re.DOTALL))
    sources, rows, details, queue = (
        csv.DictReader(tables.get(name, "").splitlines())
        for name in ("source", "perf", "perf_debug", "queue")
    )
    times = {row["id"]: int(row["time_index"]) for row in details}
    # The commands that set an operation up come before the one that starts it.
    command_bytes, before = Counter[str](), 0
    for row in queue:
        command_bytes[row["scheduled_id"]] += int(row["offset"]) - before
        before = int(row["offset"])
    positions = {row["id"]: int(row["ext_key"]) for row in sources if row["ext_key"].isdigit()}
    return tuple(
        Step(
            positions.get(row["source_id"]),
            row["operator"],
            int(row["op_cycles"]),
            int(row["mac_count"]),
            int(row["staging_usage"]),
            times[row["id"]],
            command_bytes[row["id"]],
        )
        for row in rows
    )


def _placements(log: str) -> tuple[Placement, ...]:
    """Reads the allocator's tables, of which the log has one for each block of memory."""
    found, block = [], ""
    for line in log.splitlines():
        if line.startswith("Allocation, memory"):
            block = "arena" if "FeatureMap" in line else "fast_arena"
        elif line.startswith("Tensor Allocation for read-only"):
            block = "constants"
        elif row := re.fullmatch(
            r" *(\d+) - +(\d+): +(0x\w+) - +0x\w+: +(\d+):.*?:.*?: (.*)", line
        ):
            start, end, offset, size = (int(text, 0) for text in row.groups()[:4])
            found.append(Placement(row[5], block, offset, size, start, end))
    return tuple(found)


class _Server:
    """The process that runs `vela_server.py`. It starts on first use, and ends with this one."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        atexit.register(self._stop)
        if sys.platform != "win32":
            os.register_at_fork(after_in_child=self._leave_to_parent)

    def run(self, folder: Path, arguments: list[str]) -> int:
        with self._lock:
            if not self._process or self._process.poll() is not None:
                self._process = self._start()
            requests, answers = self._process.stdin, self._process.stdout
            assert requests and answers
            try:
                requests.write(f"{json.dumps([str(folder), arguments])}\n".encode())
                said = ""
                for line in answers:
                    said = line.decode(errors="replace").strip()
                    if re.fullmatch(r"-?\d+", said):
                        return int(said)
                raise VelaError(f"Vela's process ended unexpectedly. {said}".strip())
            except BaseException:
                # Otherwise the next request would get the answer to an interrupted one.
                self._stop()
                raise

    @staticmethod
    def _start() -> "subprocess.Popen[bytes]":
        # -P keeps this folder's modules from hiding others of the same names.
        return subprocess.Popen(
            [sys.executable, "-P", str(Path(__file__).with_name("vela_server.py"))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            # A buffer has a lock and unsent bytes, which a fork would copy.
            bufsize=0,
            env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},
        )

    def _stop(self) -> None:
        process, self._process = self._process, None
        if process:
            process.terminate()
            process.communicate()

    def _leave_to_parent(self) -> None:
        """A forked child starts its own server. The lock's holder, if any, was not copied."""
        process, self._process, self._lock = self._process, None, threading.Lock()
        if process and process.stdin and process.stdout:
            process.stdin.close()
            process.stdout.close()
            # This finds that it is no child of ours, so that Python does not warn that it runs on.
            process.poll()


_server = _Server()
