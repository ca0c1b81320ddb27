import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from raytrainer import UserError, evaluate, load_config, resume, train
from raytrainer.audio.codecs.named import SNAC_24KHZ, SNAC_44KHZ, PublishedSnac
from raytrainer.audio.io import probe
from raytrainer.audio.music import MusicTask
from raytrainer.config import resolve_defaults
from raytrainer.data.rng import KeyedRNG
from raytrainer.generation.engine import Engine, run_uncached
from raytrainer.generation.request import GenerationRequest
from raytrainer.generation.sampling import Sampler
from raytrainer.model.loss import IGNORE
from raytrainer.tasks.sound import SoundRequest
from tests.music import CHUNK, music_run, prepared_songs, random_codes, songs, tiny_music
from tests.support import assert_same_run, events, json_lines


def untrained(values=None, codec=None):
    """A task, and a model whose random logits depend on all that it reads."""
    config = tiny_music("unused", {"model.style": "classic", "music.codebook_start": False} | (values or {}))
    task = MusicTask(config, codec or prepared_songs().tokenizer())
    model = task.build_model()
    model.initialize(0)
    model.load_weights({name: weight * 3 for name, weight in model.weights().items()})
    return task, model


def random_windows(task, count):
    flat = [task.layout.flatten(random_codes(task.layout, 12, seed)) for seed in range(count)]
    return {"tokens": np.array([[*tokens, task.layout.separator] for tokens in flat])}


@pytest.mark.parametrize(
    ("preset", "codec", "context"),
    [("music", SNAC_44KHZ, 6483), ("music", SNAC_24KHZ, 3027), ("music-tiny", SNAC_44KHZ, 498)],
)
def test_the_context_becomes_three_chunks_of_the_codec(preset, codec, context):
    config = MusicTask.complete(
        resolve_defaults(load_config(preset, {"model.context": 6483 if preset == "music" else 507})),
        PublishedSnac(codec),
    )
    assert config.model.context == context
    assert MusicTask.complete(config, PublishedSnac(codec)) == config


