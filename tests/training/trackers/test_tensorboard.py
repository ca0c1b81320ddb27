from pathlib import Path

import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray

import raytrainer
from raytrainer.storage import Folder
from tests.music import tiny_music
from tests.support import json_lines


def read_back(folder):
    """Each tag's values by step, as TensorBoard's own reader gives them."""
    events = EventAccumulator(str(folder), size_guidance={"tensors": 0}).Reload()
    return {
        tag: [(event.step, make_ndarray(event.tensor_proto).tolist()) for event in events.Tensors(tag)]
        for tag in events.Tags()["tensors"]
    }


def losses(run):
    return [(line["step"], pytest.approx(line["train/loss"])) for line in json_lines(run)[1:]]


@pytest.mark.slow
def test_tensorboard_shows_the_curve_of_metrics_jsonl_across_a_rollback_and_a_resume(tiny):
    ruined = {"optim.lr": 30, "rollback": {"patience": 3, "lr_factor": 1e-4}}
    status = raytrainer.train(
        tiny(ruined | {"tensorboard.enabled": True, "sample": {"count": 1, "prompt": "<b>"}})
    )
    raytrainer.resume(status.dir, {"train.steps": 12})
    found = read_back(Path(status.dir, "tensorboard"))
    assert status.rollbacks == 1 and found["train/loss"] == losses(status.dir)
    assert [(step, text[0][:7]) for step, text in found["samples/text-1/text_summary"]] == [
        (10, b"    <b>"),
        (12, b"    <b>"),
    ]


@pytest.mark.slow
def test_music_samples_reach_tensorboard_as_sound_and_picture(tmp_path):
    run = raytrainer.train(tiny_music(tmp_path, {"tensorboard.enabled": True, "sample.count": 1})).dir
    found, sample = read_back(Path(run, "tensorboard")), f"{run}/samples/step-00000003-from-nothing-1"
    assert found["samples/from-nothing-1_wav"][0][1][0] == Path(f"{sample}.wav").read_bytes()
    assert found["samples/from-nothing-1_png"][0][1][2] == Path(f"{sample}.png").read_bytes()


@pytest.mark.slow
def test_a_run_in_a_bucket_gets_its_event_file(tiny, s3, tmp_path):
    raytrainer.train(tiny({"run.dir": s3, "tensorboard.enabled": True}))
    (name,) = (folder := Folder.at(s3) / "tensorboard").names()
    (tmp_path / name).write_bytes(folder.read(name))
    assert read_back(tmp_path)["train/loss"] == losses(s3)
