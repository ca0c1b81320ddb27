import random
from itertools import pairwise

import numpy as np
import pytest
import torch

import raytrainer
from raytrainer import UserError, load_config
from raytrainer.config import resolve_defaults
from raytrainer.data.rng import KeyedRNG
from raytrainer.generation.engine import Engine, run_uncached
from raytrainer.generation.request import GenerationRequest
from raytrainer.generation.sampling import Sampler
from raytrainer.tasks import make_task
from raytrainer.tasks.wave import ABSENT
from raytrainer.tokenizers.text import ByteTokenizer
from tests.generation.models import VARIANTS, randomize, tiny_task
from tests.serving.servers import serving
from tests.support import json_lines, series

WAVE = {"task.name": "wave"}


def plain_task(**model):
    return tiny_task(**model | {"value_embeddings": 0})  # the wave task refuses them


def wave_task(**model):
    return make_task(plain_task(**model).config.with_values(WAVE), ByteTokenizer())


@pytest.fixture
def corpus(text_file, tmp_path):
    return raytrainer.prepare(text_file, tmp_path / "data", workers=0)


def batch_of(task, corpus, indices, draws=None):
    return task.batch(task.windows(corpus, "train", training=True).read(np.array(indices)), draws)


def test_the_previous_block_ends_where_the_window_starts(corpus, text_file):
    batch, text = batch_of(wave_task(), corpus, [0, 1, 7]), list(text_file.read_bytes())
    assert batch["previous"].tolist() == [[ABSENT] * 16, text[:16], text[96:112]]
    assert batch["inputs"].tolist() == [text[:16], text[16:32], text[112:128]]


def test_training_alone_drops_a_tenth_of_the_blocks_by_their_place_in_the_batch(corpus):
    def dropped(indices, draws):
        return (batch_of(wave_task(), corpus, indices, draws)["previous"] == ABSENT).all(1)

    whole = dropped(range(1, 2001), KeyedRNG(0, 3, range(2000)))
    assert whole.float().mean() == pytest.approx(0.1, abs=0.02)
    assert dropped(range(501, 601), KeyedRNG(0, 3, range(500, 600))).equal(whole[500:600])
    assert not dropped(range(1, 2001), None).any()


@pytest.mark.parametrize("variant", VARIANTS)
def test_with_the_mixing_weight_at_zero_it_is_the_plain_model(variant, corpus):
    task = wave_task(**VARIANTS[variant])
    wave, plain = randomize(task.build_model()), plain_task(**VARIANTS[variant]).build_model().eval()
    plain.load_weights(wave.weights())
    batch = batch_of(task, corpus, [0, 5])
    ours, theirs = wave.logits(batch), plain.logits(batch)
    assert ours[0].equal(theirs[0]), "the first window has no block before it"
    assert not torch.allclose(ours[1], theirs[1])
    wave.mix.data.zero_()
    assert wave.logits(batch).equal(theirs)


@pytest.mark.parametrize("at", [1, 9, 16])
def test_changing_a_target_changes_no_prediction_before_it(at, text_file, tmp_path):
    task, text = wave_task(), bytearray(text_file.read_bytes()[:400])
    model, logits = randomize(task.build_model()), []
    for name in "xy":
        text[32 + at] = ord(name)
        (tmp_path / f"{name}.txt").write_bytes(text)
        corpus = raytrainer.prepare(tmp_path / f"{name}.txt", tmp_path / name, workers=0)
        logits.append(model.logits(batch_of(task, corpus, [1, 2, 3])).flatten(0, 1))
    changed = (logits[0] != logits[1]).any(1)
    assert changed.tolist() == [False] * (16 + at) + [True] * (32 - at)


@pytest.mark.parametrize(("context", "lengths"), [(64, [16, 4, 1]), (50, [13, 4, 1]), (1, [1])])
def test_the_tree_reduces_any_block_to_one_vector(context, lengths):
    model = randomize(wave_task(context=context).build_model())
    assert [join.length for join in model.tree] == lengths
    blocks = torch.cat([torch.zeros(1, context), torch.eye(context)]).long()
    summaries = model.condition({"previous": blocks})["summary"]
    assert summaries.shape == (context + 1, 1, 32)
    assert (summaries[1:] != summaries[0]).any(-1).all(), "every token of the block counts"


