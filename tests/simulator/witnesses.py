"""Runs command streams whose results came from elsewhere, and says whether the simulator agrees.

python -m tests.simulator.witnesses FOLDER

docs/simulator.md describes the files.
"""

import argparse
import sys
from collections import Counter
from pathlib import Path

import numpy as np

from tosakit.backends.ethos_u.simulator import NotModelled, SimulationError, execute
from tosakit.backends.ethos_u.stream import ARENA_REGION, FAST_ARENA_REGION, WEIGHTS_REGION

EXACT, REFUSED = "exact", "refused"
FORBIDDEN_PREFIX = "fault"


def results(witness, case):
    """Each output as the simulator gives it, and as it should be."""
    # Memory that the commands should not read holds something other than zeros.
    arena, fast = (np.full(witness[f"{n}_bytes"], 0xA5, np.uint8) for n in ("arena", "fast_arena"))
    for index, offset in enumerate(witness["input_offsets"]):
        given = np.frombuffer(witness[f"input{index}"][case].tobytes(), np.uint8)
        arena[offset:][: given.size] = given
    regions = {WEIGHTS_REGION: witness["weights"], ARENA_REGION: arena, FAST_ARENA_REGION: fast}
    execute(witness["commands"].tobytes(), regions)
    for index, offset in enumerate(witness["output_offsets"]):
        expected = witness[f"expected{index}"][case].ravel()
        yield arena[offset:][: expected.nbytes].view(expected.dtype), expected


def verdict(witness):
    """One word, and the details."""
    try:
        pairs = [pair for case in range(len(witness["input0"])) for pair in results(witness, case)]
    except SimulationError as error:
        return "unmodelled" if isinstance(error, NotModelled) else REFUSED, str(error)
    wrong = sum(np.count_nonzero(actual != expected) for actual, expected in pairs)
    total = sum(expected.size for _, expected in pairs)
    return ("different", f"{wrong} of {total} values") if wrong else (EXACT, f"{total} values")


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args(arguments).folder
    if not (paths := sorted(folder.glob("*.npz"))):
        parser.error(f"{folder} has no .npz files")
    tally, failures = Counter(), 0
    for path in paths:
        with np.load(path, allow_pickle=False) as file:
            word, details = verdict(dict(file))
        failed = word != (REFUSED if path.name.startswith(FORBIDDEN_PREFIX) else EXACT)
        tally[word] += 1
        failures += failed
        print(f"{'FAILED' if failed else 'ok':6} {path.stem:44} {word}: {details}")
    print(f"of {len(paths)} witnesses: {dict(tally)}; {failures} failed")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
