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
import threading
from multiprocessing.connection import Connection, wait

from ethosu.vela import vela  # type: ignore[import-untyped]


def run_vela(folder: str, arguments: list[str]) -> None:
    os.chdir(folder)
    with open("log.txt", "wb") as log:
        os.dup2(log.fileno(), sys.stdout.fileno())
        os.dup2(log.fileno(), sys.stderr.fileno())
    try:
        sys.exit(vela.main(arguments))
    except Exception as error:
        # Vela's own exceptions keep their message in `data`.
        sys.exit(str(getattr(error, "data", error)) or type(error).__name__)


def await_request(requests: Connection) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    server = multiprocessing.parent_process()
    assert server
    # A server that is killed cannot end its children, so they watch for that themselves.
    if server.sentinel not in wait([requests, server.sentinel]):
        run_vela(*requests.recv())


def start_child() -> tuple[multiprocessing.Process, Connection]:
    receiver, sender = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.Process(target=await_request, args=(receiver,), daemon=True)
    child.start()
    return child, sender


def report_exit_code(child: multiprocessing.Process) -> None:
    child.join()
    # `print` holds a lock, which the next child could inherit if it is forked at that moment.
    os.write(sys.stdout.fileno(), f"{child.exitcode}\n".encode())


def serve() -> None:
    # An orderly exit also ends the children, since they are daemons.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    spare = start_child()
    for line in sys.stdin:
        child, sender = spare
        sender.send(json.loads(line))
        # Where processes are spawned, each imports Vela anew. The next does so during this run.
        spare = start_child()
        # A thread waits for Vela, so that this loop sees its input close if the client is killed.
        threading.Thread(target=report_exit_code, args=(child,), daemon=True).start()


if __name__ == "__main__":
    serve()