@pytest.mark.slow
@pytest.mark.parametrize("softmax", ["level", "full"])
def test_losses_and_gradients_are_those_of_a_plain_softmax(softmax):
    task, model = untrained({"music.softmax": softmax})
    rows = random_windows(task, 2)
    rows["tokens"][1, 2 * CHUNK + 8 :] = -1
    batch, layout = task.batch(rows, None), task.layout
    logits, targets = model.logits(batch), batch["targets"].clone()
    if softmax == "level":
        prompt = task.sound_prompt(SoundRequest())
        allowed = torch.stack(
            [prompt.restrict(torch.zeros(layout.vocab_size), at + 1) for at in range(3 * CHUNK)]
        )
        logits = logits + allowed
        targets[targets == layout.separator] = IGNORE
    losses, scored = F.cross_entropy(logits.transpose(1, 2), targets, reduction="none"), targets != IGNORE

    score = model(batch)
    assert score.counts.sum() == scored.sum()
    gradients = (torch.autograd.grad(loss.sum(), list(model.parameters())) for loss in (score.losses, losses))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)

    with torch.no_grad():
        metrics = task.metrics(
            {name: total.item() for name, total in task.measure(model.eval(), batch).items()}
        )
    parts = {"loss": scored, f"loss_{softmax}_softmax": scored}
    for n in range(3):
        ids = layout.ids_of(n)
        parts[f"loss_level_{n}"] = (targets >= ids.start) & (targets < ids.stop)
        parts[f"loss_chunk_{n + 1}"] = scored & (torch.arange(3 * CHUNK) // CHUNK == n)
    for name, part in parts.items():
        assert metrics[name] == pytest.approx(losses[part].mean().item(), rel=1e-5), name


def test_codes_that_sound_alike_start_alike():
    task, model = untrained({"music.codebook_start": True})
    for level, vectors in enumerate(torch.tensor(task.tokenizer.code_vectors())):
        rows = F.normalize(model.embed.tokens.weight[list(task.layout.ids_of(level))])
        by_distance = (rows @ rows.T).gather(1, torch.cdist(vectors, vectors).argsort(1))
        assert by_distance[:, 1:9].mean() > by_distance[:, -100:].mean() + 0.3


@pytest.mark.slow
def test_one_compiled_graph_serves_every_draw_of_the_curriculum():
    task, model = untrained({"music.curriculum": True, "train.compile": True})
    torch.compiler.reset()
    graphs, counts = [], []
    compiled = torch.compile(model, backend=lambda graph, inputs: graphs.append(graph) or graph.forward)
    for number in range(4):
        batch = task.batch(random_windows(task, 2), KeyedRNG(0, number, range(2)), 0.5)
        torch.testing.assert_close(compiled(batch), model(batch))
        counts.append((len(graphs), int(model(batch).counts.sum())))
    made, scored = map(set, zip(*counts, strict=True))
    assert len(made) == 1 < len(scored)


@pytest.mark.parametrize(
    ("warmup_done", "shares"), [(0, [0, 0, 1]), (0.5, [0.4, 0.1, 0.5]), (1, [0.8, 0.2, 0])]
)
def test_the_curriculum_scores_later_chunks_as_warm_up_passes(warmup_done, shares):
    task, _ = untrained({"music.curriculum": True})
    rows = {"tokens": random_windows(task, 1)["tokens"].repeat(4000, axis=0)}
    scored = task.batch(rows, KeyedRNG(0, 0, range(4000)), warmup_done)["targets"] != IGNORE
    assert [(scored.sum(1) == n * CHUNK).float().mean() for n in (1, 2, 3)] == pytest.approx(shares, abs=0.03)
    assert scored[:, -CHUNK:].all()
    assert (task.batch(rows, None)["targets"] != IGNORE).all()


def test_the_curriculum_scores_the_last_chunk_that_a_short_track_has():
    task, _ = untrained({"music.curriculum": True, "music.last_chunk_share": 1})
    rows = random_windows(task, 1)
    rows["tokens"][0, CHUNK + 8 :] = -1
    targets = task.batch(rows, KeyedRNG(0, 0, range(1)))["targets"][0]
    assert (targets != IGNORE).nonzero().flatten().tolist() == list(range(CHUNK, CHUNK + 7))


@pytest.mark.slow
@settings(max_examples=8)
@given(st.integers(0, 2**32), st.floats(0.001, 1.3), st.floats(0, 5))
def test_every_sample_of_an_untrained_model_decodes(seed, seconds, temperature):
    task, model = untrained()
    job = GenerationRequest(task.sound_prompt(SoundRequest(seconds=seconds)), Sampler(temperature), seed)
    Engine.for_requests(model, [job]).run()
    sound = task.sound(job.prompt, job.generated)
    assert task.layout.flatten(sound.codes).tolist() == job.tokens
    assert len(sound.samples) == round(seconds * 24_000)
    assert np.isfinite(sound.samples).all()


def test_past_the_context_whole_chunks_are_kept_as_in_the_reference(tmp_path):
    task, model = untrained()
    np.save(tmp_path / "codes.npy", random_codes(task.layout, 18))
    prompt = task.sound_prompt(SoundRequest(tmp_path / "codes.npy", max_tokens=70))
    cached, plain = GenerationRequest(prompt, Sampler(), 1), GenerationRequest(prompt, Sampler(), 1)
    Engine.for_requests(model, [cached]).run()
    run_uncached(model, plain)
    assert cached.tokens == plain.tokens
    assert (len(cached.tokens), cached.start) == (7 * CHUNK, 4 * CHUNK)


@pytest.mark.slow
def test_a_run_reports_levels_and_chunks_and_writes_samples():
    run = music_run()
    last = json_lines(run)[-1]
    assert {f"val/loss_level_{n}" for n in (0, 1, 2)} | {f"val/loss_chunk_{n}" for n in (1, 2, 3)} < set(last)
    assert last["val/loss_level_softmax"] == last["val/loss"]
    assert "each level's own codes" in str(events(run, "start"))
    assert evaluate(run)["val/loss"] == pytest.approx(
        min(line.get("val/loss", 99) for line in json_lines(run))
    )
    for chunks, name in enumerate(["from-nothing", "after-one-chunk", "after-two-chunks"]):
        sample = run / "samples" / f"step-00000003-{name}-1.wav"
        assert probe(sample).seconds == pytest.approx(chunks * 4 * 2048 / 24_000 + 0.3, abs=1e-4)
        assert sample.with_suffix(".png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_a_run_with_a_rounded_context_goes_on_exactly(tmp_path):
    values = {"model.context": 100, "music.curriculum": True, "schedule.kind": "constant", "eval.every": 2}
    train(tiny_music(tmp_path / "whole", values | {"train.steps": 4}))
    train(tiny_music(tmp_path / "parts", values | {"train.steps": 2}))
    train(tiny_music(tmp_path / "parts", values | {"train.steps": 4}))
    assert_same_run(tmp_path / "whole", tmp_path / "parts")
    with pytest.raises(UserError, match=r"cannot change music\.softmax"):
        resume(tmp_path / "parts", {"music.softmax": "full"}, allow_change=["music"])


def test_samples_can_fill_the_window():
    task, _ = untrained({"sample.count": 1, "sample.fill_window": True})
    prompts = task.sample_prompts(prepared_songs(), 0).values()
    assert [round(prompt.max_tokens / CHUNK) for prompt in prompts] == [1, 2, 3]
    assert {len(prompt.tokens) + prompt.max_tokens for prompt in prompts} == {3 * CHUNK}
    assert load_config("music").sample.fill_window


def test_the_wrong_kind_of_data_is_refused(tmp_path, tiny, text_file):
    with pytest.raises(UserError, match=r"holds mel tokens.*music-tiny"):
        train(tiny({"data.path": songs()}))
    with pytest.raises(UserError, match=r"task\.name is music, but the data holds byte tokens"):
        train(tiny_music(tmp_path / "a", {"data.path": text_file}))
    with pytest.raises(UserError, match="set 24 or more"):
        train(tiny_music(tmp_path / "b", {"model.context": 16}))
