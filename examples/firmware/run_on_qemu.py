"""Runs firmware on QEMU's Cortex-M55, with tosakit's simulator as its NPU.

python run_on_qemu.py build/firmware
"""

import struct
import subprocess
import sys

import numpy as np

from tosakit.backends.ethos_u.simulator import execute

QEMU = (
    "timeout 120 qemu-system-arm -M mps3-an547 -display none -serial none -monitor none -nic none "
    "-semihosting-config enable=on,target=native -kernel"
).split()


def simulated_npu(commands, regions):
    execute(commands, dict(enumerate(regions)))
    return 0


def run(firmware, npu=simulated_npu, answer=None):
    """Returns its exit status. `answer(kind, data)` replies to a message of another kind."""
    regions, pipe = [], subprocess.PIPE
    with subprocess.Popen([*QEMU, firmware], stdin=pipe, stdout=pipe) as board:
        try:
            while header := board.stdout.read(8):
                kind, size = struct.unpack("<II", header)
                data = board.stdout.read(size)
                match chr(kind):
                    case "M":  # A region of memory: the weights, the arena or the fast arena.
                        regions.append(np.frombuffer(data, np.uint8).copy())
                    case "C":  # The commands, which work on those regions.
                        status = npu(data, regions)
                        board.stdin.write(regions[1].tobytes() + struct.pack("<i", status))
                        regions = []
                    case other:
                        board.stdin.write(answer(other, data))
                board.stdin.flush()
        except BaseException:
            board.terminate()
            raise
    return board.returncode


if __name__ == "__main__":
    sys.exit(run(sys.argv[1]))
