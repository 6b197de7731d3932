"""A board's clocks and memories, from a configuration in Vela's .ini format."""

import configparser
import difflib
import math
import os
import warnings
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from tosakit.backends.build import Memory
from tosakit.backends.ethos_u.vela import NpuWarning, VelaError, vela_folder

SYSTEM, MEMORY_MODE = "System_Config", "Memory_Mode"
ARM_CONFIG = "Arm/vela.ini"
_NOUNS = {SYSTEM: "system", MEMORY_MODE: "memory mode"}
_MEMORIES: dict[str, Memory] = {
    "Sram": "SRAM",
    "Dram": "DRAM",
    "OnChipFlash": "flash",
    "OffChipFlash": "flash",
}
_MEMORY_COUNTS = (
    "burst_length",
    "read_latency",
    "write_latency",
    "ports_used",
    "max_reads",
    "max_writes",
)
_MAX_CONFIG_BYTES = 1 << 20


def _one_of(*choices: str) -> Callable[[str], str]:
    def spelled(text: str) -> str:
        for choice in choices:
            if choice.lower() == text.lower():
                return choice
        raise ValueError(" or ".join(choices))

    return spelled


def _positive(text: str) -> str:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not 0 < number < math.inf:
        raise ValueError("a number above zero, such as 0.125 or 400e6")
    return f"{number:.12f}"


def _count(text: str) -> str:
    if not text.isdecimal():
        raise ValueError("a whole number, in digits alone")
    return str(int(text))


# Each option's own spelling, and what checks its value and writes it plainly.
_OPTIONS: dict[str, dict[str, Callable[[str], str]]] = {
    SYSTEM: {
        "core_clock": _positive,
        **dict.fromkeys(("axi0_port", "axi1_port"), _one_of(*_MEMORIES)),
        **{f"{memory}_clock_scale": _positive for memory in _MEMORIES},
        **{f"{memory}_{name}": _count for memory in _MEMORIES for name in _MEMORY_COUNTS},
    },
    MEMORY_MODE: {
        **{f"{use}_mem_area": _one_of("Axi0", "Axi1") for use in ("const", "arena", "cache")},
        "arena_cache_size": _count,
    },
}
_REQUIRED = {
    SYSTEM: ("axi0_port", "axi1_port"),
    MEMORY_MODE: ("const_mem_area", "arena_mem_area", "cache_mem_area"),
}


@dataclass(frozen=True)
class Board:
    """One system and one memory mode, with all that they inherit.

    Vela reads its file twice, with two parsers that differ on case, comments and the order of
    sections, and one of them skips what it does not understand. So it is given only `ini()`.
    """

    family: str
    """The NPU's, such as "u55"."""
    system: Mapping[str, str]
    memory_mode: Mapping[str, str]

    @classmethod
    def described(
        cls, family: str, config_text: str | None, system_config: str, memory_mode: str
    ) -> Self:
        """The named sections, from a board's own configuration or else from Arm's."""
        arm = (vela_folder() / "config_files" / ARM_CONFIG).read_text(encoding="utf-8")
        sections = _sections(arm) | _sections(config_text or "")
        for title in sections:
            if title.partition(".")[0] not in _NOUNS:
                expected = f"[{SYSTEM}.NAME] or [{MEMORY_MODE}.NAME]"
                warnings.warn(
                    f"[{title}] is ignored: expected {expected}", NpuWarning, stacklevel=2
                )
        system = _options(sections, SYSTEM, system_config)
        # Vela's core knows of a memory only if some option describes it. This is the default.
        for port in _REQUIRED[SYSTEM]:
            system.setdefault(f"{system[port]}_clock_scale", _positive("1"))
        return cls(family, system, _options(sections, MEMORY_MODE, memory_mode))

    @classmethod
    def from_ini(cls, family: str, text: str) -> Self:
        """The board whose `ini()` this is."""
        sections = _sections(text)
        return cls(family, *(_options(sections, k, _names(sections, k)[0]) for k in _NOUNS))

    def memory_for(self, use: str) -> str:
        """The memory that holds "const" (weights and commands), the "arena" or the "cache"."""
        return self.system[f"{self.memory_mode[f'{use}_mem_area'].lower()}_port"]

    @property
    def arena_in_sram(self) -> bool:
        return self.memory_for("arena") == "Sram"

    @property
    def memories(self) -> dict[str, Memory]:
        uses = {"constants": "const", "arena": "arena", "fast_arena": "cache"}
        return {name: _MEMORIES[self.memory_for(use)] for name, use in uses.items()}

    @property
    def driver_settings(self) -> dict[str, int]:
        """The macros that send the commands, the weights and each arena through their bus port.

        0 and 1 mean AXI0, which a U85 calls AXI_SRAM, and 2 and 3 mean AXI1 or AXI_EXT. The two
        values of a port differ only in which limit on open transactions they count against.
        """
        const, arena, cache = (
            self.memory_mode[f"{use}_mem_area"] == "Axi1" for use in ("const", "arena", "cache")
        )
        if (const, arena, cache) == (True, False, False):
            values = 2, 3, 0, 1  # These are the U55's and U85's defaults.
        else:
            values = 3 if const else 1, 3 if const else 1, 3 if arena else 0, 2 if cache else 0
        return dict(zip(("NPU_QCONFIG", *(f"NPU_REGIONCFG_{n}" for n in range(3))), values))

    @property
    def name(self) -> str:
        """What Vela is told that the system and the memory mode are called.

        Vela takes the width of the bus from the system's name, and not from the NPU: 8 bytes if
        the name starts with Ethos_U55, and otherwise 16.
        """
        return f"Ethos_{self.family.upper()}_Board"

    def ini(self) -> str:
        """A configuration with just this system and this memory mode."""
        lines = []
        for kind, options in ((SYSTEM, self.system), (MEMORY_MODE, self.memory_mode)):
            lines += [f"[{kind}.{self.name}]", *(f"{key}={text}" for key, text in options.items())]
        return "\n".join([*lines, ""])


