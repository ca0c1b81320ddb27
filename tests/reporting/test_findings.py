import random
from pathlib import Path

import pytest

import raytrainer
from raytrainer.reporting import findings
from tests.reporting.support import config, guarded_run, record, rewritten
from tests.support import json_lines, made_up_text, series


def falling(step):
    return 1 + 30 / (step + 10) + (1000 - step) / 2000


def history(changes):
    """A healthy run of 1,000 steps, but for the keys that `changes` gives functions of the step for."""
    noise = random.Random(0)
    keys = {
        "train/loss": lambda step: falling(step) * noise.gauss(1, 0.03),
        "val/loss": falling,
        "speed/tokens_per_s": lambda step: noise.gauss(1000, 50),
        "data/tokens": lambda step: step * 1000,
        "time/train_s": float,
        **changes,
    }
    return [
        {"step": step} | {key: of(step) for key, of in keys.items() if key != "val/loss" or step % 50 == 0}
        for step in range(1001)
    ]


def turning(step):
    return falling(min(step, 400)) + max(0, step - 400) / 1000


@pytest.mark.parametrize(
    ("changes", "headlines"),
    [
        ({}, ["Still improving."]),
        ({"val/loss": turning}, ["Overfitting since step 400."]),
        ({"val/loss": turning, "train/loss": turning}, ["Getting worse since step 400."]),
        ({"val/loss": lambda step: 4 + step / 1000}, ["Overfitting from the start."]),
        ({"val/loss": lambda step: falling(min(step, 300))}, ["Level since step 300."]),
        ({"val/loss": lambda step: 4 - step / 1e6}, ["It has learned next to nothing."]),
        (
            {"time/data_wait_s": lambda step: step / 3},
            ["33% of the time was spent waiting for data.", "Still improving."],
        ),
        ({"time/sample_s": float}, ["50% of the time was spent sampling.", "Still improving."]),
        ({"time/sample_s": lambda step: 1000.0 * (step == 1000)}, ["Still improving."]),
        ({"time/eval_s": float}, ["50% of the time was spent validating.", "Still improving."]),
        (
            {"train/loss": lambda step: 9 if step == 613 else falling(step)},
            ["Training loss spiked at step 613.", "Still improving."],
        ),
        (
            {"speed/tokens_per_s": lambda step: 400 if step > 700 else 1000},
            ["It slowed down by 60%.", "Still improving."],
        ),
    ],
)
def test_a_history_gets_its_findings_and_no_others(changes, headlines, tmp_path):
    run = record(rewritten(tmp_path / "run", history(changes)))
    assert [found.headline for found in findings.of_run(run)] == headlines


@pytest.mark.parametrize(
    ("state", "said"),
    [
        (
            {"state": "running"},
            "Crashed at step 10 of 20. Its process died without a word. To go on from step 10",
        ),
        (
            {"state": "stopped", "reason": "SIGTERM"},
            "Stopped at step 10 of 20 (SIGTERM). To go on from step 10",
        ),
        ({"state": "failed", "reason": "the disk is full"}, "Failed after step 10 of 20. The disk is full."),
    ],
)
def test_a_run_that_did_not_finish_says_so(state, said, tmp_path):
    found = findings.of_run(record(rewritten(tmp_path / "run", steps=20, **state)))
    assert any(f"{headline} {detail}".startswith(said) for _, headline, detail in found)


@pytest.mark.slow
def test_acts_of_guards_that_a_rollback_undid_are_not_counted():
    run, logged = record(guarded_run()), json_lines(guarded_run(), "events.jsonl")
    (rollback,) = (at for at, event in enumerate(logged) if event["kind"] == "rollback")
    skips = [(at, event["step"]) for at, event in enumerate(logged) if event["kind"] == "skip"]
    standing = [step for at, step in skips if at > rollback or step <= logged[rollback]["step"]]
    assert 2 <= len(standing) < len(skips)
    assert [event.step for event in run.events_in_effect("skip")] == standing
    said = " ".join(found.headline for found in findings.of_run(run))
    assert f"The guards acted: 1 rollback, {len(standing)} skipped steps, " in said and "1 restart." in said


def test_an_overlay_names_a_winner_only_on_the_same_data(tmp_path):
    fast = record(rewritten(tmp_path / "fast", history({})))
    slow = record(rewritten(tmp_path / "slow", history({"val/loss": lambda step: falling(step / 2)})))
    other = record(rewritten(tmp_path / "other", history({}), data_fingerprint="another"))
    (found,) = findings.of_overlay([slow, fast])
    assert found.headline == "fast has the lowest validation loss."
    assert "after 500k tokens, where the other took 1M" in found.detail
    assert findings.of_overlay([slow, other])[0].headline == "The losses of these runs do not compare."


@pytest.mark.slow
def test_losses_on_earlier_data_do_not_count(tmp_path):
    (tmp_path / "other.txt").write_text(made_up_text(9000).upper()[::-1])
    run = raytrainer.train(config("moved", {"train.steps": 20, "eval.every": 2})).dir
    keys = {"data.path": str(tmp_path / "other.txt"), "train.steps": 26, "rollback.enabled": False}
    status = raytrainer.resume(run, keys, allow_change=["data", "rollback"])
    assert min(series(run, "val/loss")) < status.best_loss
    assert record(Path(run)).best == (status.best_step, status.best_loss)
    assert "Still improving." in [found.headline for found in findings.of_run(record(Path(run)))]


@pytest.mark.parametrize(
    ("rise", "warnings"), [(0.1, []), (0.9, ["The chosen answers have become much less likely."])]
)
def test_a_dpo_run_is_judged_by_its_rewards_and_not_by_the_swings_of_its_loss(rise, warnings, tmp_path):
    lines = history(
        {
            "train/loss": lambda step: 0.9 if step == 613 else 0.1,
            "val/loss": lambda step: 0.69 - step / 2000,
            "val/reward_accuracy": lambda step: 0.5 + step * 0.0004,
            "val/reward_margin": lambda step: step / 500,
            "val/chosen_nll": lambda step: 1 + rise * step / 1000,
            "val/chosen_nll_rise": lambda step: rise * step / 1000,
        }
    )
    run = record(rewritten(tmp_path / "run", lines, config={"task": {"name": "dpo"}}))
    headlines = [found.headline for found in findings.of_run(run)]
    assert headlines == [*warnings, "Still improving.", "Reward accuracy is 90.0% at step 1,000."]
