"""The first pass: shared among tasks, and not repeated for a file that has not changed."""

import io
import json
import os
import time
from dataclasses import replace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from raytrainer import UserError, prepare
from raytrainer.config.data import DataConfig
from raytrainer.data.files import InputFile, find_files
from raytrainer.data.mixture import open_data
from raytrainer.data.prepare import scan, scan_cache
from raytrainer.data.prepare.documents import read_spans
from raytrainer.storage import Folder
from tests.data.readers.test_formats import PLAIN, RECORDS
from tests.data.support import documents, write

LINES = [
    json.dumps({"text": "é🙂 " * 9}, ensure_ascii=False),
    json.dumps({"text": "long " * 70, "id": 1}),
    '{"text": "a <end>"}',
    '{"text": " "}',
    "",
    '\ufeff{"text": "b"} {"text": "c"},',
    '[{"text": "d"}, {"text": "e"}]',
    '{"text":\n"over two lines"}',
    '[\n{"text": "f"},\n{"text": "g"}\n]',
    '{"text": "cut short"',
    '{"text": "\udcff"}',
    "[ERROR] no record",
]


def scanned(path, allowed=0, mapper=map):
    """All that a scan finds, with what the tasks then read in place of the bookmarks. Or else its error."""
    try:
        found = scan.scan_files(find_files([path]), DataConfig(max_bad_records=allowed), ["<end>"], mapper)
    except UserError as error:
        return str(error)
    passages = [[(each.number, each.content) for each in next(read_spans([span]))] for span in found.spans]
    return replace(found, spans=[replace(span, bookmark=None, skip=0) for span in found.spans]), passages


def alone_and_shared(path, allowed=0):
    """Also the results of the tasks."""
    results = []

    def backwards(function, items):
        tables = [function(item) for item in reversed(items)][::-1]
        results.extend(tables)
        return tables

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scan_cache, "_keys", lambda files: {})
        alone = scanned(path, allowed)
        patch.setattr(scan_cache, "SPREAD_BYTES", 1)
        return alone, scanned(path, allowed, backwards), results


@pytest.mark.slow
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=40)
@given(
    lines=st.lists(st.sampled_from(LINES[:7] * 3 + LINES), min_size=10, max_size=40),
    end=st.sampled_from(["\n", "\r\n", "\r\r\n"]),
    allowed=st.sampled_from([0, 2, 99]),
    size=st.integers(20, 200) | st.just(3000),
)
@example(LINES[:2] * 20 + LINES[2:], "\n", 99, 3000)
@example([LINES[5], *LINES[:2] * 20], "\r\n", 0, 3000)
def test_json_lines_give_the_same_whether_tasks_share_them_or_not(
    tmp_path, small_pieces, monkeypatch, lines, end, allowed, size
):
    monkeypatch.setattr(scan, "SHARD_BYTES", size)
    write(tmp_path, {"a.jsonl": end.join(lines).encode(errors="surrogateescape")})
    alone, shared, _ = alone_and_shared(tmp_path / "a.jsonl", allowed)
    assert shared == alone


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_tasks_read_all_of_a_large_file_and_return_typed_rows(tmp_path, small_pieces, name):
    rows, parquet = [{"text": f"row {number} " * 20} for number in range(60)], io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows), parquet, row_group_size=4, compression=None)
    write(tmp_path, {"a.jsonl": "\n".join(map(json.dumps, rows)), "a.parquet": parquet.getvalue()})
    alone, shared, results = alone_and_shared(tmp_path / name)
    assert shared == alone
    assert len(results) > 5
    assert sum(stats["documents"] for table in results for stats in table["stats"].to_pylist()) == len(rows)


@pytest.fixture
def opened(monkeypatch):
    """The names of the raw files that are opened."""
    names, open_file = set(), InputFile.open
    monkeypatch.setattr(InputFile, "open", lambda file: names.add(file.name) or open_file(file))
    return names


