"""Joins the boxes between which a tensor passes from one drawing to another."""

from collections.abc import Iterator, Sequence

from tosakit.inspection.report.drawing import Drawing, Place, nodes_in
from tosakit.runtime.bundle import Bundle


def join_delegates(drawings: Sequence[Drawing], saved: Bundle, entries: Sequence[int]) -> None:
    """The first drawing is the program's. `entries` has the position of each delegate's."""
    overview = drawings[0]
    # For each node of the host's graph, the box that gives each of its results.
    results: list[Sequence[Place]] = []
    for position, entry in enumerate(saved.host_graph):
        operands = [results[node] for node in nodes_in([entry.get("args"), entry.get("kwargs")])]
        if entry["kind"] == "delegate":
            number = entries[entry["index"]]
            inputs = {
                drawings[number].items[at]["label"]: (number, at)
                for at in _ports(drawings[number], "INPUT")
            }
            ports = saved.manifest["delegates"][entry["index"]]["inputs"]
            for port, sources in zip(ports, operands):
                if sources and port["name"] in inputs:
                    _join(drawings, sources[0], inputs[port["name"]])
            results.append([(number, at) for at in _ports(drawings[number], "OUTPUT")])
        elif position in overview.hosted:
            results.append([(0, overview.hosted[position])])
            for source in (sources[0] for sources in operands if sources and sources[0][0]):
                _join(drawings, source, results[-1][0])
        elif operands and operands[0] and operands[0][0][0]:
            # It picks one of a delegate's results.
            results.append(operands[0][entry["args"][1] :][:1])
        else:
            results.append(operands[0] if operands else ())


def join_inner_graphs(drawings: Sequence[Drawing]) -> None:
    """The ports of a branch or a loop's body lead to the operator that runs it."""
    for number, drawing in enumerate(drawings):
        for position, box in enumerate(drawing.items):
            for _, inner in () if "delegate" in box else box.get("opens", ()):
                for side, op in (("from", "INPUT"), ("to", "OUTPUT")):
                    for at in _ports(drawings[inner], op):
                        drawings[inner].items[at].setdefault(side, []).append((number, position))


def _ports(drawing: Drawing, op: str) -> Iterator[int]:
    return (position for position, item in enumerate(drawing.items) if item.get("op") == op)


def _join(drawings: Sequence[Drawing], source: Place, reader: Place) -> None:
    drawings[source[0]].items[source[1]].setdefault("to", []).append(reader)
    drawings[reader[0]].items[reader[1]].setdefault("from", []).append(source)
