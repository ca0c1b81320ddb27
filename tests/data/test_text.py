import numpy as np
import pytest

from raytrainer import UserError, prepare
from raytrainer.config.data import DataConfig
from raytrainer.data.corpus import Corpus
from raytrainer.data.dataset import TokenDataset
from raytrainer.data.mixture import open_data
from tests.data.support import texts, tokens, write
from tests.support import made_up_text


@pytest.mark.parametrize("tokenizer", ["byte", "char", "bpe"])
def test_documents_come_back_whole_and_each_from_one_split(tmp_path, small_pieces, tokenizer):
    originals = {f"in/{seed % 3}/{seed}.txt": made_up_text(700, seed) for seed in range(20)}
    write(tmp_path, originals)
    corpus = prepare(tmp_path / "in", tmp_path / "out", tokenizer=tokenizer, vocab_size=300, workers=0)
    assert len(corpus.shards("train")) > 3
    assert sorted(texts(corpus, "train") + texts(corpus, "val")) == sorted(originals.values())


def test_cutting_into_pieces_changes_no_token(tmp_path, small_pieces):
    write(tmp_path, {"in/a": made_up_text(3000), "in/b": made_up_text(3000, 1).replace("\n", " ")})
    corpus = prepare(tmp_path / "in", tmp_path / "out", tokenizer="bpe", vocab_size=300, workers=0)
    for split in ("train", "val"):
        assert list(tokens(corpus, split)[:-1]) == list(corpus.tokenizer().encode(texts(corpus, split)[0]))


def test_a_single_document_gives_its_last_tenth_without_cutting_a_character(tmp_path, small_pieces):
    story = "語" * 1001
    corpus = prepare(write(tmp_path, {"a.txt": story}) / "a.txt", tmp_path / "out", workers=0)
    train, val = (corpus.tokenizer().decode(tokens(corpus, split)) for split in ("train", "val"))
    assert (train + val, len(val)) == (story, 101)


def test_the_split_is_stable_as_files_are_added_and_keeps_twins_together(tmp_path):
    write(tmp_path, {f"in/{n}.txt": f"document {n}" for n in range(60)})
    before = set(texts(prepare(tmp_path / "in", tmp_path / "a", workers=0), "val"))
    write(tmp_path, {f"in/more/{n}.txt": f"document {n}" for n in range(90)})
    after = prepare(tmp_path / "in", tmp_path / "b", workers=0)
    assert before <= set(texts(after, "val"))
    assert not set(texts(after, "val")) & set(texts(after, "train"))


@pytest.mark.parametrize("fraction", [0.0001, 0.9999])
def test_each_side_gets_a_document(tmp_path, fraction):
    write(tmp_path, {"in/a": "one", "in/b": "two"})
    corpus = prepare(tmp_path / "in", tmp_path / "out", val_fraction=fraction, workers=0)
    assert sorted(texts(corpus, "train") + texts(corpus, "val")) == ["one", "two"]


def test_a_book_beside_a_note_always_trains(tmp_path):
    for seed in range(8):
        write(tmp_path, {"in/book": made_up_text(2000, seed), "in/note": f"note {seed}"})
        assert texts(prepare(tmp_path / "in", tmp_path / str(seed), workers=0), "val") == [f"note {seed}"]


def test_a_folder_skips_and_names_what_is_not_text(tmp_path):
    files = {
        "a": b"\xef\xbb\xbfone\r\n",
        "b": "two",
        "c.png": b"\x89\0",
        "d": "",
        "e": b"caf\xe9",
        ".git/f": "x",
    }
    corpus = prepare(write(tmp_path / "in", files), tmp_path / "in" / "out", workers=0)
    assert sorted(texts(corpus, "train") + texts(corpus, "val")) == ["one\n", "two"]
    for said in ("skipped as binary: c.png", "skipped as empty: d", "skipped as not UTF-8: e"):
        assert said in corpus.describe()
    assert prepare(tmp_path / "in", tmp_path / "in" / "out", workers=0) == corpus  # its output is no input


def test_an_output_folder_that_holds_anything_else_is_left_alone(tmp_path, text_file):
    write(tmp_path, {"out/notes.txt": "mine"})
    with pytest.raises(UserError, match="holds other files"):
        prepare(text_file, tmp_path / "out", workers=0)
    prepare(text_file, tmp_path / "bytes", workers=0)
    with pytest.raises(UserError, match="holds other prepared data"):
        prepare(text_file, tmp_path / "bytes", tokenizer="char", workers=0)


def test_raw_files_are_cached_by_content_tokenizer_and_split(tmp_path):
    write(tmp_path, {"a.txt": made_up_text(900, 77), "copy.txt": made_up_text(900, 77), "b.txt": "other"})

    def cached(name, tokenizer=None, **keys):
        return isinstance(open_data(DataConfig(str(tmp_path / name), **keys), tokenizer), Corpus)

    keys = {"path": str(tmp_path / "a.txt"), "tokenizer": "char"}
    plan = open_data(DataConfig(**keys))
    fitted = plan.build(plan.cache).tokenizer()
    assert isinstance(open_data(DataConfig(**keys)), Corpus)
    assert cached("copy.txt", fitted)
    assert not any([cached("a.txt"), cached("b.txt", fitted), cached("a.txt", fitted, val_fraction=0.2)])


def test_windows_make_each_token_a_target_once_across_shards(tmp_path, small_pieces):
    corpus = prepare(write(tmp_path, {"a": made_up_text(5000)}) / "a", tmp_path / "out", workers=0)
    windows = TokenDataset(corpus.stream("train"), context=150, ragged=True)
    shuffled = np.random.default_rng(0).permutation(len(windows))
    rows = windows.read(shuffled)["tokens"][np.argsort(shuffled)]
    targets = rows[:, 1:].ravel()
    assert list(targets[targets >= 0]) == list(tokens(corpus, "train")[1:])
    assert list(rows[1:, 0]) == list(rows[:-1, -1])


def test_a_damaged_or_missing_shard_is_named(tmp_path, text_file):
    corpus = prepare(text_file, tmp_path / "out", workers=0)
    shard = tmp_path / "out" / "train-00000.tokens.npy"
    content = bytearray(shard.read_bytes())
    content[len(content) // 2] ^= 0xFF
    shard.write_bytes(content)
    with pytest.raises(UserError, match=r"train-00000\.tokens\.npy"):
        tokens(corpus, "train")
    shard.unlink()
    with pytest.raises(UserError, match="is missing"):
        Corpus.open(corpus.folder)


def test_a_split_far_from_the_one_asked_for_is_named(prepared, caplog):
    prepared({f"{seed}.txt": made_up_text(100, seed) for seed in range(300)})
    assert not caplog.text
    prepared({"book.txt": made_up_text(9699), "notes.txt": made_up_text(299, 1)})
    assert "3% of the tokens are held out, not the 10% of data.val_fraction" in caplog.text


def test_bpe_is_fitted_on_pieces_of_an_unbroken_line_and_still_encodes_it_whole(prepared):
    corpus = prepared({"a.txt": "A" * 2**15}, tokenizer="bpe")
    assert max(map(len, corpus.tokenizer().token_bytes)) == 1024
    assert len(corpus.tokenizer().backend.pre_tokenizer.pre_tokenize_str("A" * 5000)) == 1
    assert texts(corpus, "train")[0] + texts(corpus, "val")[0] == "A" * 2**15
