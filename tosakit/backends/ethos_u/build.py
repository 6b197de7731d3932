"""What Vela made of one delegate, as users see it and as it is saved. Needs no torch."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

import tosa_ref
from tosa_ref import Array, Graph
from tosa_ref.ir.operators import CONVOLUTIONS
from tosakit.backends.backend import Estimates
from tosakit.backends.build import Build, Runner, Slot
from tosakit.backends.ethos_u import checking, executorch_blob
from tosakit.backends.ethos_u.memory_plan import memory_plan, step_layers
from tosakit.backends.ethos_u.schedules import Schedule
from tosakit.backends.ethos_u.stream import Stream
from tosakit.backends.ethos_u.vela import Step, VelaError, has_numba
from tosakit.backends.memory_plan import MemoryPlan
from tosakit.backends.random_inputs import PortDescription

_FIGURES = ("cycles", "sram_bytes", "flash_bytes", "dram_bytes")


class NpuPort(NamedTuple):
    """An input or output, and where it lies in the NPU's memory."""

    name: str
    region: int
    offset: int
    size_bytes: int
    shape: tuple[int, ...]
    dtype: str
    scale: float | None
    zero_point: int | None


class Layer(NamedTuple):
    """Vela's estimates for all that one module does."""

    name: str
    """The module's path, or the PyTorch node's name for an operator outside any submodule."""
    cycles: int
    macs: int
    sram_bytes: int
    """The most that is in use while it runs."""
    operations: tuple[str, ...]


class Link(NamedTuple):
    streams: tuple[Stream, ...]
    position: int


