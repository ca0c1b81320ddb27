"""The same documents, however they are stored, give the same tokens."""

import csv
import gzip
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from raytrainer.config.data import DataConfig
from raytrainer.data.files import find_files
from raytrainer.data.prepare import scan
from raytrainer.data.prepare.documents import read_spans
from raytrainer.data.prepare.scan import scan_files
from tests.data.support import documents, texts, tokens, write
from tests.support import made_up_text

TEXTS = [
    'She said "hello", and left; nobody|saw\ther.',
    "First line.\n\nThird line, of the naïve 東京 story 🙂",
    *(made_up_text(150, seed) for seed in range(16)),
]
ROWS = [{"id": number, "title": f"Title {number}", "text": text} for number, text in enumerate(TEXTS)]
STORY = "".join(TEXTS)


def lines(rows=ROWS, **options):
    return "".join(json.dumps(row, **options) + "\n" for row in rows)


def table(header=("id", "title", "text"), rows=ROWS, **options):
    file = io.StringIO()
    csv.writer(file, **{"lineterminator": "\n", **options}).writerows([header, *(r.values() for r in rows)])
    return file.getvalue()


def columnar(writer, rows=ROWS, text_type=None):
    held, sink = pa.Table.from_pylist(rows), pa.BufferOutputStream()
    if text_type:
        held = held.set_column(2, "text", held["text"].cast(text_type))
    with writer(sink, held.schema) as file:
        for batch in held.to_batches(5):
            file.write_batch(batch)
    return sink.getvalue().to_pybytes()


def zstd(text):
    return pa.compress(text.encode(), "zstd", asbytes=True)


