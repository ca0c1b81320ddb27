import numpy as np
import pytest
import torch
import torch.nn.functional as F

from raytrainer import UserError, evaluate, export, load, main, train
from raytrainer.audio.code_space import CodeSpace
from raytrainer.audio.delayed import DelayedTask
from raytrainer.audio.io import probe
from raytrainer.data.rng import KeyedRNG
from raytrainer.generation.engine import Engine, run_uncached
from raytrainer.generation.request import GenerationRequest
from raytrainer.generation.sampling import Sampler
from raytrainer.model.loss import IGNORE
from raytrainer.tasks.sound import SoundRequest
from tests.music import prepared_songs, random_codes, songs, tagged_run, tiny_delayed
from tests.neural_codecs import random_codec
from tests.support import TINY, assert_same_run, flags, json_lines


def untrained(values=None):
    keys = {"model.style": "classic", "model.tied": False} | (values or {})
    task = DelayedTask(tiny_delayed("unused", keys), prepared_songs().tokenizer())
    model = task.build_model()
    model.initialize(0)
    return task, model.eval()


def continued(task, model, codes, frames, run=lambda model, job: Engine.for_requests(model, [job]).run()):
    samples = (len(codes) + frames) * task.tokenizer.group_samples
    job = GenerationRequest(task.prompt(codes, samples, task.steering(None, {})), Sampler(), 1)
    run(model, job)
    return job, task.sound(job.prompt, job.generated).codes


def test_each_codebook_is_a_position_later_and_every_code_is_scored_once():
    task, model = untrained()
    codes = random_codes(task.tokenizer.layout, 26)
    batch = task.batch({"codes": codes[None]}, None)
    inputs, targets = batch["inputs"][0], batch["targets"][0]
    for book in range(7):
        assert targets[:, book].tolist() == [IGNORE] * book + codes[:, book].tolist() + [IGNORE] * (6 - book)
        assert inputs[1 + book : 26 + book, book].tolist() == codes[:-1, book].tolist()
    plain = F.cross_entropy(model.logits(batch)[0].mT, targets, reduction="none").sum(0)
    torch.testing.assert_close(model(batch).losses, plain)


@pytest.mark.parametrize(("given", "match"), [(0, True), (3, False), (45, True)])
def test_generation_gives_the_model_what_training_does(given, match):
    task, model = untrained({"delayed.match": match})
    start = random_codes(task.tokenizer.layout, given)
    job, codes = continued(task, model, start, 30)
    assert (len(codes), codes[:given].tolist()) == (given + 30, start.tolist())
    assert job.tokens[: len(codes) + 1] == task.batch({"codes": codes[None]}, None)["inputs"][0, :-5].tolist()
    assert len(job.tokens[0]) == (15 if match else 7)
    assert job.tokens == continued(task, model, start, 30, run_uncached)[0].tokens


def test_the_match_is_a_bar_back_and_never_looks_ahead():
    space = CodeSpace(torch.randn(2, 50, 4, generator=torch.Generator().manual_seed(0)), 5)
    codes = np.random.default_rng(0).integers(50, size=(1, 9, 2))[:, np.arange(60) % 9]
    found = space.matches(codes, most_lag=20)
    assert found[0, 30:-1, :2].tolist() == codes[0, 31:].tolist()
    assert (found[0, 0].tolist(), found[0, -1, 2]) == ([50, 50, 0], 7)
    for stop in (1, 7, 12):
        assert space.matches(codes[:, :stop], most_lag=20).tolist() == found[:, :stop].tolist()


def test_a_long_prompt_is_matched_in_pieces_as_it_would_be_whole(monkeypatch):
    space = CodeSpace(torch.randn(2, 50, 4, generator=torch.Generator().manual_seed(0)), 5)
    codes = np.random.default_rng(0).integers(50, size=(1, 200, 2))
    whole = space.matches(codes, most_lag=20)
    monkeypatch.setattr("raytrainer.audio.code_space._PIECE", 16)
    assert space.matches(codes, most_lag=20).tolist() == whole.tolist()


def test_the_match_prefers_a_phrase_to_a_beat():
    space = CodeSpace(torch.randn(2, 50, 4, generator=torch.Generator().manual_seed(0)), 5)
    codes = np.random.default_rng(0).integers(49, size=(1, 6, 2))[:, np.arange(60) % 6]
    codes[0, 36] = 49  # four beats before the next frame, which is the first whole number beyond 4 s
    assert space.matches(codes, most_lag=29, last=1)[0, 0, :2].tolist() == [49, 49]


