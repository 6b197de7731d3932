"""Everything that a program is made of, apart from its current state."""

from dataclasses import dataclass, field
from typing import Any

from torch import fx

from lowering.frontend.signature import Signature
from tosakit.backends import Build, Target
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
    builds: list[Build] = field(default_factory=list)
    """What the device's own compiler made of each delegate, if it has one."""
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

    def inputs_read(self, index: int) -> list[str]:
        """The names of a delegate's inputs, less any that the device's compiler dropped."""
        names = [port.name for port in self.delegates[index].inputs]
        return list(getattr(self.builds[index], "inputs", names)) if self.builds else names
