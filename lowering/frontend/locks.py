"""Keeps threads and forks apart from PyTorch's tracing, which patches what all threads share."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

_PACKAGES = ("tosa_ref", "lowering", "quantizer", "partitioner", "tosakit")


class _Turns:
    """A reentrant lock that a forked child finds free, since its holder does not exist there."""

    def __init__(self) -> None:
        self._lock = threading.RLock()

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def free_in_child(self) -> None:
        if self._lock.acquire(blocking=False):  # It is free, or this very thread holds it.
            self._lock.release()
        else:
            self._lock = threading.RLock()


def _free_cached_properties() -> None:
    """Before Python 3.12 each has a lock, which a compile in another thread may have held."""
    modules = [m for name, m in list(sys.modules.items()) if name.partition(".")[0] in _PACKAGES]
    classes = {x for module in modules for x in vars(module).values() if isinstance(x, type)}
    for member in (member for kind in classes for member in vars(kind).values()):
        if isinstance(member, cached_property):
            vars(member)["lock"] = threading.RLock()


TRACING = _Turns()
"""Held by a thread that traces, or that runs passes which may."""

# A child could not undo the patches, so a fork waits for one trace to end. It must not wait for
# TRACING, whose holder may need a lock that the forking thread has already taken.
_patched = threading.RLock()
if os.name == "posix":
    os.register_at_fork(
        before=_patched.acquire, after_in_parent=_patched.release, after_in_child=_patched.release
    )
    os.register_at_fork(after_in_child=TRACING.free_in_child)
    os.register_at_fork(after_in_child=_free_cached_properties)


@contextmanager
def one_trace() -> Iterator[None]:
    """Surrounds each call into PyTorch's tracers."""
    with TRACING, _patched:
        yield
