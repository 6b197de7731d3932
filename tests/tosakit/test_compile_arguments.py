"""What `compile` says about its arguments, and that it works in a forked child."""

import os
import subprocess
import sys
import warnings

import numpy as np
import pytest
import torch
from torch import nn

import tosakit
from tosakit.backends.ethos_u import NpuWarning
from tosakit.cli.arrays import read_inputs

X = torch.ones(1, 8)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("precision", 16),
        ("precision", "float"),
        ("port_scales", (0.1, 0)),
        ("whole", "no"),
        ("integer_io", "int8"),
        ("nhwc_io", ["x"]),
        ("variants", X),
        ("example_kwargs", (X,)),
        ("example_inputs", np.ones((1, 8))),
        ("calibration", 8),
        ("calibration", "data.npz"),
        ("target", 55),
    ],
)
@pytest.mark.parametrize("function", [tosakit.compile, tosakit.prepare_qat])
def test_an_argument_of_the_wrong_type_is_named(function, name, value):
    given = {"example_inputs": X, "target": "TOSA-1.0+INT", "calibration": [X], name: value}
    with pytest.raises(TypeError, match=f"^{name} "):
        function(nn.Linear(8, 4), **given)


def test_a_module_from_export_is_not_told_to_call_eval():
    module = torch.export.export(nn.Linear(8, 4).eval(), (X,)).module()
    assert module.training
    with warnings.catch_warnings(action="error", category=NpuWarning):
        tosakit.compile(module, X, "ethos-u55-128", calibration=[X])


def test_a_file_that_names_every_input_may_hold_labels(tmp_path):
    np.savez(path := tmp_path / "data.npz", labels=np.arange(3), b=np.ones(3), a=np.zeros(3))
    (arrays,) = read_inputs([str(path)], ["a", "b"])
    assert {name: array.sum() for name, array in arrays.items()} == {"a": 0, "b": 3}
    with pytest.raises(ValueError, match="there is no input 'labels'"):
        read_inputs([str(path)], ["a", "c"])


FORKING = """
import os, signal, threading, time, torch, tosakit
torch.set_num_threads(1)
x, reached, forked = torch.ones(1, 4), threading.Event(), threading.Event()

class Slow(torch.nn.Module):
    def forward(self, x):
        reached.set()
        time.sleep(0.3)
        return x * 2

def data():
    reached.set()
    forked.wait()
    yield x

options = {"target": "TOSA-1.0+INT", "calibration": data()}
thread = threading.Thread(target=tosakit.compile, args=(Slow(), x), kwargs=options)
thread.start()
for during in ("tracing", "calibration"):
    reached.wait()
    reached.clear()
    if not (pid := os.fork()):
        signal.alarm(60)
        model = torch.nn.Linear(4, 4)
        right = torch.allclose(tosakit.compile(model, x)(x), model(x), atol=1e-5)
        os._exit(0 if right and not torch.compiler.is_exporting() else 1)
    print(os.waitpid(pid, 0)[1])
forked.set()
"""


FORKING_IN_A_PROPERTY = """
import os, signal, threading, torch, tosakit
from lowering.frontend.signature import Signature
torch.set_num_threads(1)
program = tosakit.compile(torch.nn.ReLU(), x := torch.ones(2))
if lock := getattr(Signature._plain_arguments, "lock", None):
    thread = threading.Thread(target=lock.acquire)
    thread.start(), thread.join()
if not (pid := os.fork()):
    signal.alarm(60)
    tosakit.compile(torch.nn.ReLU(), x)
    os._exit(0)
print(os.waitpid(pid, 0)[1])
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
def test_a_child_can_compile_though_another_thread_was_in_a_cached_property():
    command = [sys.executable, "-c", FORKING_IN_A_PROPERTY]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200, check=False)
    assert done.stdout.split() == ["0"], done.stderr


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
def test_a_child_that_is_forked_while_another_thread_compiles_can_compile():
    done = subprocess.run(
        [sys.executable, "-c", FORKING], capture_output=True, text=True, timeout=200, check=False
    )
    assert done.stdout.split() == ["0", "0"], done.stderr
