"""The figures of a saved program, over all of its delegates. Needs no torch."""

from typing import Any

from tosa_ref import Target, TargetError
from tosakit import backends
from tosakit.backends import Backend
from tosakit.inspection.summary import Inspected
from tosakit.runtime.accuracy import Accuracy
from tosakit.runtime.bundle import Bundle


class InspectedProgram:
    """A program, or one of its variants, with the target to check its files against."""

    def __init__(self, saved: Bundle, target: Target | None = None) -> None:
        self.saved, manifest = saved, saved.manifest
        self.classes: dict[str, str] = manifest.get("classes", {})
        stored = manifest.get("accuracy")
        self.accuracy = Accuracy.from_json(stored) if stored else None
        self.widened = self.accuracy.widened if self.accuracy else []
        devices = [(name, _backend(name, options)) for name, options in saved.devices]
        self.files = []
        for entry, position in zip(manifest["delegates"], saved.delegate_devices, strict=True):
            (device, backend), name = devices[position], entry["file"]
            build = backend.unpack(entry, saved.files)
            estimates = None if build is None else backend.estimates(build)
            about = entry, backend.compiler, estimates, device if len(devices) > 1 else None
            self.files.append(Inspected.of(name, saved.files[name], target, *about))
        self.devices = [self._device(position, *device) for position, device in enumerate(devices)]
        """Each device's own totals, since one device's cycles are not another's."""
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
        summary = {
            **{key: manifest[key] for key in ("target", "npu", "fallbacks")},
            "devices": self.devices,
            "totals": self._totals(),
            "accuracy": accuracy and accuracy_json(accuracy),
            "layers": sorted(layers, key=lambda layer: -layer[unit]),
            "delegates": [file.summary for file in self.files],
            "errors": self._errors(),
            "classes": self.classes,
        }
        variants = {name: variant.summary for name, variant in self.variants.items()}
        return summary | ({"variants": variants} if variants else {})

    def _device(self, position: int, name: str, backend: Backend) -> dict[str, Any]:
        own = [i for i, device in enumerate(self.saved.delegate_devices) if device == position]
        builds = [estimates for i in own if (estimates := self.files[i].estimates)]
        figures = {
            key: (max if key in builds[0].reused else sum)(b.figures[key] for b in builds)
            for key in (builds[0].figures if builds else ())
        }
        return {
            "name": name,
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


def _backend(name: str, options: dict[str, Any]) -> Backend:
    try:
        return backends.Target.parse(name, **options).backend
    except TargetError:
        # The TOSA files can be inspected without a vendor's back end.
        return Backend()
