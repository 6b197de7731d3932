"""Coverage-guided fuzzing: `python -m tests.tosa_ref.fuzz CORPUS -max_total_time=900`.

Needs atheris. CORPUS is a folder of .tosa files, to which a few of our own are added. The options
are libFuzzer's.
"""

import sys
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["tosa_ref"]):
    from tosa_ref import Limits

from tests.tosa_ref.damage import exercise, sample_files

# Low limits spend the time on more files.
LIMITS = Limits(tensor_bytes=1 << 22, live_bytes=1 << 24, iterations=200)


def check(data):
    exercise(data, LIMITS)


if __name__ == "__main__":
    corpus = Path(sys.argv[1])
    corpus.mkdir(parents=True, exist_ok=True)
    for index, tosa in enumerate(sample_files()):
        (corpus / f"sample{index}.tosa").write_bytes(tosa)
    atheris.Setup([*sys.argv, "-timeout=5", "-rss_limit_mb=4096"], check)
    atheris.Fuzz()
