"""Times each command and main call on a tiny and a large model, for docs/command-line.md."""

import subprocess
import sys
import tempfile
from contextlib import chdir
from functools import partial

import numpy as np
import torch
from torch import nn

import tosakit
from benchmarks import models
from benchmarks.budgets import NPU
from benchmarks.timing import cpu_seconds

INT = "TOSA-1.0+INT"


def tiny():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 8, 3, 2), nn.ReLU(), nn.Flatten(), nn.Linear(1800, 10))
    batches = [(torch.randn(1, 3, 32, 32),) for _ in range(models.N_CALIB)]
    return models.Workload(model.eval(), batches[0], batches, batches)


def calls(workload, target):
    """Each call's name and function, to be run in order. They leave the program in "out"."""
    model, x, batches, _ = workload
    programs = []
    yield (
        "`compile`",
        lambda: programs.append(tosakit.compile(model, x, target, calibration=batches)),
    )
    (program,) = programs
    yield "`evaluate`", partial(program.evaluate, model, batches)
    yield "`error_report`", program.error_report
    yield "`save`, after that", partial(program.save, "out")
    yield "`load`", lambda: programs.append(tosakit.load("out"))
    loaded = programs[-1]
    yield "The first call", partial(loaded, *x)
    yield "A later call", partial(loaded, *x)
    yield "`html`", loaded.html
    yield "`footprint`", lambda: loaded.footprint
    yield "`to_c`", partial(loaded.to_c, "net")
    yield "`to_pte`", partial(loaded.to_pte, "net.pte")
    if loaded.npu:
        yield "`to_tflite`", partial(loaded.to_tflite, "net.tflite")
        yield "The simulator", partial(loaded.npu[0].run, *loaded.delegate_inputs(*x))
    else:
        yield "`to_vgf`", partial(loaded.to_vgf, "net.vgf")


def python(*arguments):
    subprocess.run([sys.executable, *arguments], check=True, capture_output=True)


def commands(lines):
    for name, arguments in lines.items():
        yield f"`tosakit {name}`", partial(python, "-m", "tosakit", *arguments.split())


def commands_on(workload, target):
    torch.export.save(torch.export.export(workload.model, workload.example_inputs), "model.pt2")
    np.savez("data.npz", torch.cat([x for (x,) in workload.calib]))
    np.save("x.npy", workload.example_inputs[0])
    return commands(
        {
            "compile": f"compile model.pt2 -t {target} -c data.npz -o again",
            "evaluate": "evaluate out model.pt2 data.npz",
            "run": "run out x.npy",
            "inspect": "inspect out",
            "inspect --html": "inspect out --html report.html",
            "deploy --format c": "deploy out --format c -o net",
        }
    )


def without_a_model():
    for module in ("tosakit", "torch"):
        yield f"`import {module}`", partial(python, "-c", f"import {module}")
    yield from commands({"--help": "--help", "ops pool": "ops pool", "demo": "demo"})


def timed(steps):
    seconds = {}
    for name, step in steps:
        start = cpu_seconds()
        step()
        seconds[name] = f"{cpu_seconds() - start:.2f}"
    return seconds


def print_table(columns):
    print("\n| CPU seconds |", " | ".join(columns), "|")
    print("|---" * (len(columns) + 1) + "|")
    # The columns differ only in their last calls, which come before the commands.
    names = dict.fromkeys(name for column in columns.values() for name in column)
    for name in sorted(names, key=lambda name: name.startswith("`tosakit")):
        print(f"| {name} |", " | ".join(each.get(name, "") for each in columns.values()), "|")


if __name__ == "__main__":
    torch.set_num_threads(1)
    workloads = {"Tiny": tiny(), "ResNet-18": models.build("resnet18")}
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        timed(calls(tiny(), NPU))  # A process's first calls also pay for imports.
        print_table(
            {
                f"{name}, {short}": timed(calls(workload, target))
                | timed(commands_on(workload, target))
                for name, workload in workloads.items()
                for short, target in (("INT", INT), ("U55", NPU))
            }
        )
        print_table({"With no model": timed(without_a_model())})
