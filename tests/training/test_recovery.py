"""Stops, kills, divergence and damage, none of which may lose or change a run."""

import functools
import json
import resource
import signal
import subprocess
from functools import partial
from pathlib import Path

import pytest

import raytrainer
from raytrainer.storage import Folder
from raytrainer.storage.checkpoints import checkpoint_names
from raytrainer.storage.formats import MODEL
from raytrainer.training.recovery import find_resume_point, find_together
from raytrainer.training.run_logger import RunLogger
from tests.cluster.support import config_file, running, wait_for_step
from tests.support import COMMAND, assert_same_run, events, json_lines, last_weights, series
from tests.training.support import EVERY_GUARD, on_gloo, spec_of, train_here, train_on_gloo


def names(run):
    return checkpoint_names(Folder.at(run))


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_stopped_at_every_third_step_a_run_is_bit_for_bit_the_unbroken_one(tiny, optimizer):
    keys = EVERY_GUARD | {"optim": {"name": optimizer, "lr": 0.02}}
    unbroken, broken = spec_of(tiny(keys)), spec_of(tiny(keys, "broken"))
    train_here(unbroken)
    assert {train_here(broken, stop_at=step) for step in range(2, 80, 3)} == {"stopped"}
    assert train_here(broken) == "finished"
    assert_same_run(unbroken.folder.path, broken.folder.path)
    assert series(broken.folder.path, "step") == list(range(81))


@pytest.mark.slow
def test_killed_on_three_workers_a_run_is_bit_for_bit_the_unbroken_one(tiny):
    # Wide enough for DDP to use several buckets, which it regroups after each start.
    keys = EVERY_GUARD | {"model.width": 192, "train.steps": 45, "optim.name": "adamw"}
    unbroken, broken = spec_of(tiny(keys)), spec_of(tiny(keys, "broken"))
    assert train_on_gloo(unbroken, 3) == [0, 0, 0]
    assert train_on_gloo(broken, 3, die_at=27)[0] == -signal.SIGKILL
    assert train_on_gloo(broken, 3) == [0, 0, 0]
    assert_same_run(unbroken.folder.path, broken.folder.path)


@pytest.mark.slow
def test_resumed_on_another_number_of_workers_a_run_sees_the_same_batches(tiny):
    keys = {"train.steps": 60, "model.dropout": 0.1}
    unbroken, moved = spec_of(tiny(keys)), spec_of(tiny(keys, "moved"))
    train_here(unbroken)
    train_here(moved, stop_at=20)
    assert train_on_gloo(moved, 3) == [0, 0, 0]
    for key in ("train/loss", "val/loss"):
        assert series(moved.folder.path, key) == pytest.approx(series(unbroken.folder.path, key), rel=0.01)


@pytest.mark.slow
def test_a_rollback_returns_to_the_anchor_lowers_the_rate_and_passes_over_the_batches(tiny):
    run = raytrainer.train(tiny(EVERY_GUARD | {"panic.enabled": False, "schedule.kind": "constant"})).dir
    (rollback,) = events(run, "rollback")
    # Batches 48 to 51 are skipped, so the checkpoint at step 50 is unhealthy and the one at 40 serves.
    assert rollback["step"] == 40
    assert "from step 52: steps kept being skipped. Batches 40 to 61 are passed over" in rollback["text"]
    assert [event["step"] for event in events(run, "skip")] == [13, 37, 49, 50, 51, 52]
    lines = json_lines(run)
    assert [line["step"] for line in lines] == list(range(81))
    assert (lines[40]["optim/lr"], lines[41]["optim/lr"]) == pytest.approx((0.02, 0.014))
    assert (lines[13]["train/loss"], lines[80]["guard/rollbacks"], lines[80]["guard/skips"]) == (None, 1, 6)
    assert lines[80]["val/loss"] < 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"optim.lr": 1e4, "train.steps": 40}, "5 rollbacks did not heal it"),
        ({"optim.lr": 1e4, "train.steps": 4}, "no better than an untrained model's"),
        ({"optim.lr": 1e4, "train.steps": 40, "rollback.limit": 0}, "diverged at step 11:"),
        ({"optim.lr": 1e30, "rollback.enabled": False}, "diverged at step 10: the last validation loss"),
    ],
)
def test_a_run_that_cannot_heal_says_that_it_diverged(tiny, keys, said):
    config = tiny(keys)
    with pytest.raises(raytrainer.RunFailed, match=said):
        raytrainer.train(config)
    status = raytrainer.status(config.run.dir)
    assert (status.state, status.best_step) == ("diverged", 0)
    assert said in status.reason


@pytest.mark.slow
def test_a_diverged_run_that_is_given_a_lower_rate_starts_from_healthy_weights(tiny):
    keys = {"train.steps": 30, "checkpoint.every": 5, "rollback.limit": 0}
    config = tiny(keys | {"optim.lr": 1e4})
    with pytest.raises(raytrainer.RunFailed):
        raytrainer.train(config)
    raytrainer.resume(config.run.dir, {"optim.lr": 0.02}, allow_change=["optim.lr"])
    assert_same_run(config.run.dir, raytrainer.train(tiny(keys, "healthy")).dir)


