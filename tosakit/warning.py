"""Warnings that point at the user's own line, however deep in the compiler they arise."""

import inspect
import warnings

_SKIPPED_PACKAGES = ("tosakit", "contextlib")


def warn(message: str, category: type[Warning]) -> None:
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _SKIPPED_PACKAGES:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
