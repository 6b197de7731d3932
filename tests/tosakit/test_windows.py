"""What Windows needs of the code that reads and writes files, as far as any system can show it."""

import os
import stat
from pathlib import Path

import numpy as np
import torch

import tosa_ref
import tosakit
from tests.support import module_of
from tosa_ref.wire import source
from tosakit.deploy.files import write_file


def test_no_file_is_moved_out_of_a_private_folder(tmp_path, monkeypatch):
    """On Windows it would keep the permissions that it had there."""
    modes, replace = [], os.replace

    def watched(old, new):
        modes.append(stat.S_IMODE(Path(old).parent.stat().st_mode))
        replace(old, new)

    program = tosakit.compile(module_of(torch.relu), (torch.ones(2),))
    monkeypatch.setattr(os, "replace", watched)
    program.save(tmp_path / "out")
    write_file(tmp_path / "out" / "model.pte", b"data")
    assert modes == [stat.S_IMODE((tmp_path / "out").stat().st_mode)] * 3


def test_a_large_file_may_be_overwritten_where_files_are_not_mapped(tmp_path, monkeypatch):
    monkeypatch.setattr(source, "_MAPS_FILES", False)
    ones = tosa_ref.const(np.ones(3 << 20), tosa_ref.DType.FP32)
    path = tmp_path / "large.tosa"
    path.write_bytes(tosa_ref.write(tosa_ref.Graph((), (ones,), ("y",))))
    model = tosa_ref.load(path)
    path.write_bytes(bytes(path.stat().st_size))
    assert model.run()["y"].all()


def test_a_loaded_program_holds_on_to_none_of_its_files(tmp_path):
    model, x = torch.nn.Linear(1500, 1500), torch.ones(1500)
    tosakit.compile(model, (x,)).save(tmp_path)
    program, path = tosakit.load(tmp_path), tmp_path / "delegate_0.tosa"
    path.write_bytes(bytes(path.stat().st_size))
    program.save(tmp_path)
    torch.testing.assert_close(tosakit.load(tmp_path)(x), model(x))
