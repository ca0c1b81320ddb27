import numpy as np
import pytest
import torch
import torch.nn.functional as F

import raytrainer
from raytrainer import UserError, load_config
from raytrainer.audio.coarse_to_fine.pair import Codebooks, CodePair
from raytrainer.audio.delay_pattern import NO_CODE, undelay
from raytrainer.config import resolve_defaults
from raytrainer.data.rng import KeyedRNG
from raytrainer.model.loss import IGNORE
from raytrainer.optim.schedule import Schedule
from raytrainer.tasks import make_task
from tests.generation.models import randomize
from tests.pairs import PAIR, fine_of, fine_task, made_up_tracks, tiny_fine, write_folders
from tests.support import json_lines, series


def rows_of(windows=3, frames=4, pair=PAIR):
    random = np.random.default_rng(0)
    return {
        "coarse": random.integers(pair.coarse.size, size=(windows, frames, pair.coarse.books)),
        "fine": random.integers(pair.fine.size, size=(windows, frames * pair.ratio, pair.fine.books)),
    }


def coarse_shown(task, batch):
    return task.layout.coarse.codes(batch["inputs"][:, : task.config.fine.frames].numpy())


def test_the_default_layout_is_325_positions():
    pair = CodePair(Codebooks(12, 4096), Codebooks(16, 1024), ratio=4)
    task, rows = make_task(resolve_defaults(load_config("fine")), pair), rows_of(1, 50, pair)
    batch, layout = task.batch(rows, None), task.layout
    assert task.config.model.context == 325
    assert (layout.coarse.vocabulary, layout.fine.vocabulary) == (4160, 1152)
    assert batch["inputs"].shape == (1, 325, 16) and batch["targets"].shape == (1, 275, 16)
    assert np.array_equal(coarse_shown(task, batch), rows["coarse"])
    ids = batch["inputs"][0, 50:].numpy() - layout.fine.first - 1152 * np.arange(16)
    targets = batch["targets"][0].numpy()
    assert (ids[0] == 1025).all()
    assert np.array_equal(ids[1:], np.where(targets == IGNORE, 1024, targets)[:274])
    assert np.array_equal(targets[75:275, 15], rows["fine"][0, :, 15])
    assert (targets != IGNORE).sum() == 200 * 16
    with torch.device("meta"):
        assert task.build_model().head.out.weight.shape == (16 * 1152, 768)


def test_the_preset_warms_up_from_0_and_scores_its_training_data():
    config = load_config("fine")
    assert [Schedule.of(config.schedule, 50_000)(step) for step in (0, 250, 500)] == [0, 0.5, 1]
    assert config.eval.train_windows == config.eval.windows
    assert (config.released.schedule.start, config.released.eval.train_windows) == (0.07, 0)


@pytest.mark.parametrize(("frame", "book"), [(0, 0), (5, 0), (2, 1), (6, 2)])
def test_changing_a_target_changes_no_prediction_before_it(frame, book):
    task, rows = fine_task(), rows_of(1)
    model = randomize(task.build_model())
    before = model.logits(task.batch(rows, None))[0, 4:]
    rows["fine"][0, frame, book] = (rows["fine"][0, frame, book] + 1) % 10
    changed = (model.logits(task.batch(rows, None))[0, 4:] != before).flatten(1).any(1)
    assert changed.tolist() == [step > frame + 2 * book for step in range(12)]


def test_a_position_is_the_sum_of_its_codebooks_embeddings():
    task, rows = fine_task(), rows_of(1)
    embed = randomize(task.build_model()).embed
    table, (first, second) = embed.codes.weight, rows["coarse"][0, 0]
    position = embed(task.batch(rows, None)["inputs"], None)[0, 0]
    assert torch.allclose(position, table[1 + first] + table[1 + 10 + second])


@pytest.mark.parametrize("pad_vocab", [False, True])
def test_training_weights_the_codebooks_and_validation_does_not(pad_vocab):
    task, rows = fine_task(model={"pad_vocab": pad_vocab}), rows_of()
    rows["coarse"][0, 3:], rows["fine"][0, 6:] = NO_CODE, NO_CODE  # this window passes its track's end
    model, batch = randomize(task.build_model()), task.batch(rows, None)

    def by_codebook(logits):
        return torch.stack(
            [F.cross_entropy(logits[:, 4:, book].mT, batch["targets"][..., book]) for book in range(3)]
        )

    plain = by_codebook(model.logits(batch))
    metrics = task.metrics({name: total.item() for name, total in task.measure(model, batch).items()})
    assert [metrics[f"loss_codebook_{book}"] for book in range(3)] == pytest.approx(plain.tolist())
    assert metrics["loss"] == pytest.approx(plain.mean().item())

    losses, counts = model.train()(batch)
    with_padding = by_codebook(model.head.out(model.hidden(batch)).unflatten(-1, (3, -1)))
    assert counts.tolist() == [22, 22, 22]
    assert torch.allclose(losses.sum() / counts.sum(), with_padding @ torch.tensor([1, 0.75, 0.5]) / 2.25)


