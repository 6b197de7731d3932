"""From an ATen graph to float TOSA IR. `api.py` lists the names that this package offers."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lowering.api import *  # noqa: F403
else:

    def __getattr__(name: str) -> Any:
        # On first use, because the runtime needs a few of the modules here but no lowerings.
        if (name.startswith("__") and name != "__all__") or find_spec(f"{__name__}.{name}"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module("lowering.api"), name)
