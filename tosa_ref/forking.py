"""Makes a fork wait for the calls that other threads are in.

A child has only the thread that forked. Whatever the others held would stay locked or half made
there: a program's state, the kernel compiler, a module that is being imported, BLAS's threads.
"""

# The fork handlers of later imports run first. Logging's takes a lock that a call may still need.
import logging  # noqa: F401
import os
import threading
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

# A fork holds this, so that no new call starts.
_entrance = threading.RLock()
# For each thread that is in a call, a lock that it holds until the call ends.
_calls: dict[int, threading.Lock] = {}


def delays_forks(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """No other thread forks while this function runs. Calls of it may overlap and nest."""

    @wraps(function)
    def guarded(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        thread = threading.get_ident()
        if thread in _calls:
            return function(*args, **kwargs)
        running = threading.Lock()
        with running:
            try:
                with _entrance:
                    _calls[thread] = running
                return function(*args, **kwargs)
            finally:
                _calls.pop(thread, None)

    return guarded


def _wait_for_calls() -> None:
    _entrance.acquire()
    for thread, running in _calls.copy().items():
        if thread != threading.get_ident():
            with running:
                pass


def _start_afresh() -> None:
    global _entrance
    _entrance = threading.RLock()


if os.name == "posix":
    os.register_at_fork(
        before=_wait_for_calls,
        after_in_parent=lambda: _entrance.release(),
        after_in_child=_start_afresh,
    )
