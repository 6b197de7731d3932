"""Runs delegates as VGF, on Arm's emulation of Vulkan's ML extensions over software Vulkan."""

import json
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tosa_ref import Array
from tosakit.deploy import DeployError, vgf
from tosakit.runtime.delegate import Delegate

if TYPE_CHECKING:
    from tosakit.program import Program

PREFIX_VARIABLE = "TOSAKIT_VULKAN"
"""Names the folder where Mesa's lavapipe and a Vulkan 1.4 loader are installed."""
_PACKAGES = ("model_converter", "vgf_lib", "scenario_runner", "emulation_layer")


def unavailable_reason() -> str | None:
    """What `run` lacks on this machine, or None if it has all that it needs."""
    if missing := [name for name in _PACKAGES if vgf.package_folder(name) is None]:
        return f"Arm's {missing[0]} is not installed: pip install 'tosakit[vulkan]'"
    if not os.environ.get(PREFIX_VARIABLE):
        return f"{PREFIX_VARIABLE} must name the folder that holds lavapipe and the Vulkan loader"
    if not _drivers() or not any(_prefix().glob("lib/libvulkan.so*")):
        return f"{PREFIX_VARIABLE} is '{_prefix()}', which lacks lavapipe or the Vulkan loader"
    return None


def run(program: "Program", *args: Any, **kwargs: Any) -> list[dict[str, Array]]:
    """Each delegate's outputs by port name, for the inputs that it gets in this call."""
    variant = program.variant_for(*args, **kwargs)
    for delegate, target in zip(variant.delegates, variant.delegate_targets):
        vgf.require_convertible(delegate, target)
    feeds = zip(variant.delegates, program.delegate_inputs(*args, **kwargs))
    return [run_file(vgf.convert(delegate.tosa), delegate, arrays) for delegate, arrays in feeds]


def run_file(data: bytes, delegate: Delegate, arrays: Mapping[str, Array]) -> dict[str, Array]:
    """Runs a VGF file that has a delegate's ports. Arrays go by port name."""
    if reason := unavailable_reason():
        raise DeployError(reason)
    packages: dict[str, Any] = {name: vgf.package_folder(name) for name in _PACKAGES}
    ports = {f"input_{index}_ref": port for index, port in enumerate(delegate.inputs)}
    ports |= {f"output_{index}_ref": port for index, port in enumerate(delegate.outputs)}
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        (folder / "model.vgf").write_bytes(data)
        asking = ["-i", "model.vgf", "--scenario-template"]
        scenario = json.loads(vgf.run_tool(packages["vgf_lib"], "vgf_dump", asking, folder))
        written = {}
        for tensor in (entry["tensor"] for entry in scenario["resources"] if "tensor" in entry):
            port, file = ports[tensor["uid"]], f"{tensor['uid']}.npy"
            if "src" in tensor:
                tensor["src"] = file
                np.save(
                    folder / file, np.array(arrays[port.name], order="C").reshape(tensor["dims"])
                )
            else:
                tensor["dst"] = written[port.name] = file
        (folder / "scenario.json").write_text(json.dumps(scenario))
        running = ["--scenario", "scenario.json", "--output", "."]
        environment = _environment(packages["emulation_layer"] / "deploy")
        vgf.run_tool(packages["scenario_runner"], "scenario-runner", running, folder, environment)
        return {
            port.name: np.load(folder / written[port.name]).view(port.dtype).reshape(port.shape)
            for port in delegate.outputs
        }


def _prefix() -> Path:
    return Path(os.environ[PREFIX_VARIABLE]).absolute()


def _drivers() -> list[Path]:
    return sorted(_prefix().glob("share/vulkan/icd.d/lvp_icd*.json"))


def _environment(layer: Path) -> dict[str, str]:
    return {
        **os.environ,
        "LD_LIBRARY_PATH": os.pathsep.join(str(home / "lib") for home in (layer, _prefix())),
        "VK_LAYER_PATH": str(layer / "share" / "vulkan" / "explicit_layer.d"),
        "VK_INSTANCE_LAYERS": "VK_LAYER_ML_Graph_Emulation:VK_LAYER_ML_Tensor_Emulation",
        "VK_DRIVER_FILES": str(_drivers()[0]),
    }