RECORDS = {
    "escaped.jsonl": lines(),
    "marked.jsonl": lines(ensure_ascii=False).encode("utf-8-sig"),
    "joined.ndjson": lines(ROWS[:3]).encode("utf-8-sig") + lines(ROWS[3:]).encode("utf-8-sig"),
    "windows.JSONL": lines(ensure_ascii=False).replace("\n", "\r\n").encode("utf-16"),
    "blank lines.jsonl": "\n" + lines().replace("\n", "\n  \n").strip(),
    "crlf inside.jsonl": lines().replace("\\n", "\\r\\n"),
    "nulls.jsonl": lines([{"text": None}, *ROWS, {"text": " "}]),
    "lines.json.gz": gzip.compress(lines(ROWS[:7]).encode()) + gzip.compress(lines(ROWS[7:]).encode()),
    "frames.jsonl.zst": zstd(lines(ROWS[:7])) + zstd(lines(ROWS[7:])),
    "packed in secret.jsonl": gzip.compress(lines().encode()),
    "unpacked by a browser.jsonl.gz": lines(),
    "notepad.jsonl.txt": lines(),
    "c4.json-00000-of-00001": lines(),
    "array.json": json.dumps(ROWS),
    "pretty.json": json.dumps(ROWS, indent=2),
    "pretty objects.jsonl": lines(indent=2),
    "strings.json": json.dumps(TEXTS),
    "nested.jsonl": lines([{"id": "a", "page": {"words": text}} for text in TEXTS]),
    "plain.csv": table(),
    "excel.CSV": table(lineterminator="\r\n").encode("utf-8-sig"),
    "old mac.csv": table().replace("\n", "\r"),
    "semicolons.csv": "sep=;\n" + table(delimiter=";"),
    "pipes.csv": table(delimiter="|"),
    "unicode text.csv": table(delimiter="\t", lineterminator="\r\n").encode("utf-16"),
    "tabs.tsv.gz": gzip.compress(table(delimiter="\t").encode()),
    "title.csv": "Stories of the year,,\nExported by,Ann,\n\n" + table(),
    "title, and no known name.csv": "Stories\n\n" + table(("id", "title", "review")),
    "blank rows.csv": table(lineterminator="\n,,\n\n"),
    "header as typed.csv": table((" ID", "Title ", " TEXT ")),
    "quoted.csv": table(quoting=csv.QUOTE_ALL),
    "spaced.csv": table(quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "trailing separator.csv": table(lineterminator=",\n"),
    "joined.csv": table(rows=ROWS[:3]) + "\ufeff" + table(rows=ROWS[3:]),
    "pandas.csv": table(("", "title", "review")),
    "one column.csv": table(["text"], [{"text": text} for text in TEXTS]),
    "groups.parquet": columnar(pq.ParquetWriter),
    "no suffix": columnar(pq.ParquetWriter, text_type=pa.large_string()),
    "stream.arrow": columnar(pa.ipc.new_stream),
    "file.feather": columnar(pa.ipc.new_file, text_type=pa.dictionary(pa.int32(), pa.string())),
    "-é [1] *?\n\udcff.jsonl": lines(),
}
PLAIN = {
    "marked.txt": STORY.encode("utf-8-sig"),
    "windows.TXT": STORY.replace("\n", "\r\n"),
    "old mac.md": STORY.replace("\n", "\r"),
    "little.txt": STORY.replace("\n", "\r\n").encode("utf-16"),
    "big.txt": ("\ufeff" + STORY).encode("utf-16-be"),
    "wide.txt": STORY.encode("utf-32"),
    "story.txt.gz": gzip.compress(STORY.encode("utf-16")),
    "story.zst": zstd(STORY),
    "one record.json": json.dumps({"text": STORY}),
}


def both_splits(corpus):
    return [tokens(corpus, split).tolist() for split in ("train", "val")]


@pytest.mark.slow
@pytest.mark.parametrize("name", RECORDS, ids=ascii)
def test_records_give_the_tokens_of_a_folder_of_their_texts(prepared, small_pieces, name):
    corpus = prepared({name: RECORDS[name]}, val_fraction=0.3)
    clean = prepared({f"{number:02d}.txt": text for number, text in enumerate(TEXTS)}, val_fraction=0.3)
    assert len(corpus.shards("train")) > 1
    assert both_splits(corpus) == both_splits(clean)
    assert documents(corpus) == sorted(TEXTS)


@pytest.mark.slow
@pytest.mark.parametrize("name", PLAIN)
def test_a_text_gives_the_tokens_of_the_clean_file(prepared, small_pieces, name):
    corpus, clean = prepared({name: PLAIN[name]}), prepared({"clean.txt": STORY})
    assert (both_splits(corpus), corpus.fingerprint) == (both_splits(clean), clean.fingerprint)


@pytest.mark.slow
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=25)
@given(
    st.lists(st.text('ab \n",\\]é🙂', max_size=400).map("x{}".format), min_size=2, max_size=12),
    st.sampled_from(["utf-8", "utf-16"]),
)
def test_a_task_can_begin_at_any_span(tmp_path, small_pieces, held, encoding):
    held = held * (1 + 3 * scan.SHARD_BYTES // len("".join(held)))
    rows = [{"text": text} for text in held]
    forms = {"a.txt": "".join(held), "a.csv": table(["text"], rows), "a.json": json.dumps(rows, indent=1)}
    for name, text in forms.items():
        write(tmp_path, {name: text.replace("\n", "\r\n").encode(encoding)})
        spans = scan_files(find_files([tmp_path / name]), DataConfig()).spans
        assert len(spans) > 1
        assert all(span.bookmark for span in spans[1:])
        read = [passage.content for span in spans for passage in next(read_spans([span]))]
        assert ("".join(read) == text) if name == "a.txt" else (read == held)


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1252", "Un café à 5 €"),
        ("cp1251", "Привет мир"),
        ("shift_jis", "東京の表です"),
        ("iso2022_jp", "東京の表です"),
        ("utf-16-le", "Un café"),
    ],
)
def test_a_named_encoding_reads_the_files_that_are_not_unicode(prepared, small_pieces, encoding, text):
    long, row = f"{text}\n" * 200, f"id,text\n1,{text}!\n"
    files = {"old.txt": long.encode(encoding), "old.csv": row.encode(encoding), "new.txt": "naïve 🙂"}
    assert documents(prepared(files, encoding=encoding)) == sorted([long, f"{text}!", "naïve 🙂"])


