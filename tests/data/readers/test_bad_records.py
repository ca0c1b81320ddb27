import json
import re

import pyarrow as pa
import pytest

from raytrainer import UserError
from raytrainer.config.data import DataConfig
from raytrainer.data.mixture import open_data
from raytrainer.data.readers import streams
from tests.data.readers.test_faults import parquet
from tests.data.support import documents, write

TEXTS = [f"document {number}" for number in range(120)]
LINES = [json.dumps({"text": text}).encode() for text in TEXTS]
ROWS = [f"{number},{text}".encode() for number, text in enumerate(TEXTS)]


@pytest.fixture(autouse=True)
def low_limits(monkeypatch, small_pieces):
    monkeypatch.setattr(streams, "RECORD_CHARACTERS", 500)


def spoiled(good, bad):
    """`bad` among the first records, from which the columns are guessed, in a later span, and at the end."""
    return b"\n".join([*good[:2], bad, *good[2:110], bad, *good[110:], bad])


def listed(corpus):
    return corpus.folder.read("bad_records.txt").decode().splitlines()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "bad", "said"),
    [
        ("a.jsonl", b'{"text": "open', "not valid JSON"),
        ("a.json", b'{"text": "open"', "not valid JSON"),
        ("a.jsonl", b"[ERROR] the crawler stopped", "not valid JSON"),
        ("a.jsonl", b'{"title": "no"}', "has no text"),
        ("a.jsonl", b'{"text": 5}', "not text"),
        ("a.jsonl", b'{"text": "caf\xe9"}', "not UTF-8"),
        ("a.jsonl", b'{"text": "' + b"x" * 5000 + b'"}', "longer than 500"),
        ("a.jsonl", b'{"text":' + b"[" * 101 + b"]" * 101 + b"}", "nested more than"),
        ("a.csv", b"7,one, two", "has 3 cells"),
        ("a.csv", b'7,"one" two', "a quote is not closed"),
        ("a.csv", b"7,caf\xe9", "not UTF-8"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_bad_records_within_the_allowance_are_skipped_and_listed(prepared, name, bad, said):
    header, good = (b"id,text\n", ROWS) if name == "a.csv" else (b"", LINES)
    files = {name: header + spoiled(good, bad)}
    corpus = prepared(files, max_bad_records=3)
    assert documents(corpus) == sorted(TEXTS)
    assert corpus.fingerprint == prepared({name: header + b"\n".join(good)}).fingerprint
    assert "skipped bad records: 3" in corpus.describe()
    lines = [int(re.search(rf"{name}, line (\d+): .*{said}", fault)[1]) for fault in listed(corpus)]
    assert lines == [line + bool(header) for line in (3, 112, 123)]
    with pytest.raises(UserError, match=r"line 12[34]: .*raise data\.max_bad_records"):
        prepared(files, max_bad_records=2)


def test_a_row_of_parquet_is_skipped(prepared):
    column = pa.array([b"one", b"caf\xe9", b"two"]).view(pa.string())
    corpus = prepared({"a.parquet": parquet(text=column)}, max_bad_records=1)
    assert documents(corpus) == ["one", "two"]
    assert "row 2" in listed(corpus)[0]


def test_the_allowance_is_for_all_files_together_and_none_by_default(prepared):
    files = dict.fromkeys(("a.jsonl", "b.jsonl"), spoiled(LINES, b"{"))
    with pytest.raises(UserError, match=r"b\.jsonl, line 123"):
        prepared(files, max_bad_records=5)
    with pytest.raises(UserError, match=r"a\.jsonl, line 3: .*--data\.max_bad_records"):
        prepared(files)


def test_a_table_that_reads_whole_without_quoting_loses_no_row(prepared):
    table = {"a.tsv": 'id\ttext\n1\t"Hi," she said.\n2\tfine\n'}
    assert documents(prepared(table, max_bad_records=9)) == ['"Hi," she said.', "fine"]


@pytest.mark.parametrize(
    "files",
    [
        {"a.json": '[\n{"text": "a"},\n{"text": b,\n"x": 1},\n{"text": "c"}]'},
        {"a.csv": 'id,text\n1,a\n2,b\n3,"open\n4,c\n5,d\n'},
        {"a.jsonl": "{\n{\n"},
    ],
)
def test_a_fault_that_may_hide_other_records_is_never_skipped(prepared, files):
    with pytest.raises(UserError, match="line"):
        prepared(files, max_bad_records=99)


def test_cached_data_still_names_what_was_skipped(tmp_path, caplog):
    write(tmp_path, {"a.jsonl": spoiled(LINES, b"{")})
    config = DataConfig(path=str(tmp_path / "a.jsonl"), max_bad_records=3)
    plan = open_data(config, None)
    plan.build(plan.cache)
    caplog.clear()
    assert len(listed(open_data(config, None))) == 3
    assert "a.jsonl, line 112" in caplog.text
