"""A model that is compiled for a device is seldom meant to be in training mode."""

import torch
from torch import nn

DROPOUT_LAYERS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout)


def training_mode_advice(model: torch.nn.Module) -> str | None:
    """What to tell the user, if the model or a part that behaves differently is in that mode."""
    affected = (
        f", so its {type(module).__name__} {path!r} acts as it does in training"
        for path, module in model.named_modules()
        if module.training
        if isinstance(module, DROPOUT_LAYERS) or getattr(module, "track_running_stats", False)
    )
    if (example := next(affected, "")) or model.training:
        return f"the model is in training mode{example}: call model.eval() before compiling"
    return None
