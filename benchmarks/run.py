"""Measures the benchmark models and prints Markdown tables. Times are CPU time on one thread."""

import argparse
import json
import os
import subprocess
import sys

from benchmarks.measure import FP, INT
from benchmarks.models import MODELS, UNTUNED
from benchmarks.speed import WORKLOADS

PEER_SECONDS = 900
# Other OpenBLAS settings are dropped, since they can hold NumPy to an older processor's kernels.
ONE_THREAD = {name: value for name, value in os.environ.items() if not name.startswith("OPENBLAS_")}
ONE_THREAD |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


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
        return [f"stopped after {PEER_SECONDS} s", "", ""]
    except subprocess.CalledProcessError:
        return ["fails", "", ""]
    return [f"{row['compile']:.1f}", row.get("sqnr_db", ""), row.get("top1_agree", "")]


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
            "Without the logits' offset (dB)": "{centred_db:.1f}",
            "Stated SQNR (dB)": "{stated:.1f}",
            "Cosine": "{cosine:.4f}",
            "Top-1 agreement": "{top1_agree}",
            "Operators": "{operators:,}",
            "Cycles": "{cycles:,}",
            "SRAM (KiB)": "{sram_kib:,}",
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
        "Beside Arm's reference model",
        False,
        {
            "Ours (s)": "{run:.3f}",
            "Arm's (s)": "{arm_run:.2f}",
            "Arm's / ours": "{speedup:.1f}",
            "Peak memory / weights": "{run_memory:.1f}",
        },
    ),
]


SPEED_COLUMNS = {
    "ONNX Runtime int8": "{onnx_runtime:.2f}",
    "Ours, int8": "{int8:.2f}",
    "Ours / ONNX Runtime": "{over_onnx_runtime:.2f}",
    "Bare file": "{bare_file:.2f}",
    "int16 / int8": "{over_int8:.2f}",
    "Default / int8": "{default_over_int8:.2f}",
    "Eager float": "{eager:.2f}",
    "Our float / eager": "{over_eager:.2f}",
    "Gain from a second thread": "{second_thread:.2f}",
    "ONNX Runtime's SQNR (dB)": "{sqnr_db:.1f}",
    "Its top-1 agreement": "{top1_agree}",
}


def report_speed(names):
    rows = []
    for name in names:
        figures = figures_of(sys.executable, "benchmarks.speed", name)
        rows.append([name, *(cell(template, figures) for template in SPEED_COLUMNS.values())])
    table("Running, in milliseconds", ["Model", *SPEED_COLUMNS], rows)


def cell(template, figures):
    try:
        return template.format_map(figures)
    except KeyError:
        return ""


def report(results):
    rows = {}
    for name, model in results.items():
        name += " (untuned)" * (name in UNTUNED)
        for target, row in model["targets"].items():
            rows[name, target] = model | row
            if "run" in row:
                rows[name, target]["speedup"] = row["arm_run"] / row["run"]
    for title, every_target, columns in TABLES:
        lines = [
            [name, target, *(cell(template, figures) for template in columns.values())]
            for (name, target), figures in rows.items()
            if every_target or target in (FP, INT)
        ]
        table(title, ["Model", "Target", *columns], lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--speed", action="store_true", help="measure only how fast programs run")
    parser.add_argument("--peer", metavar="PYTHON", help="a Python that has ExecuTorch")
    options = parser.parse_args()
    report_speed(options.models)
    if options.speed:
        return
    names = [name for name in options.models if name in MODELS]
    report({name: figures_of(sys.executable, "benchmarks.measure", name) for name in names})
    tester = figures_of(sys.executable, "benchmarks.pipeline")
    table(
        "Tester and partitioner", ["Work", "Seconds"], [[k, f"{v:.2f}"] for k, v in tester.items()]
    )
    if options.peer:
        cases = [(name, target) for name in names for target in (FP, INT)]
        rows = [[*case, *peer_cells(options.peer, *case)] for case in cases]
        table(
            "ExecuTorch", ["Model", "Target", "Compile (s)", "SQNR (dB)", "Top-1 agreement"], rows
        )


if __name__ == "__main__":
    main()
