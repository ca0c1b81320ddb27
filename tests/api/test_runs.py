"""Repeating, extending, changing and resetting a run, and starting one from another's weights."""

import re
import shutil
from pathlib import Path

import pytest

import raytrainer
from raytrainer import UserError
from raytrainer.convert.loading import read_model
from raytrainer.storage import Folder
from raytrainer.training.run_dir import command_lock, default_name
from tests.support import assert_same_run, events, json_lines, made_up_text, series


@pytest.fixture
def finished(tiny):
    return raytrainer.train(tiny()).dir


@pytest.mark.slow
def test_repeating_a_finished_run_says_so_and_fresh_starts_one_beside_it(tiny, finished, capsys):
    before = json_lines(finished)
    assert raytrainer.train(tiny({"run.workers": 2, "log.every": 5})).state == "finished"  # and starts no Ray
    assert "this run is finished" in capsys.readouterr().err
    assert raytrainer.train(tiny(), fresh=True).dir == f"{finished}-2"
    assert json_lines(finished) == before


def test_the_default_folder_follows_only_the_keys_that_decide_the_run(tiny):
    assert default_name(tiny()) == default_name(
        tiny({"run.workers": 3, "log.every": 7, "wandb.enabled": True})
    )
    assert default_name(tiny()) != default_name(tiny({"run.seed": 1}))
    assert default_name(tiny()).startswith("story-")


@pytest.mark.slow
def test_a_time_limit_saves_and_stops_and_the_run_goes_on_with_free_keys_changed(tiny, finished):
    stopped = raytrainer.train(tiny({"train.max_minutes": 1e-9}, "limited"))
    assert (stopped.state, stopped.reason, stopped.saved_step) == ("stopped", "train.max_minutes", 1)
    done = raytrainer.resume(stopped.dir, {"sample.count": 1, "log.watts": 100})
    assert (done.state, done.restarts) == ("finished", 1)
    assert_same_run(finished, done.dir)
    for key in ("time/train_s", "energy/estimated_kwh", "data/tokens"):
        assert series(done.dir, key) == sorted(series(done.dir, key))


def test_extending_recomputes_the_schedule_and_does_not_warm_up_again(tiny):
    run = raytrainer.train(tiny({"schedule.warmup_share": 0.5})).dir
    assert raytrainer.resume(run, {"train.steps": 40}).step == 40
    rates = series(run, "optim/lr")
    assert rates[9] < rates[10] == 0.02
    assert rates[28] == pytest.approx(0.02 * 0.5075)  # half way down the last 60% of 40 steps
    assert series(run, "step") == list(range(41))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"optim.lr": 0.01}, "optim.lr (was 0.02, now 0.01); add --allow-change optim.lr"),
        ({"run.seed": 5, "train.batch_size": 4}, "--allow-change run.seed,train.batch_size"),
        ({"model.width": 64}, "cannot change model.width (was 32, now 64)"),
        ({"data.tokenizer": "char"}, "cannot change data.tokenizer"),
        ({"data.val_fraction": 0.2}, "--allow-change data.val_fraction"),
        ({"train.steps": 5}, "length from 10 steps to 5"),
    ],
)
def test_a_changed_key_is_refused_by_name(tiny, finished, change, said):
    before = Path(finished, "config.yaml").read_text()
    for attempt in (lambda: raytrainer.train(tiny(change)), lambda: raytrainer.resume(finished, change)):
        with pytest.raises(UserError, match=re.escape(said)):
            attempt()
    assert Path(finished, "config.yaml").read_text() == before


def test_an_edit_of_the_runs_own_config_file_is_a_change_too(finished):
    file = Path(finished, "config.yaml")
    file.write_text(file.read_text().replace("layers: 1", "layers: 2"))
    with pytest.raises(UserError, match=r"cannot change model\.layers"):
        raytrainer.resume(finished)


