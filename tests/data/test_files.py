import os

import pytest

from raytrainer import UserError, load_config, prepare
from raytrainer.config.data import DataConfig
from raytrainer.data.files import find_files
from raytrainer.data.mixture import open_data
from raytrainer.data.prepare.mapper import NeedsFiles
from raytrainer.data.sources import plan_preparation
from raytrainer.storage import Folder
from tests.data.readers.test_formats import PLAIN, RECORDS
from tests.data.support import stored_files, write

TREE = ["z.txt", "a/1.txt", "a/2.md", "a/deep/3.txt", "b [1]/4.txt", "b [1]/.5.txt", ".git/6.txt"]


@pytest.fixture(params=["disk", "s3", "gs"])
def root(request, tmp_path):
    folder = Folder.at(tmp_path if request.param == "disk" else request.getfixturevalue(request.param))
    for name in TREE:
        folder.write(name, name.encode())
    return folder


def test_folders_and_globs(root):
    def found(*patterns):
        return "".join(file.name[0] for file in find_files([f"{root}/{pattern}" for pattern in patterns]))

    assert found("") == found("*") == "z1234"
    assert (found("*.txt"), found("*/*.txt"), found("**/*.txt"), found("a/[2-9].*")) == (
        "z",
        "14",
        "z134",
        "2",
    )
    assert (found("b [1]"), found("b [1]/*.txt"), found("b [1]/.*"), found(".git")) == ("4", "4", ".", "6")
    assert found("a/2.md", "a") == "213"
    for pattern, said in {"*.csv": "matches no file", "c/*.txt": "matches no file", "c": "not exist"}.items():
        with pytest.raises(UserError, match=said):
            found(pattern)


def test_a_glob_takes_all_in_a_matching_folder_and_only_three_characters_are_special(tmp_path):
    write(tmp_path, dict.fromkeys(["a/x/1", "a/2", "b/3", "{a,b}4", "c\\d5", "!6"], "text"))
    expected = {"?": "213", "[!a]": "3", "**/x": "1", "a/**": "21", "{a,b}*": "4", "c\\d*": "5", "!*": "6"}
    for pattern, names in expected.items():
        assert "".join(file.name[-1] for file in find_files([tmp_path / pattern])) == names


def test_links_are_followed_once_and_a_pipe_is_refused(tmp_path):
    write(tmp_path, {"in/a": "one", "elsewhere/b": "two"})
    for name, target in {"more": "../elsewhere", "circle": ".", "twin": "a", "broken": "gone"}.items():
        (tmp_path / "in" / name).symlink_to(target)
    os.mkfifo(tmp_path / "in" / "pipe")
    assert [file.name for file in find_files([tmp_path / "in"])] == ["a", "b"]
    with pytest.raises(UserError, match="is a pipe"):
        find_files([tmp_path / "in" / "pipe"])


@pytest.mark.slow
def test_an_object_store_gives_the_files_that_a_disk_gives(s3, tmp_path, small_pieces, monkeypatch):
    names = ("groups.parquet", "frames.jsonl.zst", "excel.CSV", "stream.arrow", "little.txt")
    files = {name: (RECORDS | PLAIN)[name] for name in names}
    for name, content in files.items():
        Folder.at(s3).write(f"in/{name}", content)
    monkeypatch.setattr("raytrainer.data.prepare.scan.SHARD_BYTES", 2500)
    local = prepare(write(tmp_path / "in", files), tmp_path / "out", workers=0)
    assert stored_files(prepare(f"{s3}/in", f"{s3}/out", workers=0).folder) == stored_files(local.folder)

    monkeypatch.setenv("RAYTRAINER_CACHE", f"{s3}/cache")
    config = DataConfig(f"{s3}/in/*.parquet")
    plan = open_data(config)
    local_input = plan_preparation([tmp_path / "in"], config)
    assert needs_files(plan, Folder.at(tmp_path / "local")) and needs_files(local_input, Folder.at(s3) / "a")
    assert not needs_files(plan, plan.cache)
    assert plan.build(plan.cache) == open_data(config)


def needs_files(plan, folder):
    """Builds it, and tells whether its tasks had to run where this machine's files are."""
    functions = []
    plan.build(folder, lambda function, items: functions.append(function) or map(function, items))
    return isinstance(functions[0], NeedsFiles)


def test_a_config_may_be_a_uri_and_extend_its_neighbour(s3):
    Folder.at(s3).write("base.yaml", b"extends: nanogpt-cpu\ntrain.steps: 777\n")
    Folder.at(s3).write("sweep/best.yaml", b"extends: ../base.yaml\noptim.lr: 0.5\n")
    config = load_config(f"{s3}/sweep/best.yaml")
    assert (config.optim.lr, config.train.steps, config.model.layers) == (0.5, 777, 4)
