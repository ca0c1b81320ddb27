import math
import shutil

import numpy as np
import pytest

from raytrainer import UserError, evaluate, export, load_config, prepare, resume, train
from raytrainer.config import Config
from raytrainer.data.corpus import Corpus
from raytrainer.data.sampler import batch_sampler_for
from raytrainer.storage import Folder
from raytrainer.training.run_dir import read_config
from tests.support import TINY, assert_same_run, json_lines, made_up_text, series
from tests.training.support import spec_of, train_here, train_on_gloo


@pytest.fixture
def sources(tmp_path):
    (tmp_path / "story.txt").write_text(made_up_text(6000))
    (tmp_path / "digits.txt").write_text("".join(map(str, np.random.default_rng(0).integers(10, size=3000))))
    return {tmp_path / "story.txt": 3, tmp_path / "digits.txt": 1}


def test_batches_follow_the_weights_in_one_alphabet(tiny, sources):
    job = spec_of(tiny({"data.mix": sources, "data.tokenizer": "char"}))
    windows = job.task.training_dataset(job.corpus)
    for batch in batch_sampler_for(windows, 8, seed=0).at(range(5), range(8)):
        texts = map(job.task.tokenizer.decode, windows.read(batch)["tokens"])
        assert sum(text.isdigit() for text in texts) == 2
    assert all(folder.has(name) for folder, name in job.corpus.probes()) and len(job.corpus.probes()) == 2


@pytest.mark.slow
@pytest.mark.parametrize(("weighted", "share"), [(True, 0.75), (False, 0.5)])
def test_validation_gives_each_source_and_their_mean(tmp_path, tiny, sources, weighted, share):
    run = train(tiny({"data.mix": sources, "eval.weighted": weighted, "eval.windows": None})).dir
    last = json_lines(run)[-1]
    assert last["val/loss"] == pytest.approx(
        share * last["val/story/loss"] + (1 - share) * last["val/digits/loss"]
    )
    assert last["val/perplexity"] == pytest.approx(math.exp(last["val/loss"]))
    assert evaluate(run) == pytest.approx(
        {key: last[key] for key in last if key.startswith(("val/", "step"))}
    )
    prepare(tmp_path / "digits.txt", tmp_path / "alone", workers=0)
    assert evaluate(run, tmp_path / "alone")["val/loss"] == pytest.approx(last["val/digits/loss"])
    export(run, tmp_path / "export")
    assert "story" not in (tmp_path / "export" / "manifest.json").read_text()


def test_a_source_of_no_weight_is_only_validated(tmp_path, tiny, sources):
    job = spec_of(tiny({"data.mix": sources | {tmp_path / "digits.txt": 0}}))
    train_here(job)
    assert list(job.task.training_dataset(job.corpus).parts) == ["story"]
    assert series(job.folder.path, "val/loss") == pytest.approx(series(job.folder.path, "val/story/loss"))
    assert len(series(job.folder.path, "val/digits/loss")) == 2


@pytest.mark.slow
def test_a_stop_changes_nothing_and_workers_next_to_nothing(tmp_path, tiny, sources):
    whole, stopped, shared = (spec_of(tiny({"data.mix": sources}, name)) for name in "abc")
    train_here(whole)
    assert (train_here(stopped, stop_at=4), train_here(stopped)) == ("stopped", "finished")
    assert_same_run(tmp_path / "a", tmp_path / "b")
    assert train_on_gloo(shared, workers=2) == [0, 0]
    for key in ("train/loss", "val/loss", "val/digits/loss"):
        assert series(tmp_path / "c", key) == pytest.approx(series(tmp_path / "a", key), abs=1e-4)


@pytest.mark.slow
def test_a_resume_names_the_source_that_changed(tmp_path, tiny, sources, text_file):
    story, digits = sources
    run = train(tiny({"data.mix": sources})).dir
    assert resume(run, {"train.steps": 11, "data.mix": {digits: 0.1, story: 0.3}}).step == 11
    changes = {
        "digits had 0.25 of the weight and now has 0.5": {story: 1, digits: 1},
        "more is new, digits is gone": {story: 3, "more": {"path": digits}},
        "story has other content": {"story": {"path": text_file, "weight": 3}, digits: 1},
    }
    for said, mix in changes.items():
        with pytest.raises(UserError, match=rf"{said}.*--allow-change data\.mix"):
            resume(run, {"train.steps": 12, "data.mix": mix})
    digits.unlink()  # its tokens are still in the cache
    assert resume(run, {"train.steps": 12}).step == 12
    assert resume(run, {"train.steps": 13, "data.path": story}, allow_change=["data.path"]).step == 13
    assert read_config(Folder.at(run)).data.mix is None


def test_raw_sources_take_the_tokenizer_of_prepared_ones_which_must_agree(tmp_path, tiny, sources):
    story, digits = sources
    ready = prepare(digits, tmp_path / "ready", tokenizer="bpe", vocab_size=270, workers=0)
    corpus = spec_of(tiny({"data.mix": {story: 9, tmp_path / "ready": 1}})).corpus
    assert {part.tokenizer().fingerprint() for part in corpus.parts().values()} == {
        ready.tokenizer().fingerprint()
    }
    assert Corpus.open(corpus.folder) == corpus
    prepare(story, tmp_path / "bytes", workers=0)
    with pytest.raises(
        UserError, match=r"bytes and ready of data\.mix were prepared with different tokenizers"
    ):
        train(tiny({"data.mix": {tmp_path / "bytes": 2, tmp_path / "ready": 1}}, "other"))


def test_a_source_that_is_missing_or_too_short_is_named(tmp_path, tiny, sources):
    config = tiny({"data.mix": sources | {tmp_path / "note.txt": 1}})
    with pytest.raises(UserError, match=r"note\.txt does not exist"):
        train(config)
    (tmp_path / "note.txt").write_text("Too short.")
    with pytest.raises(UserError, match=r"source note .* shorter than one window"):
        train(config)


def test_music_mixes_too(tmp_path):
    from tests.data.token_files.test_music import write_shards

    write_shards(tmp_path / "a")
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    values = {"data.mix": {tmp_path / "a": 1, tmp_path / "b": 2}, "run.dir": tmp_path / "run"}
    train(load_config("music-tiny", TINY | values | {"model.context": 48, "train.steps": 1}))
    last = json_lines(tmp_path / "run")[-1]
    assert last["val/loss_level_1"] == pytest.approx(last["val/b/loss_level_1"])


def test_a_flag_is_spelled_out_and_survives_yaml():
    config = Config().with_values({"data.mix": "{s3://bucket/web/*.jsonl.gz: 3, ../my code/: 1e-1}"})
    assert config.data.mix == {
        "my-code": {"weight": 0.1, "path": "../my code/"},
        "web": {"weight": 3, "path": "s3://bucket/web/*.jsonl.gz"},
    }
    assert Config().with_values(config.nested()) == config


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"mix": "books"}, "takes a mapping"),
        ({"mix": "{}"}, "needs a source with a weight"),
        ({"mix": "{books: -1}"}, "weight of books .* at least 0"),
        ({"mix": "{a/train.txt: 1, b/train.txt: 1}"}, "two sources .* called train"),
        ({"mix": "{books: {weight: 1}}"}, "has no path"),
        ({"mix": "{books: {path: b, wieght: 1}}"}, "did you mean weight"),
        ({"mix": "{books: 1}", "path": "b"}, "set only one"),
    ],
)
def test_a_wrong_mixture_is_refused(values, message):
    with pytest.raises(UserError, match=message):
        Config().with_values({"data": values})