def test_a_tsv_may_leave_its_quotes_bare(prepared):
    held = ['"Go," she said', 'a 5" nail']
    assert documents(prepared({"a.tsv": "id\ttext\n1\t{}\n2\t{}\n".format(*held)})) == held


def test_a_column_is_chosen_by_any_spelling_and_at_any_depth(prepared):
    titles = sorted(row["title"] for row in ROWS)
    assert documents(prepared({"a.csv": table()}, column="Title")) == titles
    nested = [{"text": "no", "meta": {"title": title}} for title in titles]
    for name, content in {"a.jsonl": lines(nested), "a.parquet": columnar(pq.ParquetWriter, nested)}.items():
        corpus = prepared({name: content}, column="meta.title")
        assert documents(corpus) == titles
        assert "columns: meta.title" in corpus.describe()


def test_a_title_does_not_stand_in_for_texts_that_begin_empty(prepared):
    corpus = prepared({"a.jsonl": lines([{"title": "A title", "text": ""}] * 150 + ROWS)})
    assert documents(corpus) == sorted(TEXTS)
    assert "skipped empty records: 150" in corpus.describe()


def test_a_saved_dataset_is_its_arrow_files(prepared):
    arrow = columnar(pa.ipc.new_stream)
    corpus = prepared(
        {
            "README.md": "A dataset card",
            "dataset_dict.json": '{"splits": ["train"]}',
            "train/state.json": '{"_data_files": [{"filename": "data-00000-of-00001.arrow"}]}',
            "train/dataset_info.json": '{"description": "Some stories that were made up"}',
            "train/data-00000-of-00001.arrow": arrow,
            "train/cache-1f2e.arrow": arrow,
            "train/stats.json": '{"about": "How these were counted"}',
        }
    )
    assert documents(corpus) == sorted(TEXTS)


def test_in_a_source_tree_settings_and_tables_are_text(prepared):
    files = {
        "main.py": made_up_text(2000),
        "README.md": "About it",
        "package.json": '{"name": "it", "text": "a label"}',
        "tsconfig.json": '{ // a comment\n"strict": true}',
        "menu.json": '[{"text": "Open"}, {"rule": true}]',
        "tests/sizes.csv": "name,size\nsmall,1\n",
    }
    corpus = prepared(files | {"tests/notes.jsonl": '{"text": "A note"}'})
    assert documents(corpus) == sorted([*files.values(), "A note"])
    assert "read as plain text: menu.json, package.json, tsconfig.json, sizes.csv" in corpus.describe()


def test_twins_share_a_split_across_formats(prepared):
    files = {"a.jsonl": lines(), "b.csv": table().encode("utf-16"), "c.parquet": columnar(pq.ParquetWriter)}
    corpus = prepared(files | {"d.txt": TEXTS[1].replace("\n", "\r\n")}, val_fraction=0.5)
    train, val = (set(texts(corpus, split)) for split in ("train", "val"))
    assert (train & val, train | val) == (set(), set(TEXTS))
    assert min(len(train), len(val)) > 3


def test_the_summary_counts_documents_bytes_and_skips(prepared):
    files = {"a.txt": "é" * 50, "b.txt": "x" * 98, ".git/config": "x", ".venv/a": "x"}
    said = prepared(files | {f"{n}.png": b"\x89PNG\0" for n in range(7)}).describe().splitlines()
    assert said[3:] == [
        "documents: 2",
        "bytes a token: 0.99",
        "skipped as hidden: .git, .venv",
        "skipped as binary: 0.png, 1.png, 2.png, 3.png, 4.png and 2 more",
    ]