@pytest.mark.parametrize("variant", ["classic", "ngrams"])
def test_cached_generation_equals_the_reference_and_summarises_once_a_window(variant):
    task = wave_task(**VARIANTS[variant])
    model, summaries = randomize(task.build_model()), []
    ours, expected = (
        [GenerationRequest(task.prompt(range(n), 30), Sampler(), n) for n in (3, 40)] for _ in "ab"
    )
    for job in expected:
        run_uncached(model, job)
    model.tree.register_forward_hook(lambda module, inputs, output: summaries.append(len(output)))
    Engine.for_requests(model, ours).run()
    assert [job.tokens for job in ours] == [job.tokens for job in expected]
    assert summaries == [1] * 7


def test_generation_takes_only_a_whole_block():
    prompt, tokens = wave_task().prompt([1], 1), list(range(40))
    assert prompt.extra_inputs(tokens, 20)["previous"].tolist() == tokens[4:20]
    assert prompt.extra_inputs(tokens, 8)["previous"].tolist() == [ABSENT] * 16


def chained_blocks(blocks):
    """Blocks of 4: a random letter, then the letter that began the block before, then filler."""
    letters = random.Random(0).choices("abcdefgh", k=blocks + 1)
    return "".join(f"{new}{old.upper()}.." for old, new in pairwise(letters))


@pytest.mark.slow
def test_it_wins_where_the_previous_block_decides_the_next(tiny, tmp_path):
    (tmp_path / "chain.txt").write_text(chained_blocks(5000))
    values = {"data.path": tmp_path / "chain.txt", "model.context": 4, "eval.windows": None, "log.every": 50}
    values |= {"train.steps": 150, "train.batch_size": 32}
    plain = raytrainer.train(tiny(values, "plain")).dir
    wave = raytrainer.train(tiny(values | WAVE, "wave")).dir
    # Of 4 targets, a plain model must guess 2 among 8 letters, and one that sees the block before only 1.
    guess, last = np.log(8) / 4, json_lines(wave)[-1]
    assert series(plain, "val/loss")[-1] == pytest.approx(2 * guess, abs=0.05)
    assert last["val/loss"] == pytest.approx(guess, abs=0.05)
    assert last["val/loss_without_previous"] > 1.9 * guess
    assert series(wave, "wave/mix")[0] == 0 and abs(last["wave/mix"]) > 0.05


@pytest.mark.slow
def test_a_run_samples_scores_exports_serves_and_keeps_its_shape(tiny, tmp_path):
    run = raytrainer.train(tiny(WAVE | {"sample.count": 1})).dir
    assert list((tmp_path / "run" / "samples").glob("*text-1.txt"))
    scores = raytrainer.evaluate(run)
    assert scores["val/loss_without_previous"] == series(run, "val/loss_without_previous")[-1]
    export = raytrainer.export(run, tmp_path / "export")
    texts = {raytrainer.load(model).generate("The ", seed=1, max_tokens=60) for model in (run, export)}
    with serving(export) as server:
        texts.add(server.text(prompt="The ", seed=1, max_tokens=60, temperature=0.8))
    assert len(texts) == 1
    with pytest.raises(UserError, match="not wave ones"):
        raytrainer.export(run, tmp_path / "hf", "hf")
    with pytest.raises(UserError, match=r"cannot change wave\.fan_in"):
        raytrainer.resume(run, {"wave.fan_in": 2}, allow_change=["wave"])


def test_a_warm_start_from_a_plain_model_begins_at_its_loss(tiny):
    plain = raytrainer.train(tiny(name="plain")).dir
    wave = raytrainer.train(tiny(WAVE | {"init.model": plain, "init.strict": False})).dir
    assert series(wave, "val/loss")[0] == series(plain, "val/loss")[-1]


def test_the_preset_takes_131072_tokens_a_step_down_to_a_rate_of_3e_8():
    config = resolve_defaults(load_config("wave"))
    assert config.train.batch_size * config.model.context == 131_072
    assert config.optim.lr * config.schedule.end == pytest.approx(3e-8)
