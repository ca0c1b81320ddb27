import os
import pickle
import shutil

import numpy as np
import pytest

from raytrainer import UserError, evaluate, load, prepare, resume, train
from raytrainer.config.data import DataConfig
from raytrainer.data.corpus import Corpus
from raytrainer.data.mixture import open_data
from raytrainer.storage import Folder
from raytrainer.tokenizers.subword import SubwordTokenizer
from tests.storage.test_safe_pickle import Call
from tests.support import assert_same_run, made_up_text

TEXT = made_up_text(9000)
IDS = np.frombuffer(TEXT.encode(), np.uint8) % 128


def npy(kind):
    return lambda path, ids: np.save(f"{path}.npy", ids.astype(kind))


def bare(kind):
    return lambda path, ids: ids.astype(kind).tofile(f"{path}.bin")


def llm_c(magic=20240520, version=1, kind="<u2"):
    def write(path, ids):
        header = np.array([magic, version, len(ids), *[0] * 253], "<i4")
        path.with_suffix(".bin").write_bytes(header.tobytes() + ids.astype(kind).tobytes())

    return write


def write_shards(folder, write=None, ids=IDS):
    folder.mkdir(exist_ok=True)
    for name, part in zip(
        ("web_train_1", "web_train_2", "web_val_0"), np.split(ids, [3000, 8000]), strict=True
    ):
        (write or npy("u2"))(folder / name, part)
    return folder


def write_nanogpt(folder, characters):
    ids = {letter: number for number, letter in enumerate(characters)}
    tokens = np.array([ids[letter] for letter in TEXT], np.uint16)
    folder.mkdir()
    tokens[:8000].tofile(folder / "train.bin")
    tokens[8000:].tofile(folder / "val.bin")
    meta = {"vocab_size": len(ids), "stoi": ids, "more": Call(os.mkdir, str(folder / "ran"))}
    (folder / "meta.pkl").write_bytes(pickle.dumps(meta))
    (folder / "input.txt").write_text(TEXT * 5)
    return folder


def opened(path, tokenizer="byte"):
    data = open_data(DataConfig(str(path), tokenizer=tokenizer))
    return data if isinstance(data, Corpus) else data.build(data.cache)


def tokens(corpus, split):
    stream = corpus.stream(split)
    return stream.read(np.array([0]), len(stream))[0].tolist()


@pytest.mark.parametrize(
    "write",
    [
        *map(npy, ["i1", "u1", "i2", ">u2", "i4", "u4", "i8", ">u8"]),
        *map(bare, ["u2", "u4", "i8"]),
        llm_c(),
        llm_c(20240801, 7, "<u4"),
    ],
)
def test_every_format_gives_the_same_corpus_and_nothing_is_copied(tmp_path, write):
    corpus = opened(write_shards(tmp_path / "in", write))
    assert (tokens(corpus, "train"), tokens(corpus, "val")) == (IDS[:8000].tolist(), IDS[8000:].tolist())
    assert corpus.fingerprint == opened(write_shards(tmp_path / "plain")).fingerprint
    assert [name for name in corpus.folder.names() if not name.startswith(".")] == ["manifest.json"]


@pytest.mark.parametrize("characters", [sorted(set(TEXT)), sorted(set(TEXT), reverse=True)])
def test_nanogpts_characters_are_read_without_running_code(tmp_path, characters):
    corpus = opened(write_nanogpt(tmp_path / "in", characters), tokenizer=None)
    assert corpus.tokenizer().decode(tokens(corpus, "train") + tokens(corpus, "val")) == TEXT
    assert not (tmp_path / "in" / "ran").exists()
    with pytest.raises(UserError, match=r"characters, but data\.tokenizer is byte"):
        opened(tmp_path / "in")


def test_an_unnamed_tokenizer_is_guessed_aloud_unless_the_file_names_it(tmp_path, caplog, monkeypatch):
    fetched, subword = [], SubwordTokenizer.train([TEXT], 300)
    monkeypatch.setattr(SubwordTokenizer, "fetch", lambda name: fetched.append(name) or subword)
    assert opened(write_shards(tmp_path / "a", llm_c()), None).tokenizer().kind == "subword"
    assert not caplog.text
    open_data(DataConfig(str(tmp_path / "a")), subword)
    assert "says that it holds GPT-2's tokens" in caplog.text
    assert opened(write_shards(tmp_path / "b"), None).tokenizer().kind == "byte"
    assert opened(write_shards(tmp_path / "c", ids=IDS + np.int32(160)), None).tokenizer().kind == "subword"
    assert fetched == ["openai-community/gpt2"] * 2
    assert "tokenizer byte;" in caplog.text and "gpt2;" in caplog.text
    with pytest.raises(UserError, match="name it as the tokenizer"):
        opened(write_shards(tmp_path / "d", ids=IDS + np.int32(60_000)), None)


