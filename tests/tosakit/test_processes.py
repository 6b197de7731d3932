"""Programs in other processes and threads, and their copies."""

import copy
import os
import pickle
import subprocess
import sys
import textwrap

import numpy as np
import pytest
import torch
from torch import nn

import tosa_ref
import tosakit
from tests.support import FP, INT, U55, Net, module_of

copiers = pytest.mark.parametrize(
    "copied", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["copy", "pickle"]
)


def printed(code, *arguments):
    """What a script prints in a process of its own, with two threads for each library."""
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code), *arguments],
        env=os.environ | {"OMP_NUM_THREADS": "2"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert "Traceback" not in done.stderr and not done.returncode, done.stderr
    return done.stdout.strip()


@pytest.fixture(scope="module")
def deep_program():
    layers = (layer for _ in range(80) for layer in (nn.Conv2d(4, 4, 3, 1, 1), nn.ReLU()))
    data = [(torch.randn(1, 4, 4, 4),) for _ in range(2)]
    model = nn.Sequential(*layers).eval()
    return tosakit.compile(model, data[0], INT, calibration=data, min_sqnr=None)


@copiers
def test_a_deep_program_is_copied(deep_program, copied):
    x = torch.randn(1, 4, 4, 4)
    expected, twin = deep_program(x), copied(deep_program)
    assert torch.equal(twin(x), expected)
    assert len(twin.error_report()) >= 80


@copiers
def test_a_deep_graph_and_its_model_are_copied(copied):
    y = x = tosa_ref.placeholder("x", tosa_ref.DType.INT32, (2,))
    for _ in range(1000):
        y = tosa_ref.make(tosa_ref.Op.ADD, y, x)
    graph = copied(tosa_ref.Graph((x,), (y,), ("y",)))
    model, inputs = tosa_ref.load(tosa_ref.write(graph)), {"x": np.array([1, 2], np.int32)}
    assert model.run(inputs)["y"].tolist() == [1001, 2002]
    assert copied(model).run(inputs)["y"].tolist() == [1001, 2002]


@copiers
@pytest.mark.parametrize("target", [FP, INT, U55])
def test_a_copy_has_its_own_state_which_its_variants_share(copied, target):
    model = Net(lambda m, x: m.total.mul_(0.5).add_(x[:1]) + x, total=torch.zeros(1, 4))
    short, long = torch.rand(1, 4), torch.rand(2, 4)
    data = [(short,), (long,)] * 4
    program = tosakit.compile(model, (short,), target, calibration=data, variants={"long": (long,)})
    program(short)
    twin = copied(program)
    expected = [program(long), program(short)]
    assert all(map(torch.equal, [twin.variants["long"](long), twin(short)], expected))
    assert str(twin) == str(program)


@copiers
def test_the_host_graph_of_a_copy_does_the_same(copied):
    def forward(m, x):
        y = torch.cond(x.sum() > 0, lambda v: v.double().exp(), lambda v: v.double().sin(), (x,))
        return y + torch.rand(4), m.sparse @ x[:, None]

    model, x = Net(forward, sparse=torch.eye(4).to_sparse()), torch.ones(4)
    twin = copied(tosakit.compile(model, (x,)))
    for given in (x, -x):
        torch.manual_seed(1)
        expected = model(given)
        torch.manual_seed(1)
        torch.testing.assert_close(twin(given), expected)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
@pytest.mark.parametrize("target", [f"{INT}+variable", FP])
def test_calls_go_on_in_forked_children_and_after_the_main_thread(tmp_path, target):
    def step(m, x):
        return m.conv(x + m.mean.add_(x.mean() * 0.01))

    model, x = Net(step, mean=torch.zeros(1), conv=nn.Conv2d(3, 32, 5)), torch.randn(1, 3, 96, 96)
    tosakit.compile(model, (x,), target, calibration=[(x,)], min_sqnr=None).save(tmp_path)
    script = """
        import os, signal, sys, threading, time, torch, tosakit
        program, x = tosakit.load(sys.argv[1]), torch.zeros(1, 3, 96, 96)
        def serve():
            while threading.main_thread().is_alive():
                first = program(x)
            print(torch.equal(program(x), first))
        threading.Thread(target=serve).start()
        # The first fork comes during the first call, which imports LLVM and compiles kernels.
        for _ in range(4):
            time.sleep(0.03)
            if not (child := os.fork()):
                signal.alarm(60)
                program(x)
                os._exit(0)
            print(os.waitpid(child, 0)[1], flush=True)
    """
    assert printed(script, tmp_path).split() == ["0", "0", "0", "0", "True"]


@pytest.mark.parametrize(
    "imports",
    [
        "import torch, tosakit",
        "import tosakit; assert 'torch' not in sys.modules; find_spec('torch').loader.is_package; "
        "import torch; assert type(torch.__loader__).__name__ == 'SourceFileLoader'",
    ],
    ids=["torch first", "tosakit first"],
)
def test_importing_tosakit_is_enough_to_load_an_exported_program(tmp_path, imports):
    program = tosakit.compile(module_of(lambda x: x * 2), (torch.ones(2),))
    torch.export.save(program.export(), tmp_path / "model.pt2")
    script = f"""
        import sys
        from importlib.util import find_spec
        {imports}
        print(torch.export.load(sys.argv[1]).module()(torch.ones(2))[0].tolist())
    """
    assert printed(script, tmp_path / "model.pt2") == "[2.0, 2.0]"
