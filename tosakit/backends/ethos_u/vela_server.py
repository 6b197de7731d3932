"""A script that runs Vela on request, so that Python starts and imports it only once.

Each line of input is a JSON list of a folder and Vela's arguments. The answer is a line with Vela's
exit code, and what Vela printed is in the folder. Each run has a child process of its own, because
Vela aborts on some errors, and keeps counters that would make one result depend on another.
"""

import json
import multiprocessing
import os
import signal
import sys

from ethosu.vela import vela  # type: ignore[import-untyped]


def run_vela(folder: str, arguments: list[str]) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.chdir(folder)
    with open("log.txt", "wb") as log:
        os.dup2(log.fileno(), sys.stdout.fileno())
        os.dup2(log.fileno(), sys.stderr.fileno())
    try:
        sys.exit(vela.main(arguments))
    except Exception as error:
        # Vela's own exceptions keep their message in `data`.
        sys.exit(str(getattr(error, "data", error)) or type(error).__name__)


def serve() -> None:
    # An orderly exit also ends the child, since it is a daemon.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    for line in sys.stdin:
        child = multiprocessing.Process(target=run_vela, args=json.loads(line), daemon=True)
        child.start()
        child.join()
        print(child.exitcode, flush=True)


if __name__ == "__main__":
    serve()