@pytest.mark.slow
def test_a_rollback_whose_anchor_is_damaged_takes_the_checkpoint_before(tiny):
    spec = spec_of(tiny(EVERY_GUARD | {"checkpoint.keep": 4}))
    train_here(spec, stop_at=47)
    (spec.folder / "checkpoints" / "step-00000040").write("weights.safetensors", b"rubbish")
    assert train_here(spec) == "finished"
    assert events(spec.folder.path, "rollback")[0]["step"] == 30


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGHUP])
def test_a_signal_saves_even_when_it_has_ended_the_reader_of_the_output(tiny, number):
    config = tiny({"train.steps": 10**6, "checkpoint.every": 10**6})
    heed = functools.partial(signal.signal, number, signal.SIG_DFL)  # tests under nohup inherit SIG_IGN
    with running(["train", config_file(config)], None, preexec_fn=heed) as process:
        wait_for_step(config.run.dir, 5, process)
        process.stdout.close()
        process.send_signal(number)
        process.wait(60)
    status = raytrainer.status(config.run.dir)
    assert (status.state, status.saved_step) == ("stopped", json_lines(config.run.dir)[-1]["step"])


@pytest.mark.slow
def test_retention_keeps_each_kind_and_nothing_else(tiny):
    def kept(name, **keys):
        run = raytrainer.train(tiny({"train.steps": 50, "eval.every": 15, "checkpoint": keys}, name)).dir
        return sorted(int(name[5:]) for name in names(run))

    # The newest (also the best), and the anchor for a rollback.
    assert kept("plain", every=20, keep=1) == [40, 50]
    assert kept("milestones", every=20, keep=1, milestone=12) == [12, 24, 36, 40, 48, 50]
    assert kept("evals", every=20, keep=1, every_eval=True) == [0, 15, 30, 40, 45, 50]
    assert kept("timer", every=1000, keep=3, minutes=1e-9) == [0, 45, 48, 49, 50]


@pytest.mark.slow
def test_the_best_by_each_loss_and_each_epochs_end_are_kept_while_a_model_overfits(tiny, tmp_path):
    (tmp_path / "short.txt").write_text(
        bytes(range(33, 127)).decode() * 9 + "what comes last is unlike the rest " * 3
    )
    keys = {"data.path": str(tmp_path / "short.txt"), "train.epochs": 3, "eval.every": 2}
    status = raytrainer.train(
        tiny(keys | {"checkpoint": {"keep": 1, "best_train": True, "every_epoch": True}})
    )
    scored = [line for line in json_lines(status.dir) if "val/loss" in line]
    best = min(scored, key=lambda line: line["val/loss"])
    best_train = min(scored[1:], key=lambda line: line["train/loss"])
    assert best["step"] < status.steps == 27  # 53 windows in batches of 6
    assert {int(name[5:]) for name in names(status.dir)} == {0, 9, 18, 27, best["step"], best_train["step"]}
    assert raytrainer.evaluate(status.dir)["step"] == best["step"]


@pytest.mark.slow
@pytest.mark.parametrize("file", ["weights.safetensors", "optimizer.safetensors", "manifest.json"])
def test_a_damaged_newest_checkpoint_gives_way_to_the_one_before(tiny, file):
    keys = {"train.steps": 20, "checkpoint.every": 5}
    unbroken, damaged = raytrainer.train(tiny(keys)).dir, raytrainer.train(tiny(keys, "damaged")).dir
    newest = Folder.at(damaged) / "checkpoints" / "step-00000020"
    content = bytearray(newest.read(file))
    content[len(content) // 2] ^= 1
    newest.write(file, content)
    assert raytrainer.resume(damaged).state == "finished"
    assert file in events(damaged, "damaged")[0]["text"]
    assert events(damaged, "resume")[0]["step"] == 15
    assert_same_run(unbroken, damaged)


@pytest.mark.slow
def test_a_disk_that_refuses_a_checkpoint_is_named_and_costs_none(tiny):
    run = raytrainer.train(tiny()).dir
    before, weights = names(run), last_weights(run)
    done = subprocess.run(
        [*COMMAND, "resume", run, "--train.steps", "20"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000)),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1
    assert done.stderr.splitlines()[-1].startswith(f"error: cannot write to {run} (File too large)")
    assert names(run) == before
    assert all(weight.equal(weights[name]) for name, weight in last_weights(run).items())
    assert raytrainer.resume(run).step == 20


def test_cutting_back_metrics_drops_later_and_torn_lines(tmp_path):
    lines = [json.dumps({"step": step, "filler": "x" * 90}) + "\n" for step in range(3000)]
    (tmp_path / "metrics.jsonl").write_text("".join(lines) + '{"step": 30')
    for step in (5000, 2999, 1200, 0, -1):
        RunLogger(Folder.at(tmp_path), print).cut_back(step)
        assert (tmp_path / "metrics.jsonl").read_text() == "".join(lines[: step + 1])


def test_a_failing_sample_is_reported_and_the_run_goes_on(tiny):
    spec = spec_of(tiny({"sample": {"count": 1, "every": 5}}))
    spec.task.render = None
    assert train_here(spec) == "finished"
    assert [event["step"] for event in events(spec.folder.path, "sample_failed")] == [5, 10]


def find_on_each_worker(world, run, expected):
    read = []
    point = find_together(world, lambda: read.append(None), partial(find_resume_point, Folder.at(run)))
    assert (point.checkpoint.name, len(point.damaged)) == (expected, 1)
    assert read


@pytest.mark.slow
def test_workers_share_the_checksums_and_all_hear_of_damage_that_one_finds(tiny, monkeypatch):
    monkeypatch.setattr("raytrainer.model.tensors.PIECE_VALUES", 2**12)
    run = Path(raytrainer.train(tiny({"checkpoint.every": 5})).dir)
    newest, before, *_ = names(run)
    files = MODEL.read_committed(Folder.at(run / "checkpoints" / newest))["files"]
    second = sorted(file for file in files if not file.startswith("optimizer"))[1]  # rank 1 reads it
    (run / "checkpoints" / newest / second).write_bytes(b"rot")
    assert on_gloo(find_on_each_worker, 2, run, before) == [0, 0]