def settle(folder):
    time.sleep(max(Folder.at(folder).version(file.name).unsettled_s for file in folder.iterdir()) + 0.005)


@pytest.mark.slow
def test_every_format_comes_back_from_tasks_and_from_the_cache(tmp_path, small_pieces, opened):
    files = RECORDS | PLAIN | {"odd.jsonl": '{"text": "a", "\\ud800": 1}\n' * 2, "binary": b"\0"}
    alone, shared, results = alone_and_shared(write(tmp_path / "in", files))
    assert shared == alone and len(results) > 5
    settle(tmp_path / "in")
    first = scan.scan_files(find_files([tmp_path / "in"]), DataConfig())
    opened.clear()
    assert scan.scan_files(find_files([tmp_path / "in"]), DataConfig()) == first
    assert not opened


def test_only_what_has_changed_is_read_again_though_it_keeps_its_size_and_date(tmp_path, opened):
    raw = write(tmp_path / "in", {"a.txt": "one cat", "b.txt": "two cats", "c.txt": "a dog"})

    def start():
        settle(raw)
        opened.clear()
        return open_data(DataConfig(str(raw))).fingerprint, set(opened)

    first, read = start()
    assert read == {"a.txt", "b.txt", "c.txt"}
    assert start() == (first, set())

    was = (raw / "a.txt").stat()
    (raw / "a.txt").write_text("one bat")
    os.utime(raw / "a.txt", ns=(was.st_atime_ns, was.st_mtime_ns))
    edited, read = start()
    assert edited != first and read == {"a.txt"}

    write(raw, {"d.txt": "a bird"})
    assert start()[1] == {"d.txt"}


def test_a_file_that_is_too_new_to_show_a_further_edit_is_not_remembered(tmp_path, monkeypatch, opened):
    monkeypatch.setattr("raytrainer.storage.local._TICK_S", 60)
    config = DataConfig(str(write(tmp_path / "in", {"a.txt": "one cat"})))
    open_data(config)
    opened.clear()
    open_data(config)
    assert opened


@pytest.mark.slow
@pytest.mark.parametrize("store", ["s3", "gs"])
def test_an_object_is_read_again_only_once_it_is_replaced(request, opened, store):
    folder = Folder.at(request.getfixturevalue(store))
    folder.write("a.txt", b"one cat")
    first = open_data(config := DataConfig(str(folder))).fingerprint
    opened.clear()
    assert open_data(config).fingerprint == first and not opened
    folder.write("a.txt", b"one bat")
    assert open_data(config).fingerprint != first


def test_other_settings_or_a_damaged_cache_mean_reading_again(tmp_path, monkeypatch):
    monkeypatch.setenv("RAYTRAINER_CACHE", str(tmp_path / "cache"))
    raw = write(tmp_path / "in", {"a.csv": "text,title\none,first\ntwo,second\n"})
    settle(raw)
    assert documents(prepare(raw, tmp_path / "a", workers=0)) == ["one", "two"]
    assert documents(prepare(raw, tmp_path / "b", workers=0, column="title")) == ["first", "second"]
    for table in (tmp_path / "cache" / "scans").iterdir():
        table.write_bytes(table.read_bytes()[:200] + bytes(400) + table.read_bytes()[600:])
    assert documents(prepare(raw, tmp_path / "c", workers=0)) == ["one", "two"]


def test_after_a_fault_is_mended_the_files_before_it_are_not_read_again(tmp_path, opened):
    raw = write(tmp_path / "in", {"a.jsonl": '{"text": "a"}\n' * 2, "b.jsonl": '{"text": "b"}\n{"text'})
    settle(raw)
    with pytest.raises(UserError, match=r"b\.jsonl, line 2"):
        open_data(DataConfig(str(raw)))
    write(raw, {"b.jsonl": '{"text": "b"}\n' * 2})
    opened.clear()
    open_data(DataConfig(str(raw)))
    assert opened == {"b.jsonl"}
