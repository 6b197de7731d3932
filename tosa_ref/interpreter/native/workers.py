"""The threads that help with a run.

`ThreadPoolExecutor` will not do: it refuses work once the main thread has ended, while a server's
other threads may go on for days.
"""

import os
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from queue import SimpleQueue


class Job:
    """Work that a thread does if it comes to it in time."""

    def __init__(self, work: Callable[[], object]) -> None:
        self._work, self._taken = work, threading.Lock()

    def run(self) -> None:
        if self._taken.acquire(blocking=False):
            try:
                self._work()
            finally:
                self._taken.release()

    def withdraw(self) -> None:
        """Wait for the work if it has begun, and otherwise keep it from beginning."""
        self._taken.acquire()


class _Pool:
    def __init__(self) -> None:
        self._jobs: SimpleQueue[Job] = SimpleQueue()
        self._threads = 0

    def offer(self, jobs: Sequence[Job]) -> None:
        # Python may refuse to start a thread. The caller then does more of the work itself.
        with suppress(RuntimeError):
            while self._threads < len(jobs):
                threading.Thread(target=self._serve, name="tosa_ref", daemon=True).start()
                self._threads += 1
        for job in jobs[: self._threads]:
            self._jobs.put(job)

    def _serve(self) -> None:
        while True:
            self._jobs.get().run()


@cache
def _pool(process: int) -> _Pool:
    """A forked process has none of its parent's threads, so it gets a pool of its own."""
    return _Pool()


def offer(jobs: Sequence[Job]) -> None:
    """Give each job to a thread. The caller must be able to finish without any of them."""
    _pool(os.getpid()).offer(jobs)