@pytest.mark.parametrize(
    ("keys", "kept"),
    [
        ({"keep_every": 3}, [[1, 1], [0, 0], [0, 0], [1, 1]]),
        ({"blank_last": 1}, [[1, 1], [1, 1], [1, 1], [0, 0]]),
        ({"blank_last": 4}, [[0, 0]] * 4),
        ({"drop_codebooks": 1}, [[1, 0]] * 4),
        ({"keep_every": 2, "blank_last": 2, "drop_codebooks": 1}, [[1, 0], [0, 0], [0, 0], [0, 0]]),
    ],
)
def test_options_hide_coarse_codes_in_training_and_generation_alike(keys, kept):
    task, rows = fine_task(**keys), rows_of()
    batch = task.batch(rows, KeyedRNG(0, 0, range(3)))
    assert np.array_equal(coarse_shown(task, batch), np.where(kept, rows["coarse"], NO_CODE))
    assert task.prompt(rows["coarse"][0]).tokens == batch["inputs"][0, :5].tolist()


def test_training_alone_corrupts_coarse_codes_by_their_place_in_the_batch():
    task, rows = fine_task(corrupt=0.4), rows_of(500)
    rows["coarse"][:, 3] = NO_CODE
    shown = coarse_shown(task, task.batch(rows, KeyedRNG(0, 7, range(500))))
    assert (shown != rows["coarse"])[:, :3].mean() == pytest.approx(0.4 * 7 / 8, abs=0.03)
    assert set(shown[:, :3].flat) == set(range(8)) and set(shown[:, 3].flat) == {NO_CODE}
    some = task.batch({name: codes[20:30] for name, codes in rows.items()}, KeyedRNG(0, 7, range(20, 30)))
    assert np.array_equal(coarse_shown(task, some), shown[20:30])
    assert np.array_equal(coarse_shown(task, task.batch(rows, None)), rows["coarse"])


def test_the_coarse_stream_as_the_fine_one_is_predicted_whole_and_clean():
    task, rows = fine_task(coarse_as_fine=True, corrupt=1, drop_codebooks=1), rows_of()
    batch = task.batch(rows, KeyedRNG(0, 0, range(3)))
    assert np.array_equal(undelay(batch["targets"].numpy(), 2), rows["coarse"])
    assert randomize(task.build_model()).logits(batch).shape == (3, 4 + 4 + 2, 2, 8)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"hop": 5}, "fine.hop is 5, but a window has 4 coarse frames"),
        ({"blank_last": 5}, "fine.blank_last is 5"),
        ({"drop_codebooks": 3}, "has 2 coarse codebooks"),
        ({"model": {"tied": True}}, "set model.tied false"),
    ],
)
def test_impossible_keys_are_refused(options, said):
    with pytest.raises(UserError, match=said):
        fine_task(**options)


@pytest.mark.slow
def test_a_run_learns_the_fine_stream_and_generates_it_at_any_length(tmp_path, capsys):
    data = write_folders(tmp_path / "codes", made_up_tracks([400] * 4))
    values = {"train.steps": 200, "train.batch_size": 16, "log.every": 100, "sample.count": 1}
    run = raytrainer.train(tiny_fine(data, tmp_path / "run", values | {"fine.corrupt": 0})).dir
    last = json_lines(run)[-1]
    assert series(run, "val/loss")[0] == pytest.approx(np.log(10))
    assert max(last[f"val/loss_codebook_{book}"] for book in range(3)) < 0.05
    assert raytrainer.evaluate(run)["val/loss"] == last["val/loss"]
    (sample,) = (tmp_path / "run" / "samples").glob("*.npy")
    assert np.load(sample).shape == (20, 3)

    coarse, out = np.random.default_rng(1).integers(8, size=(37, 2)), tmp_path / "fine.npy"
    np.save(tmp_path / "coarse.npy", coarse)
    export = raytrainer.export(run, tmp_path / "export")
    command = ["sample", export, "--prompt-audio", str(tmp_path / "coarse.npy"), "--temperature", "0"]
    assert raytrainer.main([*command, "--out", str(out)]) == 0
    assert np.array_equal(np.load(out), fine_of(coarse))
    assert raytrainer.main([*command, "--seconds", "0.4", "--out", str(out)]) == 0
    assert np.array_equal(np.load(out), fine_of(coarse[:10]))
    assert raytrainer.main([*command, "--seconds", "9", "--out", str(out)]) == 0
    assert "lasts only 1.48 seconds" in capsys.readouterr().err

    with pytest.raises(UserError, match="a context of 12 cannot hold a window of this model; allow 16"):
        raytrainer.load(export, context=12)
    for words, said in (
        ([*command, "--out", str(tmp_path / "fine.wav")], "codec is not known"),
        ([*command, "--max-tokens", "5"], "give seconds"),
        (["sample", export, "--out", str(out)], "give an audio file or a .npy"),
        (["sample", export, "--prompt-audio", str(out)], "not integers of shape (frames, 2)"),
        (["sample", export, "--prompt-audio", __file__], "coarse codec is not known"),
    ):
        assert raytrainer.main(words) == 2
        assert said in capsys.readouterr().err


def test_a_resumed_run_keeps_its_window(tmp_path):
    config = tiny_fine(write_folders(tmp_path / "codes"), tmp_path / "run", {"train.steps": 2})
    raytrainer.train(config)
    assert raytrainer.train(config.with_values({"train.steps": 3, "fine.hop": 1})).step == 3
    for key, value in (("fine.delay", 1), ("fine.coarse_as_fine", True), ("data.fine", "3x16")):
        with pytest.raises(UserError, match=f"cannot change .*{key}"):
            raytrainer.train(config.with_values({key: value}), allow_change=["fine", "data"])