@dataclass(frozen=True)
class NpuBuild(Build):
    """One delegate's commands, with Vela's estimates for one inference."""

    cycles: int
    sram_bytes: int
    flash_bytes: int
    dram_bytes: int
    command_stream: bytes = field(repr=False)
    """Vela's raw output: an .npz of commands, weights and port layouts."""
    tosa: bytes = field(repr=False)
    """The file that Vela compiled."""
    ports: Mapping[str, Sequence[PortDescription]] = field(repr=False, compare=False)
    """The delegate's "inputs" and "outputs", as the manifest has them."""
    state: Mapping[str, str] = field(default_factory=dict)
    """For each input that is state, the output that holds its next value."""
    verified: bool = False
    """Whether the simulator allowed the commands, and they gave the TOSA's bits."""
    layers: Sequence[Layer] = field(default=(), repr=False)
    warnings: Sequence[str] = ()
    vela_config: str = field(default="", repr=False)
    vela_arguments: Sequence[str] = field(default=(), repr=False)
    """With these and the .ini text in `vela_config`, `vela.run` gives the same commands again."""
    check_revision: int = field(default=checking.REVISION, repr=False)
    """Of the check that `verified` speaks of. A saved build may have had an earlier one."""
    uncut_tosa: bytes | None = field(default=None, repr=False)
    """The delegate's own file, if `tosa` is a copy that was cut into strips for Vela.

    The copy may join strips of int16, which Vela and TOSA allow but Arm's validator does not.
    """
    plan: MemoryPlan | None = field(default=None, repr=False)
    """None for a build that an earlier release saved."""
    link: Link | None = field(default=None, repr=False)
    """Its place among the streams that it was linked with. Such a build is only for deploying."""

    @classmethod
    def of(
        cls,
        chosen: Schedule,
        graph: Graph,
        ports: Mapping[str, Sequence[PortDescription]],
        state: Mapping[str, str],
    ) -> Self:
        """`graph` is the file, as it was read."""
        return cls(
            chosen.cycles,
            chosen.sram_bytes,
            chosen.bytes_in("OnChipFlash", "OffChipFlash"),
            chosen.bytes_in("Dram"),
            chosen.output.npz,
            chosen.tosa,
            ports,
            state,
            layers=_layers(graph, chosen.output.steps),
            warnings=chosen.output.warnings,
            vela_config=chosen.board.ini(),
            vela_arguments=chosen.arguments,
            plan=memory_plan(graph, chosen.output),
        )

    @cached_property
    def stream(self) -> Stream:
        """The commands, the weights and the sizes of the arenas."""
        if self.link:
            return self.link.streams[self.link.position]
        return Stream.from_npz(self.command_stream)

    @cached_property
    def inputs(self) -> dict[str, NpuPort]:
        """By name, in the stream's order."""
        ports = self.ports["inputs"]
        if len(ports) != len(self.stream.inputs):
            # Vela drops an input that nothing reads, which files of format 1 may have.
            read = {node.name for node in tosa_ref.read(self.tosa, level="none").graph.read_inputs}
            ports = [port for port in ports if port["name"] in read]
        return _placed(ports, self.stream.inputs)

    @cached_property
    def outputs(self) -> dict[str, NpuPort]:
        return _placed(self.ports["outputs"], self.stream.outputs)

    def run(self, arrays: Mapping[str, ArrayLike]) -> dict[str, Array]:
        """Run the commands on the simulator. Arrays go by name, as `delegate_inputs` gives them."""
        known = [port["name"] for port in self.ports["inputs"]]
        if not isinstance(arrays, Mapping):
            raise TypeError(f"give a dict of arrays for {known}, not a {type(arrays).__name__}")
        if not self.inputs.keys() <= arrays.keys() <= set(known):
            raise ValueError(f"the inputs are {list(self.inputs)}, but got {list(arrays)}")
        given = [np.asarray(arrays[name]) for name in self.inputs]
        for port, array in zip(self.inputs.values(), given):
            if (array.dtype.name, array.shape) != (port.dtype, port.shape):
                raise ValueError(
                    f"input {port.name!r} must be {port.dtype}{list(port.shape)}, "
                    f"but is {array.dtype}{list(array.shape)}"
                )
        results = checking.simulated(self.stream, given)
        return {
            name: result.astype(port.dtype).reshape(port.shape)
            for (name, port), result in zip(self.outputs.items(), results)
        }

    @classmethod
    def linked(cls, builds: Sequence[Self]) -> Sequence[Self]:
        # The simulator needs numba, to compare weights and then to check the result.
        if not has_numba() or (len(builds) == 1 and not builds[0]._has_tied_weights):
            return builds
        from tosakit.backends.ethos_u.linking import link

        streams = link(tuple(build.stream for build in builds))
        return [
            replace(
                build,
                link=Link(streams, position),
                verified=build.verified and replace(stream, repeated_bytes=0) == build.stream,
            )
            for position, (build, stream) in enumerate(zip(builds, streams))
        ]

    @cached_property
    def _has_tied_weights(self) -> bool:
        nodes = tosa_ref.read(self.tosa, level="none").graph.nodes
        weights = [node.inputs[1] for node in nodes if node.op in CONVOLUTIONS]
        return len(set(weights)) < len(weights)

    def checked(self) -> Self:
        """This build, verified. Raises `VelaError` if it is wrong, or if that cannot be told."""
        if self.verified and self.check_revision >= checking.REVISION:
            return self
        model = checking.load(self.tosa)
        try:
            # Zeros are valid indices, which random values may never be.
            zeros = {x.name: np.zeros(x.shape, x.dtype.numpy) for x in model.graph.inputs}
            trials = checking.trials(model, self.ports["inputs"], samples=[zeros])
            fault = checking.fault(self.stream, model.graph, trials)
        except checking.CannotCheck as reason:
            raise VelaError(f"the NPU's commands cannot be checked: {reason}") from None
        if fault:
            raise VelaError(f"{fault}. Compile the model again, which avoids Vela's known faults")
        return replace(self, verified=True, check_revision=checking.REVISION)

    def inputs_read(self) -> list[str]:
        return list(self.inputs)

    def for_executorch(self) -> tuple[str, bytes | memoryview]:
        others = self.link.streams if self.link else ()
        return executorch_blob.BACKEND_ID, executorch_blob.blob_among(others, self.stream)

    def for_firmware(self) -> Stream:
        return self.stream

    def memory_plan(self) -> MemoryPlan | None:
        return self.plan

    def runner(self) -> Runner:
        return self.run

    def __str__(self) -> str:
        memories = {"SRAM": self.sram_bytes, "flash": self.flash_bytes, "DRAM": self.dram_bytes}
        sizes = (f"{size / 1024:,.1f} KiB {name}" for name, size in memories.items())
        verdict = "verified on the simulator" if self.verified else "NOT verified"
        if self.verified and self.check_revision < checking.REVISION:
            verdict += " of an earlier release"
        line = f"Vela: {self.cycles:,} cycles, {', '.join(sizes)}; {verdict}"
        return "\n  warning: ".join([line, *self.warnings])

    def estimates(self) -> Estimates:
        figures = {name: getattr(self, name) for name in _FIGURES}
        cycles = {layer.name: layer.cycles for layer in self.layers}
        return Estimates(figures, cycles, self.verified, self.warnings, reused=["sram_bytes"])

    def pack(self, stem: str) -> tuple[dict[str, Any], dict[str, bytes]]:
        entry = {
            "file": f"{stem}.vela.npz",
            "figures": self.estimates().figures,
            "verified": self.verified,
            "check": self.check_revision,
            "inputs": [port._asdict() for port in self.inputs.values()],
            "outputs": [port._asdict() for port in self.outputs.values()],
            "state": dict(self.state),
            "layers": [layer._asdict() for layer in self.layers],
            "warnings": list(self.warnings),
            "config": self.vela_config,
            "arguments": list(self.vela_arguments),
        }
        files = {f"{stem}.vela.npz": self.command_stream}
        if self.uncut_tosa:
            entry["input"] = f"{stem}.vela.tosa"
            files[f"{stem}.vela.tosa"] = self.tosa
        if self.plan:
            entry["plan"] = f"{stem}.vela.json"
            files[f"{stem}.vela.json"] = json.dumps(self.plan).encode()
        return {"vela": entry}, files

    @classmethod
    def unpack(cls, entry: Mapping[str, Any], files: Mapping[str, bytes]) -> Self:
        """Format 1 has only the file and the figures."""
        saved = entry["vela"]
        layers = [
            Layer(**row | {"operations": tuple(row["operations"])})
            for row in saved.get("layers", ())
        ]
        return cls(
            **{name: saved["figures"][name] for name in _FIGURES},
            command_stream=files[saved["file"]],
            tosa=files[saved.get("input", entry["file"])],
            uncut_tosa=files[entry["file"]] if "input" in saved else None,
            ports={side: entry[side] for side in ("inputs", "outputs")},
            state=saved.get("state", {}),
            verified=saved.get("verified", False),
            layers=tuple(layers),
            warnings=tuple(saved.get("warnings", ())),
            vela_config=saved.get("config", ""),
            vela_arguments=tuple(saved.get("arguments", ())),
            check_revision=saved.get("check", 1),
            plan=MemoryPlan.from_json(json.loads(files[saved["plan"]]))
            if "plan" in saved
            else None,
        )


def _placed(ports: Sequence[PortDescription], slots: Sequence[Slot]) -> dict[str, NpuPort]:
    if len(ports) != len(slots):
        raise VelaError(f"the commands have {len(slots)} ports where the TOSA has {len(ports)}")
    return {
        port["name"]: NpuPort(
            port["name"],
            slot.region,
            slot.offset,
            slot.size_bytes,
            tuple(port["shape"]),
            *(port[key] for key in ("dtype", "scale", "zero_point")),
        )
        for port, slot in zip(ports, slots)
    }


def _layers(graph: Graph, steps: Sequence[Step]) -> tuple[Layer, ...]:
    """Sums the steps by module, in the order in which the modules first run."""
    by_name: dict[str, list[Step]] = defaultdict(list)
    for step, layer in zip(steps, step_layers(graph, steps)):
        by_name[layer].append(step)
    return tuple(
        Layer(
            name,
            sum(step.cycles for step in own),
            sum(step.macs for step in own),
            max(step.sram_bytes for step in own),
            tuple(dict.fromkeys(step.kind for step in own)),
        )
        for name, own in by_name.items()
    )
