"""Measures the benchmark models and prints Markdown tables. Times are CPU time on one thread."""

import argparse
import json
import os
import subprocess
import sys

from benchmarks.measure import FP, INT
from benchmarks.models import MODELS

PEER_SECONDS = 360
ONE_THREAD = {**os.environ, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


def figures_of(python, module, *args, timeout=None):
    command = [python, "-m", module, *args]
    done = subprocess.run(
        command, env=ONE_THREAD, stdout=subprocess.PIPE, check=True, timeout=timeout
    )
    return json.loads(done.stdout.splitlines()[-1])


def peer_cells(python, name, target):
    try:
        row = figures_of(python, "benchmarks.peer", name, target, timeout=PEER_SECONDS)
    except subprocess.TimeoutExpired:
        return [f"stopped after {PEER_SECONDS} s", ""]
    except subprocess.CalledProcessError:
        return ["fails", ""]
    return [f"{row['compile']:.1f}", row.get("sqnr_db", "")]


def table(title, header, rows):
    lines = [header, ["---"] * len(header), *rows]
    print(f"## {title}\n", *(f"| {' | '.join(map(str, line))} |" for line in lines), "", sep="\n")


# A title, whether to show every target, and each column's heading and format.
TABLES = [
    (
        "Accuracy, size and cycles",
        True,
        {
            "SQNR (dB)": "{sqnr_db:.1f}",
            "Cosine": "{cosine:.4f}",
            "Top-1 agreement": "{top1_agree}",
            "Operators": "{operators:,}",
            "Cycles": "{cycles:,}",
        },
    ),
    (
        "Compile time and memory",
        False,
        {
            "Compile (s)": "{compile:.2f}",
            "Export alone (s)": "{export:.2f}",
            "Eager on the calibration data (s)": "{eager_calibration:.2f}",
            "Peak memory / weights": "{memory:.1f}",
        },
    ),
    (
        "Interpreter",
        False,
        {
            "Ours (s)": "{run:.3f}",
            "Arm's (s)": "{arm_run:.2f}",
            "Eager float (s)": "{eager:.3f}",
            "Arm's / ours": "{speedup:.1f}",
            "Ours / eager": "{slowdown:.1f}",
            "Peak memory / weights": "{run_memory:.1f}",
        },
    ),
]


def cell(template, figures):
    try:
        return template.format_map(figures)
    except KeyError:
        return ""


def report(results):
    rows = {}
    for name, model in results.items():
        for target, row in model["targets"].items():
            rows[name, target] = model | row
            if "run" in row:
                rows[name, target]["speedup"] = row["arm_run"] / row["run"]
                rows[name, target]["slowdown"] = row["run"] / model["eager"]
    for title, every_target, columns in TABLES:
        lines = [
            [name, target, *(cell(template, figures) for template in columns.values())]
            for (name, target), figures in rows.items()
            if every_target or target in (FP, INT)
        ]
        table(title, ["Model", "Target", *columns], lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--peer", metavar="PYTHON", help="a Python that has ExecuTorch")
    options = parser.parse_args()
    report(
        {name: figures_of(sys.executable, "benchmarks.measure", name) for name in options.models}
    )
    tester = figures_of(sys.executable, "benchmarks.pipeline")
    table(
        "Tester and partitioner", ["Work", "Seconds"], [[k, f"{v:.2f}"] for k, v in tester.items()]
    )
    if options.peer:
        cases = [(name, target) for name in options.models for target in (FP, INT)]
        rows = [[*case, *peer_cells(options.peer, *case)] for case in cases]
        table("ExecuTorch", ["Model", "Target", "Compile (s)", "SQNR (dB)"], rows)


if __name__ == "__main__":
    main()
