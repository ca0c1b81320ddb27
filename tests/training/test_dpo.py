"""Whole DPO runs: what they learn, their reference, and that every way to run them gives the same."""

import math
import shutil

import pytest

import raytrainer
from raytrainer.reporting.records import RunRecord
from raytrainer.reporting.runs_page import charts_of
from raytrainer.storage import Folder
from raytrainer.training.callbacks.reference import REFERENCE, read_reference
from tests.preferences import furnish, made_up_pairs, tiny_dpo, user, write_base, write_records
from tests.support import assert_same_run, events, made_up_text, series
from tests.training.support import spec_of, train_here, train_on_gloo

KINDS = {"full": {"dpo.sft_weight": 0.2}, "lora": {"lora.rank": 4, "optim.lr": 1e-2, "dpo.sft_weight": 0}}
each_kind = pytest.mark.parametrize("kind", KINDS)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """It also has a finished run of each kind."""
    home = furnish(tmp_path_factory.mktemp("dpo"))
    for kind, values in KINDS.items():
        raytrainer.train(tiny_dpo(home, home / kind, values))
    return home


def assert_close_run(run, expected):
    for key in ("train/loss", "train/reward_margin", "val/loss", "val/reward_margin", "optim/grad_norm"):
        assert series(run, key) == pytest.approx(series(expected, key), rel=1e-3, abs=1e-5), key


@pytest.mark.slow
@each_kind
def test_it_starts_at_chance_and_learns_the_preference(home, kind):
    run = home / kind
    assert series(run, "val/reward_accuracy")[0] == series(run, "train/reward_accuracy")[0] == 0.5
    assert series(run, "val/reward_accuracy")[-1] == 1 and series(run, "val/reward_margin")[-1] > 0.05
    assert series(home / "lora", "val/loss")[0] == pytest.approx(math.log(2))
    assert raytrainer.status(run).best_step == 6


@each_kind
def test_eval_finds_the_reference_again(home, kind):
    scores = raytrainer.evaluate(home / kind)
    for key in ("val/loss", "val/reward_accuracy", "val/reward_margin"):
        assert scores[key] == pytest.approx(series(home / kind, key)[-1], rel=1e-4)


@pytest.mark.slow
@each_kind
def test_a_stopped_run_resumes_bit_for_bit(home, kind, tmp_path):
    config = tiny_dpo(home, tmp_path / "run", KINDS[kind])
    assert train_here(spec_of(config), stop_at=2) == "stopped"
    assert train_here(spec_of(config)) == "finished"
    assert_same_run(tmp_path / "run", home / kind)


@pytest.mark.slow
@pytest.mark.parametrize("trouble", ["stopped", "lost", "damaged"])
def test_a_full_tune_makes_the_log_probabilities_that_it_lacks_from_its_starting_weights(
    home, trouble, tmp_path
):
    config = tiny_dpo(home, run := tmp_path / "run", KINDS["full"] | {"train.micro_batch_size": 2})
    train_here(spec_of(config.with_values({"run.dir": tmp_path / "unbroken"})))
    train_here(spec_of(config), stop_at=1 if trouble == "stopped" else 3)
    if trouble == "stopped":  # asked for before the first step, so while they were being computed
        assert len(read_reference(Folder.at(run))[1]) < len(
            read_reference(Folder.at(tmp_path / "unbroken"))[1]
        )
    elif trouble == "lost":
        (run / REFERENCE).unlink()
    else:
        content = bytearray((run / REFERENCE).read_bytes())
        content[200] ^= 1
        (run / REFERENCE).write_bytes(content)
    train_here(spec_of(config))
    (assert_same_run if trouble == "stopped" else assert_close_run)(run, tmp_path / "unbroken")


@pytest.mark.slow
def test_a_short_run_computes_only_its_own_pairs_and_a_longer_one_refuses_another_reference(home, tmp_path):
    base, run = shutil.copytree(home / "base", tmp_path / "base"), tmp_path / "run"
    raytrainer.train(tiny_dpo(home, run, {"init.model": base, "train.steps": 2}))
    assert len(read_reference(Folder.at(run))[1]) < 60
    write_base(base, seed=1)
    with pytest.raises(raytrainer.UserError, match="base has changed"):
        raytrainer.resume(run, {"train.steps": 6})
    with pytest.raises(raytrainer.UserError, match="base has changed"):
        raytrainer.evaluate(run)


