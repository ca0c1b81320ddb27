import numpy as np
import pytest

from raytrainer import UserError, load, load_config, prepare, train
from raytrainer.config.data import DataConfig
from raytrainer.data.mixture import open_data
from raytrainer.tokenizers.codec import CodecLayout
from tests.audio.test_snac import saved
from tests.music import FOUR_LEVELS, random_codes
from tests.support import TINY, events


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    def refuse(*args, **kwargs):
        raise ConnectionError

    monkeypatch.setattr("huggingface_hub.snapshot_download", refuse)


def write_shards(folder, layout=FOUR_LEVELS, chunks=5):
    folder.mkdir(exist_ok=True)
    tokens = layout.flatten(random_codes(layout, 144 * chunks)).astype(np.int16)
    np.save(folder / "festival_train_000.npy", tokens)
    np.save(folder / "festival_val_000.npy", tokens[100 : 2 * layout.chunk_tokens + 5])
    return tokens


def test_tokens_are_kept_from_the_first_separator(tmp_path, monkeypatch):
    monkeypatch.setattr("raytrainer.data.prepare.token_files._SHARD_TOKENS", 5000)
    tokens = write_shards(tmp_path / "in")
    corpus = prepare(tmp_path / "in", tmp_path / "data", tokenizer="snac_32khz", workers=0)
    for split, expected in {"train": tokens, "val": tokens[2161 : 2 * 2161 + 5]}.items():
        stream = corpus.stream(split)
        assert stream.read(np.array([0]), len(stream))[0].tolist() == expected.tolist()
        assert stream.document_starts().tolist() == [0]
    assert (corpus.tokenizer().sample_rate, corpus.tokenizer().vocab_size) == (32_000, 16389)


@pytest.mark.parametrize(("layout", "rate"), [(FOUR_LEVELS, 44_100), (CodecLayout((1, 2, 4), 4096), 24_000)])
def test_an_unnamed_codec_follows_the_levels(tmp_path, caplog, layout, rate):
    write_shards(tmp_path / "in", layout)
    assert prepare(tmp_path / "in", tmp_path / "data", workers=0).tokenizer().sample_rate == rate
    assert ("snac_32khz" in caplog.text) == (rate == 44_100)


@pytest.mark.slow
def test_shards_train_with_no_download_and_a_failed_sample_is_reported(tmp_path):
    write_shards(tmp_path / "in")
    values = {"data.path": tmp_path / "in", "run.dir": tmp_path / "run", "model.context": 48}
    status = train(load_config("music-tiny", TINY | values | {"train.steps": 1, "sample.count": 1}))
    assert status.state == "finished"
    assert "cannot fetch the codec" in str(events(tmp_path / "run", "sample_failed"))


@pytest.mark.slow
def test_a_model_of_shards_fetches_its_codec_to_make_sound(tmp_path, monkeypatch):
    write_shards(tmp_path / "in", CodecLayout((1, 2, 4), 4096))
    values = {
        "data.path": tmp_path / "in",
        "run.dir": tmp_path / "run",
        "model.context": 24,
        "train.steps": 1,
    }
    model = load(train(load_config("music-tiny", TINY | values)).dir)
    sound = model.generate_sound(seconds=0.1)
    assert sound.codes.shape == (2, 7)
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *args, **kwargs: saved(tmp_path, "24khz"))
    assert len(sound.samples) == 2400


def changed(tokens, position, token):
    tokens[position] = token
    return tokens


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda tokens: changed(tokens, 8645, 9000), "has 9000 at position 8645, where 0 to 4095 belongs"),
        (lambda tokens: tokens[tokens != 4097], "has no separator"),
        (lambda tokens: tokens.reshape(5, -1), "give a flat array of integers"),
        (lambda tokens: tokens.astype(object), "not an array of numbers"),
    ],
)
def test_a_shard_that_breaks_the_layout_is_named(tmp_path, spoil, message):
    np.save(tmp_path / "in" / "more_train.npy", spoil(write_shards(tmp_path / "in")))
    with pytest.raises(UserError, match=rf"more_train\.npy.*{message}"):
        prepare(tmp_path / "in", tmp_path / "data", workers=0)


def test_a_break_in_the_middle_of_a_large_shard_is_named_when_it_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr("raytrainer.data.prepare.token_files._SAMPLE_TOKENS", 0)
    tokens = write_shards(tmp_path)
    np.save(tmp_path / "festival_train_000.npy", changed(tokens, 4323, 9000)[7:])
    plan = open_data(DataConfig(str(tmp_path)))
    stream = plan.build(plan.cache).stream("train")
    assert stream.read(np.array([5]), 2000)[0].tolist() == tokens[2166:4166].tolist()
    with pytest.raises(UserError, match=r"train_000\.npy has 9000 at position 4316, where 0 to 4095 belongs"):
        stream.read(np.array([2100]), 100)


def test_both_splits_are_needed(tmp_path):
    write_shards(tmp_path / "in")
    (tmp_path / "in" / "festival_val_000.npy").unlink()
    with pytest.raises(UserError, match="with val in its name"):
        prepare(tmp_path / "in", tmp_path / "data", workers=0)