def read_config(path: str | os.PathLike[str]) -> str:
    with open(path, "rb") as file:
        data = file.read(_MAX_CONFIG_BYTES + 1)
    if len(data) > _MAX_CONFIG_BYTES:
        raise VelaError(f"'{path}' is too large to be a configuration for Vela")
    if b"\0" in data:
        raise VelaError(f"'{path}' is not UTF-8 text: save the .ini file as UTF-8")
    # Only comments hold anything but ASCII.
    text = "\n".join(data.decode("utf-8-sig", errors="replace").splitlines())
    if not any(_names(_sections(text, Path(path).name), kind) for kind in _NOUNS):
        raise VelaError(f"'{path}' has no [{SYSTEM}.NAME] or [{MEMORY_MODE}.NAME] section")
    return text


def default_name(config_text: str | None, kind: str, usual: str) -> str:
    """The section to use when the user names none."""
    names = _names(_sections(config_text or ""), kind)
    if len(names) > 1 and _spelling(usual, names) not in names:
        raise VelaError(
            f"the configuration has several {_NOUNS[kind]}s: choose one of {', '.join(names)} "
            f"as {kind.lower()}"
        )
    return names[0] if len(names) == 1 else _spelling(usual, names)


def _sections(text: str, source: str = "the configuration") -> dict[str, dict[str, str]]:
    parser = configparser.ConfigParser(interpolation=None, inline_comment_prefixes=(";", "#"))
    try:
        # No value has several lines, so an indented line is an option like any other.
        parser.read_file(map(str.strip, text.splitlines()), source)
    except configparser.Error as error:
        raise VelaError(f"bad .ini file: {' '.join(str(error).split())}") from None
    sections = {}
    for written in parser.sections():
        if (title := _title(written)) in sections:
            raise VelaError(f"bad .ini file: {source} has the section [{title}] twice")
        sections[title] = dict(parser[written])
    return sections


def _title(written: str) -> str:
    """A section's title, with its kind spelled as Vela spells it."""
    kind, dot, name = written.partition(".")
    return _spelling(kind.strip(), _NOUNS) + dot + name.strip()


def _spelling(word: str, known: Collection[str]) -> str:
    """The word, or else a known one that differs from it only in case."""
    alike = (other for other in known if other.lower() == word.lower())
    return word if word in known else next(alike, word)


def _names(sections: Mapping[str, object], kind: str) -> list[str]:
    return [name.removeprefix(f"{kind}.") for name in sections if name.startswith(f"{kind}.")]


def _options(sections: Mapping[str, Mapping[str, str]], kind: str, name: str) -> dict[str, str]:
    """A section's checked options, with those that it inherits."""
    chain = [_spelling(f"{kind}.{name}", sections)]
    while chain[-1] in sections and (written := sections[chain[-1]].get("inherit")):
        parent = _spelling(_title(written), sections)
        if parent in chain:
            raise VelaError(f"[{parent}] inherits from itself")
        chain.append(parent)
    if chain[-1] not in sections:
        missing = f"[{chain[-2]}] inherits from {chain[-1]!r}" if chain[1:] else f"got {name!r}"
        known = ", ".join(_names(sections, kind))
        raise VelaError(f"unknown {_NOUNS[kind]}: {missing}, but the known ones are {known}")
    spellings, options = {key.lower(): key for key in _OPTIONS[kind]}, {}
    for section in reversed(chain):
        for key, text in sections[section].items():
            if key in spellings:
                try:
                    options[spellings[key]] = _OPTIONS[kind][spellings[key]](text)
                except ValueError as wanted:
                    raise VelaError(f"[{section}] {key} must be {wanted}, not {text!r}") from None
            elif key != "inherit":
                close = difflib.get_close_matches(key, spellings, 1)
                hint = f"; did you mean {spellings[close[0]]}?" if close else ""
                message = f"[{section}] has the option {key!r}, which Vela ignores{hint}"
                warnings.warn(message, NpuWarning, stacklevel=2)
    if absent := [key for key in _REQUIRED[kind] if key not in options]:
        raise VelaError(f"[{chain[0]}] needs {' and '.join(absent)}")
    return options
