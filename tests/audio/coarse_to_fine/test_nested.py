"""Pairs whose coarse codebooks are the first of the fine ones."""

import numpy as np
import pytest
import torch

import raytrainer
from raytrainer import UserError
from raytrainer.audio.coarse_to_fine.dataset import PairedDataset
from raytrainer.audio.coarse_to_fine.pair import ready_pair
from raytrainer.audio.recording import encode_file
from raytrainer.config import resolve_defaults
from raytrainer.generation.engine import Engine, run_uncached
from raytrainer.generation.request import GenerationRequest
from raytrainer.generation.sampling import Sampler
from raytrainer.tasks import make_task
from tests.generation.models import randomize
from tests.music import songs
from tests.pairs import PAIR, fine_task, nested_names, nested_of, nested_tracks, tiny_refine, write_folders

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def pair():
    return ready_pair(*nested_names().values(), frame_ratio=4)


def refine_task(pair, values=None):
    return make_task(resolve_defaults(tiny_refine(None, None, values)), pair)


def test_a_nested_codec_is_stored_once_and_gives_both_streams(tmp_path, capsys):
    flags = [f"--{stream}={name}" for stream, name in nested_names().items()]
    assert raytrainer.main(["prepare", str(songs()), f"--out={tmp_path}", *flags, "--run.workers=0"]) == 0
    assert "raytrainer train fine-small" in capsys.readouterr().out
    assert [path.name for path in tmp_path.glob("*.safetensors")] == ["fine.codec.safetensors"]
    corpus = raytrainer.prepare(songs(), tmp_path, workers=0, **nested_names())
    pair = corpus.tokenizer()
    assert (pair.ratio, pair.coarse.books, pair.rest.books) == (1, 1, 2)
    assert pair.coarse.codec.published is pair.fine.codec.published
    held_out = songs() / corpus.manifest["summary"]["held out"].split()[0]
    rows = PairedDataset.of(corpus, "val", pair, 30, everywhere=False).read(np.array([0]))
    for stream, codec in (("coarse", pair.coarse.codec), ("fine", pair.fine.codec)):
        assert np.array_equal(rows[stream][0], encode_file(codec, held_out).codes[:30])


def test_streams_that_are_not_nested_are_refused(tmp_path):
    with pytest.raises(UserError, match="the task refine needs a coarse stream that is the first codebooks"):
        refine_task(PAIR)
    tracks = {name: (coarse[::-1], fine) for name, (coarse, fine) in nested_tracks().items()}
    with pytest.raises(UserError, match="song-0 is not the first 1 codebooks of its fine one"):
        raytrainer.prepare(
            write_folders(tmp_path / "in", tracks), tmp_path / "out", workers=0, **nested_names()
        )


@pytest.mark.parametrize("make", [refine_task, fine_task])
def test_the_coarse_codes_are_kept_and_the_cache_changes_nothing(pair, make):
    task, coarse = make(pair), nested_tracks()["song-0"][0][:21]
    model = randomize(task.build_model())
    ours, expected = (GenerationRequest(task.prompt(coarse), Sampler(), seed=3) for _ in "ab")
    Engine.for_requests(model, [ours]).run()
    run_uncached(model, expected)
    assert ours.tokens == expected.tokens and ours.start > 0
    codes = task.sound(ours.prompt, ours.generated).codes
    assert codes.shape == (21, 3) and np.array_equal(codes[:, :1], coarse)
    rows = {"coarse": codes[None, : task.frames, :1], "fine": codes[None, : task.frames]}
    inputs = task.batch(rows, None)["inputs"][0, :-1]  # the last has no frame after it
    assert ours.tokens[: len(inputs)] == inputs.tolist()


def test_a_prediction_sees_one_coarse_frame_ahead_and_only_earlier_fine_ones(pair):
    task = refine_task(pair)
    model = randomize(task.build_model())

    def logits(stream=None):
        rows = dict(
            zip(("coarse", "fine"), (part[None, :8] for part in nested_tracks()["song-0"]), strict=True)
        )
        if stream:
            rows[stream][0, 4, -1] += 1
        return model.logits(task.batch(rows, None))[0].flatten(1)

    assert [(logits(stream) != logits()).any(1).int().argmax() for stream in ("coarse", "fine")] == [3, 5]


def test_codes_start_at_the_distances_that_the_codec_gives_them(pair):
    model = refine_task(pair, {"refine.code_width": 20}).build_model()
    model.initialize(0)
    ours, theirs = model.head.codes.weight[:64].detach(), torch.tensor(pair.fine.codec.code_vectors()[1])
    assert ours.shape == (64, 20)
    torch.testing.assert_close(*(torch.pdist(rows) / torch.pdist(rows).mean() for rows in (ours, theirs)))


def test_strength_scales_what_is_added(pair):
    vectors, drawn = pair.fine.codec.code_vectors(), np.random.default_rng(0).integers(64, size=(300, 5))
    added = []
    for strength in (1, 0.5):
        task = refine_task(pair, {"refine.strength": strength})
        codes = task.sound(task.prompt(drawn[:, :1]), drawn.tolist()).codes
        assert np.array_equal(codes[:, 0], drawn[:, 0])
        added.append(vectors[[1, 2], codes[:, 1:]].sum(1).ravel())
    assert np.array_equal(added[0], vectors[[1, 2], drawn[:, 3:]].sum(1).ravel())
    assert added[1] @ added[0] / (added[0] @ added[0]) == pytest.approx(0.5, abs=0.1)


def test_a_run_learns_the_rest_and_eval_sets_it_beside_the_coarse_stream(tmp_path, capsys):
    data = write_folders(tmp_path / "codes", nested_tracks())
    values = {
        "train.steps": 120,
        "optim.embedding_lr_scale": 3,
        "sample.temperature": 0,
        "sample.seconds": 2.4,
    }
    run = raytrainer.train(tiny_refine(data, tmp_path / "run", values | {"eval.prompts": 2})).dir
    np.save(tmp_path / "coarse.npy", coarse := np.random.default_rng(1).integers(4, size=(21, 1)))
    made = raytrainer.load(run).generate_sound(tmp_path / "coarse.npy")
    assert (made.codes == nested_of(coarse)).mean() > 0.9
    assert len(made.samples) == 21 * 1920

    scores = raytrainer.evaluate(run)
    assert scores["fine/si_sdr"] > scores["fine_coarse/si_sdr"] + 3
    assert scores["fine/frechet_distance"] < scores["fine_coarse/frechet_distance"]
    assert raytrainer.main(["eval", run]) == 0
    assert f"(the coarse stream alone: {scores['fine_coarse/si_sdr']:.4f})" in capsys.readouterr().out