def test_other_windows_forget_the_best_and_another_batch_size_keeps_the_place(tiny):
    run = raytrainer.train(tiny({"eval.windows": 1})).dir
    keys = {"eval.windows": 50, "train.batch_size": 12, "train.steps": 11, "optim.lr": 5}
    status = raytrainer.resume(run, keys, allow_change=["eval", "train", "optim"])
    assert (status.best_step, status.best_loss > series(run, "val/loss")[-2]) == (11, True)
    before, after = series(run, "data/epoch")[-2:]
    assert after == pytest.approx(before * 72 / 60)


@pytest.mark.slow
def test_a_retried_reset_does_not_reset_again(finished):
    steps = [raytrainer.resume(finished, {"train.max_minutes": 1e-9}, reset="both").step for _ in range(3)]
    assert steps == [1, 2, 3]
    assert series(finished, "step") == [0, 1, 2, 3]


def test_a_refused_command_leaves_the_users_empty_folder_and_a_killed_probe_is_no_content(tiny, tmp_path):
    (tmp_path / "run").mkdir()
    with pytest.raises(UserError, match="does not exist"):
        raytrainer.train(tiny({"data.path": "typo"}))
    assert list((tmp_path / "run").iterdir()) == []
    (tmp_path / "run" / ".probe-1.partial").touch()
    assert raytrainer.train(tiny()).state == "finished"


@pytest.mark.slow
def test_a_change_that_is_asked_for_takes_effect(finished):
    raytrainer.resume(finished, {"optim.lr": 0.01, "train.steps": 30}, allow_change=["optim.lr"])
    assert series(finished, "optim/lr")[10] == 0.01


@pytest.mark.slow
def test_data_is_known_by_its_content(tiny, text_file, tmp_path):
    mine = Path(shutil.copy(text_file, tmp_path / "mine.txt"))
    run = raytrainer.train(tiny({"data.path": str(mine), "data.tokenizer": "char"})).dir
    moved = mine.rename(tmp_path / "moved.txt")
    assert raytrainer.resume(run, {"train.steps": 11}).step == 11  # the prepared tokens remain
    assert raytrainer.evaluate(run)["val/loss"] == pytest.approx(raytrainer.status(run).best_loss)
    assert raytrainer.resume(run, {"train.steps": 12, "data.path": str(moved)}).step == 12
    moved.write_text(made_up_text(9000, seed=5).replace("cat", "dog"))
    with pytest.raises(UserError, match=r"--allow-change data\.path"):
        raytrainer.resume(run, {"train.steps": 13})
    assert raytrainer.resume(run, {"train.steps": 13}, allow_change=["data"]).best_step == 13
    assert raytrainer.resume(run, {"train.steps": 14}).step == 14


@pytest.mark.slow
def test_resetting_the_optimizer_keeps_the_weights_and_the_step(tiny, finished):
    twin = raytrainer.train(tiny(name="twin")).dir
    raytrainer.resume(twin, {"train.steps": 13})
    raytrainer.resume(finished, {"train.steps": 13}, reset="optimizer")
    assert series(finished)[:11] == series(twin)[:11]
    assert series(finished)[11] != series(twin)[11]
    assert read_model(finished, optimizer=True).optimizer["norm.weight/step"] == 3


@pytest.mark.slow
def test_resetting_the_schedule_starts_the_count_again_and_loses_nothing(finished):
    before = json_lines(finished)
    status = raytrainer.resume(finished, reset="schedule")
    assert series(finished, "optim/lr") == [line["optim/lr"] for line in before[1:]]
    assert series(finished)[0] < before[-1]["train/loss"] + 0.5
    assert (status.step, status.tokens) == (10, before[-1]["data/tokens"])
    assert read_model(finished, optimizer=True).optimizer["norm.weight/step"] == 20
    assert json_lines(finished, "metrics-before-t1.jsonl") == before
    assert read_model(f"{finished}/checkpoints/step-00000010").step == 10


@pytest.mark.slow
def test_two_commands_cannot_share_a_run(tiny, finished):
    with command_lock(Folder.at(finished)):
        assert raytrainer.status(finished).state == "running"
        with pytest.raises(UserError, match="another process is training"):
            raytrainer.train(tiny())
    assert raytrainer.status(finished).state == "finished"


