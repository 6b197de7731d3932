from typing import NamedTuple

import pytest

from tosakit.cli import main


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs the command line in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def run(*arguments, status=0):
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_:
            main(list(map(str, arguments)))
        outcome = Outcome(exit_.value.code, *capsys.readouterr())
        assert outcome.status == status, outcome
        assert "Traceback" not in outcome.err
        assert "\x1b" not in outcome.out + outcome.err
        return outcome

    return run
