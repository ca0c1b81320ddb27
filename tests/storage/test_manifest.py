import json

import pytest

from raytrainer import UserError
from raytrainer.storage import Damaged, Folder, Format, output_folder
from raytrainer.storage.formats import read_checked

THING = Format("thing", 2)


@pytest.fixture
def folder(tmp_path):
    THING.commit(Folder.at(tmp_path), {"a.bin": b"abc"}, {"step": 3, "pair": (1.5, 2)})
    return Folder.at(tmp_path)


def test_a_commit_reads_back(folder):
    manifest = THING.read_committed(folder)
    assert (manifest["step"], read_checked(folder, manifest, "a.bin")) == (3, b"abc")
    assert folder.names() == ["a.bin", "manifest.json"]


def test_a_changed_file_or_manifest_is_noticed(folder):
    folder.write("a.bin", b"abd")
    with pytest.raises(Damaged, match=r"a\.bin does not match"):
        read_checked(folder, THING.read_committed(folder), "a.bin")
    folder.write("manifest.json", json.dumps({**folder.read_json("manifest.json"), "step": 4}).encode())
    with pytest.raises(Damaged, match=r"manifest\.json does not match"):
        THING.read_committed(folder)


def test_a_newer_version_is_refused_by_name_and_is_not_damage(folder):
    with pytest.raises(UserError, match="thing version 2, and this release reads up to version 1") as refusal:
        Format("thing", 1).read(folder)
    assert not isinstance(refusal.value, Damaged)


def test_relative_outputs_leave_a_jobs_temporary_copy(tmp_path, monkeypatch):
    copy = tmp_path / "session" / "runtime_resources" / "working_dir_files" / "_ray_pkg_1"
    copy.mkdir(parents=True)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(copy)
    assert output_folder("runs/a").path == tmp_path / "home" / "raytrainer" / "runs" / "a"
    assert output_folder("../b").path == tmp_path / "home" / "b"
    assert output_folder(tmp_path / "c").path == tmp_path / "c"