@pytest.mark.slow
def test_an_adapter_learns_the_same_from_log_probabilities_computed_beforehand(home, tmp_path):
    flat = KINDS["lora"] | {"schedule": {"kind": "constant", "warmup_steps": 0}}
    for name, length in (("off", {"train.steps": 4}), ("beforehand", {"train.epochs": 2})):
        train_here(spec_of(tiny_dpo(home, tmp_path / name, flat | length)), stop_at=4)
    assert len(read_reference(Folder.at(tmp_path / "off"))[1]) < 30
    assert len(read_reference(Folder.at(tmp_path / "beforehand"))[1]) == 120
    assert series(tmp_path / "off") == pytest.approx(series(tmp_path / "beforehand"), rel=1e-4)


@pytest.mark.slow
@each_kind
@pytest.mark.parametrize("sharding", ["none", "full"])
def test_two_workers_with_unequal_shares_give_the_run_of_one(home, kind, sharding, tmp_path):
    values = {"train": {"sharding": sharding, "micro_batch_size": 1, "activation_checkpointing": True}}
    spec = spec_of(tiny_dpo(home, tmp_path / "run", KINDS[kind] | values))
    assert train_on_gloo(spec, 2, stop_at=3) == [0, 0]
    (tmp_path / "run" / REFERENCE).unlink()
    assert train_on_gloo(spec, 2) == [0, 0]
    assert_close_run(tmp_path / "run", home / kind)


@pytest.mark.slow
def test_a_model_that_ranks_well_but_is_ruined_is_rolled_back_and_never_best(home, tmp_path):
    # The rejected answers go on as the chosen ones do, so the margin is bought with both.
    ruinous = {"optim.lr": 1, "dpo": {"sft_weight": 0, "beta": 0.01}, "rollback": {"lr_factor": 0.003}}
    raytrainer.train(
        tiny_dpo(home, unguarded := tmp_path / "unguarded", ruinous | {"dpo.max_nll_rise": None})
    )
    assert raytrainer.evaluate(unguarded)["val/chosen_nll_rise"] > 2
    raytrainer.train(tiny_dpo(home, guarded := tmp_path / "guarded", ruinous))
    assert "dpo.max_nll_rise" in events(guarded, "rollback")[0]["text"]
    scores = raytrainer.evaluate(guarded)
    assert scores["val/chosen_nll_rise"] < 2 and scores["val/reward_accuracy"] > 0.9


@pytest.mark.slow
def test_a_mixture_of_pairs_reports_each_source(home, tmp_path):
    other = write_records(tmp_path / "other.jsonl", made_up_pairs(40, seed=1))
    values = {"data.mix": {str(home / "pairs.jsonl"): 1, str(other): 1}, "eval.train_windows": 2}
    raytrainer.train(tiny_dpo(home, run := tmp_path / "run", values))
    margins = [series(run, f"val/{name}reward_margin")[-1] for name in ("", "pairs/", "other/")]
    assert margins[0] == pytest.approx((margins[1] + margins[2]) / 2) and margins[0] > 0


@each_kind
def test_the_result_is_a_text_model(home, kind, tmp_path):
    messages = [user("The cat sees the moon.")]
    answer = raytrainer.load(home / kind, "cpu").chat(messages, temperature=0, max_tokens=5)
    raytrainer.export(home / kind, tmp_path / "hf", format="hf")
    assert raytrainer.load(tmp_path / "hf", "cpu").chat(messages, temperature=0, max_tokens=5) == answer
    (text := tmp_path / "story.txt").write_text(made_up_text(2000))
    assert raytrainer.evaluate(home / kind, text) == pytest.approx(raytrainer.evaluate(tmp_path / "hf", text))


def test_the_report_charts_accuracy_and_margin(home):
    runs = [RunRecord.read(Folder.at(home / kind), kind) for kind in KINDS]
    alone, overlaid = ({chart.title: chart.curves for chart in charts_of(some)} for some in (runs[:1], runs))
    for title, key in (("Reward accuracy", "reward_accuracy"), ("Reward margin", "reward_margin")):
        for curve, prefix in zip(alone[title], ("train", "val"), strict=True):
            assert curve.y == pytest.approx(series(home / "full", f"{prefix}/{key}"), rel=1e-5)
        assert [curve.name for curve in overlaid[f"Validation {title.lower()}"]] == list(KINDS)


@pytest.mark.parametrize(
    ("values", "said"),
    [
        ({"init.model": None}, "name that as init.model"),
        ({"model.context": 16}, "no pair of the train split fits model.context 16"),
        ({"task.name": "text"}, "preset dpo"),
        ({"dpo.label_smoothing": 0.5}, "dpo.label_smoothing"),
    ],
)
def test_a_mistake_gets_its_remedy(home, values, said, tmp_path):
    with pytest.raises(raytrainer.UserError, match=said):
        raytrainer.train(tiny_dpo(home, tmp_path / "run", values))
