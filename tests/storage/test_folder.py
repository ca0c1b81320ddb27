"""What a folder does, on a disk and in each object store alike."""

import pickle

import pytest

from raytrainer.errors import UserError
from raytrainer.storage import Folder


@pytest.fixture(params=["disk", "s3", "gs"])
def folder(request, tmp_path):
    return Folder.at(
        tmp_path / "folder" if request.param == "disk" else request.getfixturevalue(request.param)
    )


@pytest.mark.slow
def test_files_are_written_listed_and_removed(folder):
    assert (folder.exists(), folder.names(), list(folder.walk())) == (False, [], [])
    contents = {"b é+#%.gz": b"not gzip", "a/deep/c": b"12345", "empty": b""}
    for name, content in contents.items():
        folder.write(name, content)
    assert folder.names() == ["a", "b é+#%.gz", "empty"]
    assert list(folder.walk()) == sorted((name, len(content)) for name, content in contents.items())
    assert {name: pickle.loads(pickle.dumps(folder)).read(name) for name in contents} == contents
    folder.rename("a", "z")
    assert (folder / "z").read("deep/c") == b"12345"
    for name in ("z", "empty", "never there"):
        folder.remove(name)
    assert folder.names() == ["b é+#%.gz"]
    for missing in (folder.read, folder.open, folder.size):
        with pytest.raises(FileNotFoundError):
            missing("empty")


def test_a_write_that_fails_leaves_the_old_file(folder):
    folder.write("file", b"old")
    with pytest.raises(ZeroDivisionError), folder.writer("file") as file:
        file.write(b"new")
        file.write(bytes(1 // 0))
    assert (folder.names(), folder.read("file")) == (["file"], b"old")


def test_an_open_file_can_be_read_anywhere(folder):
    content = bytes(range(251)) * 400
    with folder.writer("file") as file:
        file.write(content)
    with folder.open("file") as file:
        assert file.seek(-10, 2) == len(content) - 10
        assert file.read(99) == content[-10:]
        file.seek(7)
        assert b"".join(file.read(3000) for _ in range(20)) + file.read() == content[7:]


def test_a_local_copy_follows_the_original(folder):
    for content in (b"first", b"the second"):
        folder.write("model/weights", content)
        assert (folder.local_copy("model") / "weights").read_bytes() == content
        assert folder.local_copy("model/weights").read_bytes() == content


def test_lines_are_appended_cut_and_appended_again(folder):
    folder.write("other", b"")
    for line in ("one", "two", "three"):
        folder.append("a.log", line)
    assert (folder.read("a.log"), folder.names()) == (b"one\ntwo\nthree\n", ["a.log", "other"])
    folder.truncate("a.log", 8)
    folder.append("a.log", "four")
    folder.consolidate("a.log")
    assert list(folder.walk()) == [("a.log", 13), ("other", 0)]
    assert folder.read("a.log") == b"one\ntwo\nfour\n"


@pytest.mark.parametrize(
    ("uri", "said"),
    [
        ("ftp://host/key", "s3://BUCKET/KEY"),
        ("s3://", "s3://BUCKET/KEY"),
        ("s3://key:secret@bucket/run", "in the environment"),
        ("gs://bucket/a/../b", "spell it out"),
    ],
)
def test_a_bad_uri_is_refused(uri, said):
    with pytest.raises(UserError, match=said) as refusal:
        Folder.at(uri)
    assert "secret" not in str(refusal.value)
