"""Everything that a program is made of, apart from its current state."""

from dataclasses import dataclass, field
from typing import Any

from torch import fx

from lowering.frontend.signature import Signature
from tosakit.backends import Build, Target
from tosakit.backends.build import as_build
from tosakit.runtime.codec import PicklingEncoder, UnpicklingDecoder
from tosakit.runtime.delegate import Delegate
from tosakit.runtime.fallbacks import Fallback


@dataclass(frozen=True)
class Contents:
    target: Target
    signature: Signature
    module: fx.GraphModule
    """The flat model that `signature` describes, with a call for each delegate."""
    delegates: list[Delegate]
    fallbacks: list[Fallback]
    devices: list[int]
    """For each delegate, the position of its target among `target.region_targets`."""
    builds: list[Build | None]
    """For each delegate, what its device's own compiler made of it, if anything."""
    variants: dict[str, "Contents"] = field(default_factory=dict)
    """The same model at other shapes, by name. All have the same state, and no variants."""
    classes: dict[str, str] = field(default_factory=dict)
    """The name of each module's class, by the module's path."""

    def __getstate__(self) -> dict[str, Any]:
        """A `GraphModule` is unpickled by tracing it again, which makes random values constants."""
        return vars(self) | {"module": PicklingEncoder().graph(self.module)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        module = UnpicklingDecoder(b"", state["delegates"]).graph(state["module"])
        vars(self).update(state, module=module)

    @property
    def delegate_targets(self) -> list[Target]:
        targets = self.target.region_targets
        return [targets[device] for device in self.devices]

    def build_of(self, index: int) -> Build:
        """A delegate's build, with every member of `Build`. A missing build offers nothing."""
        return as_build(self.builds[index])

    def inputs_read(self, index: int) -> list[str]:
        """The names of a delegate's inputs, less any that the device's compiler dropped."""
        read = self.build_of(index).inputs_read()
        return [port.name for port in self.delegates[index].inputs] if read is None else list(read)
