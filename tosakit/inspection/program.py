"""The figures of a saved program, over all of its delegates. Needs no torch."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import fields
from typing import Any

from tosa_ref import Target, TargetError
from tosakit import backends
from tosakit.backends import Backend
from tosakit.backends.budget import Budget
from tosakit.inspection.memory_figures import memory_figures
from tosakit.inspection.summary import Inspected
from tosakit.inspection.timeline import Timeline
from tosakit.inspection.widths import Widths
from tosakit.runtime.accuracy import Accuracy
from tosakit.runtime.bundle import TIMELINE, Bundle


class InspectedProgram:
    """A program, or one of its variants, with the target to check its files against."""

    def __init__(self, saved: Bundle, target: Target | None = None) -> None:
        self.saved, manifest = saved, saved.manifest
        self.classes: dict[str, str] = manifest.get("classes", {})
        stored = manifest.get("accuracy")
        self.accuracy = Accuracy.from_json(stored) if stored else None
        self.widened = self.accuracy.widened if self.accuracy else []
        devices = [(name, _backend(name, options)) for name, options in saved.devices]
        stored = saved.files.get(saved.prefix + TIMELINE)
        self.timeline = Timeline.from_json(stored) if stored else None
        self.files = []
        for entry, position in zip(manifest["delegates"], saved.delegate_devices, strict=True):
            (device, backend), name = devices[position], entry["file"]
            build = backend.unpack(entry, saved.files)
            estimates = None if build is None else backend.estimates(build)
            about = entry, backend.compiler, estimates, device if len(devices) > 1 else None
            self.files.append(Inspected.of(name, saved.files[name], target, *about, bool(stored)))
        self.devices = [self._device(position, *device) for position, device in enumerate(devices)]
        """Each device's own totals, since one device's cycles are not another's."""
        self.widths = self._widths()
        """By the position of a delegate, and the name of a layer in it."""
        self.variants = {name: InspectedProgram(v, target) for name, v in saved.variants.items()}
        self.summary = self._summary()

    @property
    def shapes(self) -> dict[str | None, "InspectedProgram"]:
        """The program itself, under None, and then its variants."""
        return {None: self} | dict(self.variants.items())

    def _summary(self) -> dict[str, Any]:
        manifest, accuracy = self.saved.manifest, self.accuracy
        layers = [
            layer | {"delegate": index}
            for index, file in enumerate(self.files)
            for layer in file.summary["layers"]
        ]
        unit = cost_unit(layers)
        totals, options = module_totals(layers, unit)[1], self.saved.devices[0][1]
        layers = [layer | {"module_total": totals[layer["name"]]} for layer in layers]
        budget = {own.name: options[own.name] for own in fields(Budget) if options.get(own.name)}
        widened = {layer.name for layer in self.widened}
        summary = {
            **{key: manifest[key] for key in ("target", "npu", "fallbacks")},
            "devices": self.devices,
            "totals": self._totals(),
            "accuracy": accuracy and accuracy_json(accuracy),
            "layers": sorted(layers, key=lambda layer: -layer[unit]),
            "memory": self.timeline and memory_figures(self.timeline, budget),
            "widths": [
                {"name": name, "delegate": delegate, "widened": name in widened}
                | {"activation_bits": sorted(own.activations), "weight_bits": sorted(own.weights)}
                | {"float_types": sorted(own.floats)}
                for (delegate, name), own in self.widths.items()
            ],
            "delegates": [file.summary for file in self.files],
            "errors": self._errors(),
            "classes": self.classes,
        }
        variants = {name: variant.summary for name, variant in self.variants.items()}
        return summary | ({"variants": variants} if variants else {})

    def _widths(self) -> dict[tuple[int, str], Widths]:
        # The file has 16-bit weights as two layers of bytes, whose results are added.
        in_bytes = {layer.name for layer in self.widened if layer.weight_bits == 16}
        return {
            (index, name): own._replace(weights=frozenset({16})) if name in in_bytes else own
            for index, file in enumerate(self.files)
            for name, own in file.widths.items()
        }

    def _device(self, position: int, name: str, backend: Backend) -> dict[str, Any]:
        own = [i for i, device in enumerate(self.saved.delegate_devices) if device == position]
        builds = [estimates for i in own if (estimates := self.files[i].estimates)]
        figures = {
            key: (max if key in builds[0].reused else sum)(b.figures[key] for b in builds)
            for key in (builds[0].figures if builds else ())
        }
        return {
            "name": name,
            "role": "processor" if backend.is_processor else "NPU" if str(backend) else None,
            "compiler": backend.compiler,
            "delegates": own,
            "estimates": figures or None,
            "verified": all(build.verified for build in builds) if builds else None,
        }

    def _totals(self) -> dict[str, Any]:
        files = [file.summary for file in self.files]
        builds = [file.estimates for file in self.files if file.estimates]
        return {
            "operators": sum(sum(file["operators"].values()) for file in files),
            "weight_bytes": sum(file["weight_bytes"] for file in files),
            "macs": sum(file["macs"] for file in files),
            # Delegates run one after another.
            "peak_live_bytes": max((file["peak_live_bytes"] for file in files), default=0),
            "estimates": self.devices[0]["estimates"],
            "verified": all(build.verified for build in builds) if builds else None,
        }

    def _errors(self) -> list[dict[str, Any]]:
        """The rows of the error report. A figure that is not finite is a text, such as "inf"."""
        rows = [
            {key: v["float"] if isinstance(v, dict) else v for key, v in row.items()}
            for row in self.saved.error_rows
        ]
        # Formats 1 and 2 have no effects, and rank their rows by each layer's own error.
        return [row | {"effect": row.get("effect") or row["own_sqnr"]} for row in rows]


def accuracy_json(accuracy: Accuracy) -> dict[str, Any]:
    return {"sqnr": accuracy.sqnr, "agreement": accuracy.agreement, **accuracy.to_json()}


def cost_unit(layers: list[dict[str, Any]]) -> str:
    """The key by which layers are ranked."""
    return "cycles" if layers and all(row["cycles"] is not None for row in layers) else "macs"


def module_totals(
    layers: Iterable[Mapping[str, Any]], key: str
) -> tuple[Counter[str], Counter[str]]:
    """Each module's own figure, and that with its submodules. Both are over all delegates."""
    own, totals = Counter[str](), Counter[str]()
    for layer in layers:
        own[layer["name"]] += layer[key]
        path = layer["name"].split(".")
        for depth in range(len(path)):
            totals[".".join(path[: depth + 1])] += layer[key]
    return own, totals


def _backend(name: str, options: dict[str, Any]) -> Backend:
    try:
        return backends.Target.parse(name, **options).backend
    except TargetError:
        # The TOSA files can be inspected without a vendor's back end.
        return Backend()
