import argparse
import collections
import dataclasses
import enum
import os
import pickle
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from raytrainer.convert.nanogpt import read_torch_file
from raytrainer.errors import UserError
from raytrainer.storage import Folder
from raytrainer.storage.safe_pickle import read_pickle


class Call:
    """Unpickling this makes the call."""

    def __init__(self, function, *arguments):
        self.reduced = function, arguments

    def __reduce__(self):
        return self.reduced


@dataclasses.dataclass(slots=True)
class Settings:
    n_head: int


class Mode(enum.Enum):
    FAST = 1


@pytest.mark.parametrize("protocol", [2, 5])
def test_tensors_numbers_and_objects_arrive_as_data(tmp_path, protocol):
    matrix = torch.arange(12.0).view(3, 4)
    tensors = {"view": matrix.t()[1:], "half": matrix.bfloat16(), "parameter": torch.nn.Parameter(matrix)}
    content = {
        "tensors": tensors,
        "numbers": [np.float64(1.5), np.float32(0.25), np.int64(7), np.bool_(True)],
        "objects": [argparse.Namespace(n_head=3), Settings(n_head=3)],
        "unused": {Mode.FAST: [Path("out"), np.arange(3), torch.float16, collections.deque([1]), {2}]},
    }
    torch.save(content, tmp_path / "file.pt", pickle_protocol=protocol)
    read = read_torch_file(tmp_path / "file.pt")
    torch.testing.assert_close(read["tensors"], tensors, rtol=0, atol=0)
    assert read["numbers"] == [1.5, 0.25, 7, True]
    assert read["objects"] == [{"n_head": 3}, {"n_head": 3}]


def test_no_call_in_a_file_is_made(tmp_path):
    marks = [tmp_path / name for name in "abc"]
    calls = [
        Call(os.mkdir, str(marks[0])),
        Call(exec, f"open({str(marks[1])!r}, 'w').close()"),
        Call(torch.save, 1, str(marks[2])),
    ]
    torch.save({"config": calls, "step": 3}, tmp_path / "file.pt")
    (tmp_path / "meta.pkl").write_bytes(pickle.dumps({"config": calls, "step": 3}))
    assert (
        read_torch_file(tmp_path / "file.pt")["step"]
        == read_pickle(Folder.at(tmp_path), "meta.pkl")["step"]
        == 3
    )
    assert not any(mark.exists() for mark in marks)

    torch.load(tmp_path / "file.pt", weights_only=False)  # the same file does act on a trusting reader
    assert all(mark.exists() for mark in marks)


def test_no_module_that_a_file_names_is_imported(tmp_path, monkeypatch):
    (tmp_path / "their_script.py").write_text("class Config: pass")
    (tmp_path / "meta.pkl").write_bytes(b"ctheir_script\nConfig\n)R.")
    monkeypatch.syspath_prepend(tmp_path)
    assert read_pickle(Folder.at(tmp_path), "meta.pkl") == {}
    assert "their_script" not in sys.modules


def test_a_cut_file_is_refused(tmp_path):
    path = tmp_path / "file.pt"
    torch.save({"a": torch.ones(100)}, path)
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(UserError, match="is damaged"):
        read_torch_file(path)