def test_a_warm_start_brings_shape_weights_and_tokenizer_and_outlives_its_source(tiny, monkeypatch, tmp_path):
    source = raytrainer.train(tiny({"data.tokenizer": "char", "model.style": "classic"}, "source"))
    monkeypatch.chdir(tmp_path)
    config = tiny({"init.model": "source", "model": {"layers": None, "width": None, "heads": None}})
    run = raytrainer.train(config).dir
    assert series(run, "val/loss")[0] == source.best_loss
    shutil.rmtree(source.dir)
    assert raytrainer.train(config.with_values({"train.steps": 12})).step == 12


@pytest.mark.slow
@pytest.mark.parametrize("rank", [None, 2])
def test_a_relative_init_model_follows_a_job_to_the_next_copy_of_its_folder(
    tiny, monkeypatch, tmp_path, rank
):
    copies = tmp_path / "runtime_resources" / "working_dir_files"
    raytrainer.export(raytrainer.train(tiny(name="source")).dir, tmp_path / "base")
    (copies / "pkg_0").mkdir(parents=True)
    (tmp_path / "base").rename(copies / "pkg_0" / "base")
    config = tiny({"init.model": "base", "lora.rank": rank})
    for edits in range(2):  # Ray names a copy by its content
        monkeypatch.chdir(next(copies.iterdir()).rename(copies / f"pkg_{edits}"))
        run = raytrainer.train(config.with_values({"train.steps": 10 + edits}))
    monkeypatch.chdir((copies / "pkg_1").rename(copies / "pkg_2"))
    assert raytrainer.resume(run.dir, {"train.steps": 12}).step == 12
    assert len(events(run.dir, "resume")) == 2


@pytest.mark.slow
def test_a_warm_start_can_carry_the_optimizer_and_the_step(tiny):
    keys = {"schedule": {"kind": "constant", "warmup_steps": 0}, "optim": {"name": "muon", "lr": 0.02}}
    source = raytrainer.train(tiny(keys, "source")).dir
    unbroken = raytrainer.train(tiny(keys | {"train.steps": 15}, "unbroken")).dir
    carried = {"init": {"model": source, "optimizer": True, "step": True}, "train.steps": 15}
    assert series(raytrainer.train(tiny(keys | carried)).dir) == series(unbroken)[10:]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "left_out"),
    [
        ({"model.layers": 2, "init.strict": False}, "blocks.1.attention.out.bias"),
        ({"model.context": 32, "init.positions": False}, "positions.weight"),
        ({"data.tokenizer": "char", "init.embeddings": False}, "embed.tokens.weight"),
    ],
)
def test_a_partial_warm_start_lists_what_it_left_out(tiny, keys, left_out):
    source = raytrainer.train(tiny({"model.style": "classic"}, "source")).dir
    with pytest.raises(UserError, match=r"does not fit|own tokenizer"):
        raytrainer.train(tiny({"init.model": source, **dict([next(iter(keys.items()))])}))
    run = raytrainer.train(tiny({"init.model": source, **keys})).dir
    assert events(run, "warm_start")[0]["text"].startswith(f"not taken from init.model: {left_out}")
    name = "blocks.0.mlp.up.weight"
    assert (
        read_model(f"{run}/checkpoints/step-00000000").weights[name].equal(read_model(source).weights[name])
    )


def test_eval_scores_other_files_whole_and_in_bfloat16(finished, tmp_path):
    (tmp_path / "other.txt").write_text("The cat sees the moon.\n" * 45 + "0123456789" * 11)
    (tmp_path / "easy.txt").write_text("The cat sees the moon.\n" * 50)
    mixed, easy = (
        raytrainer.evaluate(finished, tmp_path / name)["val/loss"] for name in ("other.txt", "easy.txt")
    )
    assert easy < mixed < easy + 1  # the hard last tenth counts, but not alone
    halved = raytrainer.evaluate(finished, tmp_path / "easy.txt", precision="bfloat16")["val/loss"]
    assert halved != easy == pytest.approx(halved, rel=0.02)
