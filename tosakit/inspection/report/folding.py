"""Folds a graph's boxes into nested blocks, one for each module of the model."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import takewhile
from typing import Any, TypeAlias

from tosa_ref import Op

Item: TypeAlias = dict[str, Any]
"""A box or a block, as the page gets it. Its `parent` is the position of the block around it."""
Nesting: TypeAlias = tuple[str, ...]
"""The paths of the modules around a box, outermost first."""

_DEEPEST_NESTING = 32
# From this many ports of one type, as a cache has, each is drawn in the module that uses it.
_MANY_PORTS = 6


def fold(boxes: list[Item], classes: Mapping[str, str]) -> list[Item]:
    """The boxes and then their blocks. The edges between a block's children form no cycle."""
    nestings, items = _nestings(boxes, classes), list(boxes)

    def fill(parent: int | None, members: list[int], depth: int) -> None:
        paths = {i: nestings[i][depth] for i in members if len(nestings[i]) > depth}
        outer = "" if parent is None else items[parent]["path"] + "."
        for group in _groups(boxes, members, paths):
            if group[0] not in paths:
                items[group[0]]["parent"] = parent
                continue
            # A module that only wraps another shares its block.
            shared = _shared([nestings[index] for index in group])
            path = shared[-1]
            block = {"path": path, "label": path.removeprefix(outer), "kind": classes.get(path, "")}
            items.append(block | {"parent": parent})
            fill(len(items) - 1, group, len(shared))

    fill(None, list(range(len(boxes))), 0)
    return items


def enclosing(items: Sequence[Item], item: Item) -> Iterator[int]:
    """The positions of the blocks around an item, from the inside out."""
    while (parent := item.get("parent")) is not None:
        yield parent
        item = items[parent]


def _nestings(boxes: list[Item], classes: Mapping[str, str]) -> list[Nesting]:
    @cache
    def nesting(module: str) -> Nesting:
        parts = module.split(".", _DEEPEST_NESTING)
        outer = [(".".join(parts[:end]), parts[end]) for end in range(1, len(parts))]
        # A list of modules is never called, so it has no class. Without classes, numbers show it.
        called = (p for p, inner in outer if (p in classes if classes else not inner.isdigit()))
        return (*called, module) if module else ()

    found: list[Nesting] = []
    readers: dict[int, list[int]] = defaultdict(list)
    for index, box in enumerate(boxes):
        for operand in box["reads"]:
            readers[operand].append(index)
        if box.get("module") is not None:
            found.append(nesting(box["module"]))
        else:
            # An operator that the compiler added stays with its operands.
            found.append(_shared([found[operand] for operand in box["reads"]]))
    ports = {i: (box["op"], box["type"]) for i, box in enumerate(boxes) if box["family"] == "port"}
    counts = Counter(ports.values())
    for index, kind in ports.items():
        if counts[kind] < _MANY_PORTS:
            found[index] = ()
        elif readers[index]:
            found[index] = _shared([found[reader] for reader in readers[index]])
        elif kind[0] == Op.INPUT:
            # These would fill one very wide row, as would many copies of one result.
            found[index] = ("(unread inputs)",)
        elif boxes[source := boxes[index]["reads"][0]]["op"] == Op.IDENTITY and not found[index]:
            found[index] = found[source] = ("(copied outputs)",)
    return found


def _shared(nestings: list[Nesting]) -> Nesting:
    return tuple(paths[0] for paths in takewhile(lambda p: len(set(p)) == 1, zip(*nestings)))


def _groups(boxes: list[Item], members: list[int], paths: dict[int, str]) -> list[list[int]]:
    """The members by path. A module that is entered again after its results were used, as a
    shared one is, gets a further group. A member without a path is alone in its group."""
    groups: list[list[int]] = []
    group_of: dict[int, int] = {}
    latest: dict[str, int] = {}
    readers: dict[int, set[int]] = defaultdict(set)
    for index in members:
        sources = {group_of[operand] for operand in boxes[index]["reads"] if operand in group_of}
        group = latest.get(paths[index]) if index in paths else None
        if group is None or _reaches(
            readers, group, {s for s in sources if group not in readers[s]}
        ):
            group = len(groups)
            groups.append([])
        if index in paths:
            latest[paths[index]] = group
        groups[group].append(index)
        group_of[index] = group
        for source in sources - {group}:
            readers[source].add(group)
    return groups


def _reaches(readers: dict[int, set[int]], start: int, goals: set[int]) -> bool:
    goals, seen, frontier = goals - {start}, {start}, [start]
    while frontier and goals and seen.isdisjoint(goals):
        fresh = readers[frontier.pop()] - seen
        seen |= fresh
        frontier += fresh
    return not seen.isdisjoint(goals)
