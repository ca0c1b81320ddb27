import functools

import numpy as np
import pytest

from raytrainer import evaluate, prepare, report, train
from raytrainer.audio.io import write_audio
from raytrainer.audio.metrics import (
    Clip,
    continuation_measures,
    frechet_distance,
    longest_copies,
    texture_distance,
)
from tests.music import tiny_music
from tests.support import json_lines

RATE, FRAME = 24_000, 1920


def groove(seconds, beat_s=0.43, semitones=0, seed=0):
    """A drum on every beat, over plucked notes of one chord."""
    random, time = np.random.default_rng(seed), np.arange(seconds * RATE) / RATE
    steps = random.choice([0, 4, 7, 12], int(seconds / beat_s) + 1)[(time / beat_s).astype(int)]
    notes = np.sin(2 * np.pi * 220 * 2 ** ((steps + semitones) / 12) * time) * np.exp(-3 * (time % beat_s))
    drum = random.normal(size=len(time)) * (np.exp(-40 * (time % beat_s)) + 0.02)
    return (0.15 * (notes + drum)).astype(np.float32)


@functools.cache
def measures(kind):
    prompt, real = np.split(groove(16), 2)
    time = np.arange(len(real)) / RATE
    sound = {
        "real": real,
        "shuffled": np.random.default_rng(0).permutation(real.reshape(-1, FRAME)).ravel(),
        "drone": 0.1 * np.sin(2 * np.pi * 311 * time),
        "stuck": np.tile(real[:FRAME], len(real) // FRAME),
        "clicks": 0.5 * (time % 0.5 < 0.002),
        "silence": 0 * time,
        "faster": groove(8, beat_s=0.37),
        "higher": groove(8, semitones=1),
    }[kind]
    given, true, made = ([Clip(part.astype(np.float32), RATE, FRAME)] for part in (prompt, real, sound))
    return continuation_measures(given, made) | {
        "distance": texture_distance(made if kind != "real" else given, true)
    }


@pytest.mark.parametrize("kind", ["shuffled", "drone", "stuck", "clicks", "silence"])
def test_music_ranks_over_what_is_not(kind):
    real, other = measures("real"), measures(kind)
    assert real["beat_at_tempo"] > 0.8 > 0.3 > other["beat_at_tempo"]
    assert real["tempo_agreement"] > 0.9 > 0.3 > other["tempo_agreement"]
    assert other["distance"] > 5 * real["distance"]
    assert (other["beat"] > 0.3) == (kind == "clicks")
    assert real["silent_or_frozen"] == 0
    assert (other["silent_or_frozen"] > 0.8) == (kind != "shuffled")


def test_tempo_and_key_are_told_apart():
    faster, higher = measures("faster"), measures("higher")
    assert min(faster["beat"], faster["chroma_agreement"], higher["tempo_agreement"]) > 0.8
    assert max(faster["beat_at_tempo"], faster["tempo_agreement"], higher["chroma_agreement"]) < 0.3


def test_the_frechet_distance_of_a_shifted_and_scaled_cloud():
    cloud = np.random.default_rng(0).normal(size=(200, 3)) @ np.triu(np.ones((3, 3)))
    cloud -= cloud.mean(0)
    assert frechet_distance(cloud, 3 * cloud + 1) == pytest.approx(3 + 4 * np.cov(cloud.T).trace())


def test_a_copy_is_found_in_spite_of_slips():
    source, slipped, broken = np.arange(100), np.arange(30, 60), np.arange(30, 60)
    slipped[[5, 6, 20]] = broken[10:13] = 500
    sequences = [slipped, broken, source[::-1], source + 100]
    assert longest_copies(sequences, [source[:3], source]).tolist() == [30, 17, 1, 0]


@pytest.mark.slow
def test_the_end_of_a_run_eval_and_the_report_give_the_measures(tmp_path):
    for name, seconds in {"a": 9, "b": 10}.items():  # each holds the whole of the other
        write_audio(tmp_path / "songs" / f"{name}.wav", groove(10)[: seconds * RATE], RATE)
    prepare(tmp_path / "songs", tmp_path / "data", workers=0)
    keys = {"data.path": str(tmp_path / "data"), "sample.seconds": 4, "sample.count": 1, "eval.prompts": 1}
    train(tiny_music(tmp_path / "run", keys | {"sample.fill_window": True}))
    last, scores = json_lines(tmp_path / "run")[-1], evaluate(tmp_path / "run")
    assert {key: last[key] for key in scores} == pytest.approx(scores)
    assert scores["music_real/beat_at_tempo"] > 0.5 > scores["music/beat_at_tempo"]
    assert scores["music_real/copied_s"] > 3 > 1 > scores["music/copied_s"]
    assert "music/beat" not in evaluate(tmp_path / "run", prompts=0)
    report(tmp_path / "run", out=tmp_path / "page.html")
    assert f"<td>{scores['music_real/beat']:.2f}</td>" in (tmp_path / "page.html").read_text()
