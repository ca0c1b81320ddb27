import gzip
import io
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from raytrainer import UserError
from raytrainer.data.readers import streams

GOOD = '{"text": "fine"}\n'


def parquet(**columns):
    file = io.BytesIO()
    pq.write_table(pa.table(columns), file, compression="zstd")
    return file.getvalue()


@pytest.fixture(autouse=True)
def low_limits(monkeypatch, small_pieces):
    monkeypatch.setattr(streams, "RECORD_CHARACTERS", 5000)
    monkeypatch.setattr(streams, "FREE_EXPANSION", 10_000)


FAULTS = [
    ("a.jsonl", GOOD * 150 + '{"text": "open}\n' + GOOD, "a.jsonl, line 151: not valid JSON"),
    ("a.jsonl", GOOD + '\n{"text": "open"\n' + GOOD, "a.jsonl, line 3: not valid JSON"),
    ("a.jsonl", GOOD + '{"text": "cut', "a.jsonl, line 2: not valid JSON"),
    ("a.jsonl", GOOD + '{"title": "no"}\n', "a.jsonl, line 2: the record has no text"),
    ("a.jsonl", GOOD + '{"text": 5}\n', "a.jsonl, line 2: text is int, not text"),
    ("a.jsonl", GOOD + '{"text": "\\ud83d"}\n', "a.jsonl, line 2: the text holds '\\ud83d'"),
    ("a.jsonl", GOOD + '{"id": ' + "1" * 4400 + "}\n", "a.jsonl, line 2: a number has too many digits"),
    ("a.jsonl", GOOD.encode() * 30 + b'{"text": "caf\xe9"}', "a.jsonl, line 31, is not UTF-8"),
    ("a.json", '[\n{"text": "a"},\n{\n"text": b}]', "line 3: not valid JSON (Expecting value in line 4)"),
    ("a.json", '[{"text": "a"},\n{"text": "b"}', "a.json, line 2: the array is not closed"),
    ("a.json", '{"name": "my set", "data": [{"text": "a"}]}', "--data.column to one of: name, data"),
    ("a.csv", 'id,text\n1,"two\nlines"\n2,one, two\n', "a.csv, line 4: the row has 3 cells"),
    ("a.csv", 'Title\n\nid,text\n1,fine\n2,"open\n3,more\n', "a.csv, line 5: a quote is not closed"),
    ("a.csv", "id,text\n1,two\nlines\n", "a.csv, line 3: the record has no text"),
    ("a.csv", "1,It was late.\n2,We left.\n", "a.csv has no header"),
    ("a.csv", "id,english,french\n1,a cat,un chat\n", "--data.column to one of: id, english, french"),
    ("a.csv", "id,title,text\n1,A title,\n", "a.csv is empty in its column text"),
    ("a.csv", "id,text\n", "a.csv has no records"),
    ("a.parquet", parquet(id=[1], en=["a cat"], fr=["un chat"]), "--data.column to one of: id, en, fr"),
    ("a.parquet", parquet(text=["a", "b"])[:-9], "a.parquet is damaged"),
    ("a.arrow", b"\xff\xff\xff\xff\x10\0\0\0short", "a.arrow is damaged"),
    ("a.txt.gz", gzip.compress(b"some text" * 9)[:-12], "a.txt.gz is damaged or cut short"),
    ("a.txt", "one\ncafé".encode("cp1252"), "a.txt, line 2, is not UTF-8"),
    ("a.txt", "東京".encode("iso2022_jp"), "a.txt is ISO-2022"),
    ("a.txt", "words".encode("utf-16-le"), "--data.encoding utf-16-le"),
    ("a.txt", "words".encode("utf-16")[:-1], "is not UTF-16"),
    ("a.txt", "words " * 900 + "\0", "a.txt is binary"),
    # The limits
    ("a.jsonl", GOOD + '{"text": "' + "x" * 9000, "a.jsonl, line 2: the record is longer than 5,000"),
    ("a.csv", 'text\nfine\n"' + "x\n" * 9000, "a.csv, line 3: the record is longer than 5,000"),
    ("a.parquet", parquet(text=["a", "x" * 5001]), "a.parquet, row 2: the record is longer than 5,000"),
    (
        "a.jsonl",
        GOOD + '{"a":' * 101 + "1" + "}" * 101,
        "a.jsonl, line 2: the record is nested more than 100",
    ),
    ("a.json", "[" * 4000, "a.json, line 1: the record is nested more than 100"),
    ("a.txt.gz", gzip.compress(b"x" * 10**6), "expands to more than 200 times"),
    ("a.parquet", parquet(text=["x" * 10**6]), "expands to more than 200 times"),
    ("a.parquet", parquet(text=["x" * 500] * 5000), "expands to more than 200 times"),
]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "content", "said"), FAULTS, ids=[said for _, _, said in FAULTS])
def test_a_fault_is_one_line_that_says_where(prepared, name, content, said):
    with pytest.raises(UserError, match=re.escape(said)) as caught:
        prepared({name: content})
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("bad", "said"),
    [(GOOD + "{", "b.jsonl, line 2"), (b'{"text": "\xe9"}', "not UTF-8"), ('{"a": "x", "b": "y"}', "a, b")],
)
def test_a_file_of_a_dataset_is_never_dropped_in_silence(prepared, bad, said):
    with pytest.raises(UserError, match=said):
        prepared({"a.jsonl": GOOD, "b.jsonl": bad})


@pytest.mark.parametrize(("name", "bad"), [("b.jsonl", GOOD + "{"), ("b.csv", "id,text\n1,one, two\n")])
def test_a_bad_record_is_reported_among_plain_files_too(prepared, name, bad):
    with pytest.raises(UserError, match=f"{name}, line 2"):
        prepared({"book.txt": "words " * 100, name: bad})


@pytest.mark.parametrize(
    ("name", "options", "said"),
    [
        ("a.jsonl", {"column": "body"}, "has no column body; set --data.column to one of: text"),
        ("a.txt", {"column": "body"}, "no file has records with the column body"),
        ("a.txt", {"encoding": "klingon"}, "data.encoding klingon is unknown"),
        ("a.txt", {"encoding": "base64"}, "data.encoding base64 is unknown"),
    ],
)
def test_a_wrong_option_is_named(prepared, name, options, said):
    with pytest.raises(UserError, match=said):
        prepared({name: GOOD}, **options)