def test_match_guidance_makes_the_music_repeat():
    shares = []
    for scale in (0, 20):
        task, model = untrained({"sample.match_guidance": scale, "music.codebook_start": False})
        model.head.codes.weight.data.normal_(generator=torch.Generator().manual_seed(0))
        model.norm.bias.data[0], model.head.predict["out"].weight.data[9::10, 0] = 10, 4  # every head pulls
        start = random_codes(task.tokenizer.layout, 13)[np.arange(39) % 13]
        shares.append((continued(task, model, start, 13)[1][39:] == start[:13]).mean())
    assert shares[0] < 0.05 < 0.9 < shares[1]


def test_codes_start_as_the_codec_has_them():
    task, model = untrained({"delayed.code_width": 400})
    vectors = torch.tensor(task.tokenizer.code_vectors()[2, :50])
    started = model.embed.codes(torch.arange(50)[:, None].expand(-1, 7))[:, 6]
    ours, theirs = F.pdist(started), F.pdist(vectors)
    torch.testing.assert_close(ours / ours.mean(), theirs / theirs.mean(), atol=1e-3, rtol=1e-3)


def test_noise_replaces_only_inputs_with_near_codes():
    tasks = [untrained({"delayed.code_noise": share})[0] for share in (0, 0.5)]
    rows = {"codes": random_codes(tasks[0].tokenizer.layout, 78)[None].repeat(16, 0)}
    clean, noisy = (task.batch(rows, KeyedRNG(0, 0, range(16))) for task in tasks)
    assert clean["targets"].equal(noisy["targets"])
    assert len(clean["targets"].unique(dim=0)) > 8
    was, now = (batch["inputs"][:, 1:, 0] for batch in (clean, noisy))
    assert (was != now).float().mean() == pytest.approx(0.5, abs=0.1)
    vectors = torch.tensor(tasks[0].tokenizer.code_vectors()[0])
    apart = torch.cdist(vectors, vectors)
    assert (apart[was, now] <= apart.sort(1).values[was, 20] + 0.01).all()


@pytest.mark.slow
def test_a_run_samples_evaluates_and_exports(tmp_path):
    run = tagged_run()
    assert "val/loss_codebook_6" in json_lines(run)[-1]
    assert evaluate(run)["val/loss"] == pytest.approx(
        min(line.get("val/loss", 99) for line in json_lines(run))
    )
    assert probe(run / "samples" / "step-00000003-from-nothing-1.wav").seconds == pytest.approx(0.3)
    export(run, tmp_path / "out")
    ran, exported = (
        load(at).generate_sound(seconds=0.5, tags="slow jazz", seed=0) for at in (run, tmp_path / "out")
    )
    assert ran.codes.tolist() == exported.codes.tolist()
    assert len(load(run, quantize="int8").generate_sound(seconds=0.5).samples) == 12_000


@pytest.mark.slow
def test_a_run_goes_on_exactly(tmp_path):
    values = {"schedule.kind": "constant", "eval.every": 2, "music.tags": ["a"]}
    for name, steps in (("whole", 4), ("parts", 2), ("parts", 4)):
        train(tiny_delayed(tmp_path / name, values | {"train.steps": steps}))
    assert_same_run(tmp_path / "whole", tmp_path / "parts")


@pytest.mark.slow
def test_the_command_that_prepare_suggests_for_mimi_trains(tmp_path, capsys):
    codec, data = f"{random_codec('mimi')[0]}:3", str(tmp_path / "data")
    assert main(["prepare", str(songs()), "--tokenizer", codec, "--out", data, "--run.workers", "0"]) == 0
    _, *words = capsys.readouterr().out.splitlines()[-1].split()
    keys = TINY | {"model.context": 16, "train.steps": 2, "run.dir": tmp_path / "run"}
    assert (words[1], main([*words, *flags(keys)])) == ("music-small", 0)
    assert load(tmp_path / "run").generate_sound(seconds=0.4).codes.shape == (5, 3)


def test_what_cannot_work_is_refused():
    for key, value in {"model.context": 13, "model.tied": True, "model.value_embeddings": 1}.items():
        with pytest.raises(UserError, match=key):
            untrained({key: value})
    assert untrained()[0].sound_prompt(SoundRequest(max_tokens=14)).max_tokens == 2 + 6
