"""Coverage-guided fuzzing: `python -m tests.tosa_ref.fuzz CORPUS -max_total_time=900`.

Needs atheris. CORPUS is a folder of .tosa files, to which a few of our own are added. The options
are libFuzzer's.
"""

import sys
from pathlib import Path

import atheris
import numpy as np

with atheris.instrument_imports(include=["tosa_ref"]):
    from tosa_ref import Limits

from tests.tosa_ref.damage import damaged, exercise, sample_files

# Low limits spend the time on more files.
LIMITS = Limits(tensor_bytes=1 << 22, live_bytes=1 << 24, iterations=200)


def mutate(data, max_size, seed):
    """Most of libFuzzer's own changes move bytes, which breaks every offset after them."""
    if seed % 4 == 0 or len(data) < 16:
        return atheris.Mutate(data, max_size)
    return damaged(data, np.random.default_rng(seed))[:max_size]


def check(data):
    exercise(data, LIMITS)


if __name__ == "__main__":
    corpus = Path(sys.argv[1])
    corpus.mkdir(parents=True, exist_ok=True)
    for index, tosa in enumerate(sample_files()):
        (corpus / f"sample{index}.tosa").write_bytes(tosa)
    atheris.Setup([*sys.argv, "-timeout=5", "-rss_limit_mb=4096"], check, custom_mutator=mutate)
    atheris.Fuzz()