@pytest.mark.slow
def test_a_run_on_shards_in_a_bucket_equals_one_on_their_prepared_copy(tmp_path, tiny, s3):
    shards = write_shards(tmp_path / "in", llm_c())
    for file in shards.iterdir():
        Folder.at(s3).write(file.name, file.read_bytes())
    prepare(shards, tmp_path / "copy", tokenizer="byte", workers=0)
    shutil.rmtree(shards)
    paths = {"bucket": s3, "copy": tmp_path / "copy"}
    runs = [
        train(tiny({"data.path": path, "data.tokenizer": "byte"}, f"run-{name}")).dir
        for name, path in paths.items()
    ]
    assert_same_run(*runs)
    assert evaluate(runs[1], f"{s3}/web_val_0.bin") == evaluate(runs[1], windows=0)


@pytest.mark.slow
def test_moved_shards_resume_and_changed_ones_do_not(tmp_path, tiny):
    run = train(tiny({"data.path": write_nanogpt(tmp_path / "in", sorted(set(TEXT)))})).dir
    assert set(load(run).generate("The", max_tokens=9)) <= set(TEXT)
    moved = (tmp_path / "in").rename(tmp_path / "moved")
    with pytest.raises(UserError, match=r"in/train\.bin is missing; put it back"):
        resume(run, {"train.steps": 12})
    assert resume(run, {"train.steps": 12, "data.path": moved}).step == 12
    np.fromfile(moved / "train.bin", np.uint16)[::-1].tofile(moved / "train.bin")
    with pytest.raises(UserError, match=r"--allow-change data\.path"):
        resume(run, {"train.steps": 14})


@pytest.mark.parametrize(("kind", "wrong"), [("u2", 257), ("i2", -1), ("u8", 2**63 + 5)])
@pytest.mark.parametrize("position", [10, 2500], ids=["at the start", "once it is read"])
def test_an_id_beyond_the_vocabulary_names_its_shard(tmp_path, tiny, monkeypatch, kind, wrong, position):
    monkeypatch.setattr("raytrainer.data.prepare.token_files._SAMPLE_TOKENS", 0)
    ids = IDS.astype(kind)
    ids[3000 + position] = wrong
    values = {"data.path": write_shards(tmp_path / "in", npy(kind), ids), "data.tokenizer": "byte"}
    with pytest.raises(UserError, match=rf"web_train_2\.npy has the id {wrong} at position {position},"):
        train(tiny(values | {"train.epochs": 2}))
    assert (tmp_path / "run").exists() == (position == 2500)


@pytest.mark.parametrize("write", [npy("u2"), bare("u2"), llm_c()])
def test_a_shard_that_was_cut_short_is_named(tmp_path, write):
    (file,) = write_shards(tmp_path, write).glob("*_2.*")
    corpus = opened(tmp_path)
    os.truncate(file, file.stat().st_size - 1)
    for read in (lambda: opened(tmp_path), lambda: tokens(corpus, "train")):
        with pytest.raises(
            UserError, match=rf"{file.name} (has [\d,]+ bytes|is cut short|has become shorter)"
        ):
            read()


@pytest.mark.parametrize("content", [b"", b"version https://git-lfs.github.com/spec/v1\nsize 1234\n\n"])
def test_what_a_failed_download_leaves_is_no_shard(tmp_path, content):
    (write_shards(tmp_path, bare("u2")) / "web_train_2.bin").write_bytes(content)
    with pytest.raises(UserError, match=r"web_train_2\.bin is empty, or holds text"):
        opened(tmp_path)


def test_other_bin_files_do_not_hide_the_text_beside_them(tmp_path):
    for name in ("training_args.bin", "evaluation.bin", "pretrained.bin"):
        (tmp_path / name).write_bytes(bytes(50_000))
    (tmp_path / "notes.txt").write_text(TEXT)
    assert not opened(tmp_path, None).is_in_place


def test_names_or_folders_give_the_split_and_a_test_shard_is_left_out(tmp_path):
    for name in ("Train/0.NPY", "validation/0.npy", "test.npy"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        with (tmp_path / name).open("wb") as file:
            np.save(file, IDS[: 100 * len(name)])
    assert "train: 1,100 tokens\nval: 1,600 tokens" in opened(tmp_path).describe()
    np.save(tmp_path / "more.npy", IDS)
    with pytest.raises(UserError, match=r"more\.npy must have either train or val"):
        opened(tmp_path)
