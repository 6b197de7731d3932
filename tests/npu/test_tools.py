"""What the back end needs to have installed, and the process that runs Vela."""

import json
import os
import subprocess
import sys
import textwrap

import pytest
from torch import nn, randn

import tosakit
from tests.support import U55
from tosakit.backends.ethos_u import VelaError, vela


def compile_small():
    x = randn(1, 8)
    return tosakit.compile(nn.Linear(8, 4).eval(), (x,), U55, calibration=[(x,)])


@pytest.fixture(scope="module")
def program():
    return compile_small()


def printed_by(script, *arguments):
    command = [sys.executable, "-c", textwrap.dedent(script), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.strip()


@pytest.mark.parametrize("version", ["5.1.0", "5.3.0", "5.20.0"])
def test_an_untested_vela_is_refused(version, tmp_path, monkeypatch):
    (folder := tmp_path / f"ethos_u_vela-{version}.dist-info").mkdir()
    (folder / "METADATA").write_text(f"Name: ethos-u-vela\nVersion: {version}\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(VelaError, match=rf"Vela {version} is installed.*ethos-u-vela==5\.2\.\*"):
        compile_small()


def test_without_numba_only_the_simulator_is_refused(program, tmp_path, monkeypatch):
    program.save(tmp_path / "out")
    script = """
        import sys
        sys.modules["numba"] = None
        import torch, tosakit, tosakit.cli
        x, model = torch.ones(1, 8), torch.nn.Linear(8, 4).eval()
        tosakit.compile(model, (x,), "TOSA-1.0+INT", calibration=[(x,)])(x)
        print(tosakit.load(sys.argv[1])(x).tolist())
    """
    assert printed_by(script, tmp_path / "out") == str(program(randn(1, 8).fill_(1)).tolist())
    monkeypatch.setitem(sys.modules, "numba", None)
    (arrays,) = program.delegate_inputs(randn(1, 8))
    for attempt in (compile_small, lambda: program.npu[0].run(arrays)):
        with pytest.raises(VelaError, match=r"needs numba.*tosakit\[ethos-u\]"):
            attempt()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
def test_parent_and_child_both_go_on_after_a_fork_during_a_run(program):
    script = f"""
        import os, signal, sys, time, warnings
        from concurrent.futures import Future
        from threading import Thread
        from tosakit.backends.budget import Budget
        from tosakit.backends.ethos_u import EthosU, schedules, vela
        warnings.filterwarnings("ignore", "This process .* is multi-threaded")
        board, options = EthosU.configured("{U55}").board, ["--accelerator-config={U55}"]
        tosa, parents = {program.npu[0].tosa!r}, Future()
        cycles = lambda: schedules.Search(board, options, Budget(), True).choose(tosa).cycles
        Thread(target=lambda: parents.set_result(cycles())).start()
        while not vela._server._process:
            time.sleep(0.001)
        # While the server is stopped, the parent's run cannot end.
        vela._server._process.send_signal(signal.SIGSTOP)
        if not os.fork():
            signal.alarm(60)
            print(cycles())
            sys.exit()
        os.wait()
        vela._server._process.send_signal(signal.SIGCONT)
        print(parents.result(60))
    """
    in_child, in_parent = printed_by(script).split()
    assert in_child == in_parent


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="this system has no named pipes")
def test_a_run_ends_when_its_client_is_gone(tmp_path):
    # Vela opens its log first, and then waits for ever to read a model from the other pipe.
    for name in ("log.txt", "model.tosa"):
        os.mkfifo(tmp_path / name)
    with vela._Server._start() as server:
        server.stdin.write(f"{json.dumps([str(tmp_path), ['model.tosa']])}\n".encode())
        try:
            with open(tmp_path / "log.txt") as log:
                server.stdin.close()
                assert server.wait(60) == 0
                # This read returns only once Vela's process has exited and so closed the log.
                assert "Error" not in log.read()
        finally:
            server.terminate()


def test_vela_runs_where_processes_are_spawned(program, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(
        "import multiprocessing\nmultiprocessing.set_start_method('spawn')"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(vela, "_server", vela._Server())
    (build,) = program.npu
    for _ in range(2):
        again = vela.compile_raw(build.tosa, build.vela_config, build.vela_arguments)
        assert again.cycles == build.cycles
    vela._server._stop()


def test_a_subclass_takes_only_names_of_its_own():
    script = f"""
        from tosakit.backends.backend import find_backend
        from tosakit.backends.ethos_u import EthosU
        class Silent(EthosU):
            pass
        class Named(EthosU):
            @classmethod
            def named(cls, name, **options):
                return super().named(name.replace("ethos-mine", "{U55}"), **options)
        print(*(type(find_backend(name)).__name__ for name in ("{U55}", "ethos-mine")))
    """
    assert printed_by(script) == "EthosU Named"
