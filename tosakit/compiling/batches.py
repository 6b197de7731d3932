"""Runs the flat model on the calibration data."""

from collections.abc import Iterable
from typing import Any

import torch

from lowering.frontend.signature import Signature
from quantizer import CalibrationError
from tosakit.compiling.kept_calls import KeptCalls
from tosakit.runtime.calls import flat_calls, with_progress


@torch.no_grad()
def run_batches(flat_model: Any, signature: Signature, data: Iterable[Any]) -> KeptCalls:
    """Call a flat model on each batch, handing its state on from one to the next."""
    state, first = list(signature.state.values()), signature.out_spec.num_leaves
    kept = KeptCalls(signature)
    for number, batch in enumerate(with_progress(data, "Calibrating")):
        try:
            calls = list(flat_calls(signature, batch))
        except ValueError as error:
            raise CalibrationError(f"calibration batch {number} {error}") from None
        try:
            for tensors in calls:
                kept.add(tensors)
                state = flat_model(*tensors, *state)[first : first + len(state)]
        except CalibrationError as error:
            raise CalibrationError(f"calibration batch {number} {error}") from None
    if not kept:
        raise CalibrationError("the calibration data is empty, or was already read")
    return kept
