"""No value of a key, and no YAML, costs more than a moment before it is refused or turns out harmless."""

import contextlib
import re

import pytest

import raytrainer
from raytrainer import RunFailed, UserError, load_config
from raytrainer.cluster.resources import size_request, size_slots
from raytrainer.config.schema import key_types
from raytrainer.config.train import RunConfig
from raytrainer.config.values import convert
from tests.config.test_loading import from_yaml
from tests.support import TINY, flags


@pytest.mark.parametrize(
    ("command", "values", "said"),
    [
        ("train", {"model.layers": "1e6"}, "model.layers .* at most 1,024"),
        ("train", {"train.batch_size": "1e7"}, "train.batch_size .* at most 1,048,576"),
        ("train", {"train.batch_size": "1e6", "model.context": 4096}, "268,435,456 tokens"),
        ("train", {"sample.count": "1e9"}, "sample.count .* at most 1,024"),
        ("train", {"data.tokenizer": "bpe", "data.vocab_size": "1e12"}, "data.vocab_size .* 1,000,000"),
        ("train", {"optim.lr": "1e39"}, r"optim.lr .* at most 1e\+38"),
        ("train", {"run.workers": 50_000, "train.batch_size": 50_000}, "50000 workers.* cores hold at most"),
        ("tune", {"tune.grid_points": "1e4"}, "tune.grid_points .* at most 1,000"),
        ("tune", {"tune.grid_points": 1000, "tune.search": "grid"}, "grid has more than 10,000 points"),
    ],
)
def test_a_value_past_its_limit_is_refused_in_one_line(text_file, tmp_path, capsys, command, values, said):
    located = {"data.path": text_file, "run.dir": tmp_path / "run"}
    assert raytrainer.main([command, *flags(TINY | located | values)]) == 2
    assert re.fullmatch(f"error: .*{said}.*\n", capsys.readouterr().err)
    assert not list(tmp_path.glob("run/[!.]*"))


def is_unbounded(key):
    with contextlib.suppress(UserError):
        return isinstance(convert(key, 1e300, key_types()[key]), int | float)
    return False


SWITCHED_ON = {
    "sample": {"count": 1, "top_k": 5, "top_k_start": 9},
    "clip": {"mode": "adaptive"},
    "panic": {"enabled": True},
    "grokfast": {"enabled": True, "ratio": 0.1, "validations": 1},
    "skip": {"spikes": True},
    "train": {"max_minutes": 1e-9},
}


@pytest.mark.slow
@pytest.mark.parametrize("key", filter(is_unbounded, key_types()))
def test_a_key_without_a_limit_needs_none(tiny, monkeypatch, key):
    monkeypatch.setattr("os.fsync", lambda file: None)
    section = key.split(".")[0]
    short = {"train.steps": 1, "eval.windows": 1, "sample.max_tokens": 2, section: SWITCHED_ON.get(section)}
    with contextlib.suppress(UserError, RunFailed):  # any other exception, or a time-out, fails
        raytrainer.train(tiny(short).with_values({key: 1e300}))


@pytest.mark.parametrize("key", ["train.epochs", "schedule.decay_share"])
def test_a_share_next_to_zero_still_trains(tiny, key):
    assert raytrainer.train(tiny({"train.steps": 2}).with_values({key: 1e-300})).state == "finished"


def test_a_model_may_have_more_heads_than_channels(tiny):
    values = {"model.heads": 64, "model.head_size": 2, "train.steps": 1}
    assert raytrainer.train(tiny(values)).step == 1


def test_a_private_cluster_takes_only_the_workers_that_can_start():
    laptop = [{"CPU": 2, "GPU": 1}]
    for run in (RunConfig(workers=32, device="cpu"), RunConfig(workers=4, gpus_per_worker=0.25)):
        assert size_request(run, laptop, fixed=True).room(laptop) >= run.workers
    with pytest.raises(UserError, match="2 cores hold at most 32"):
        size_request(RunConfig(workers=33, device="cpu"), laptop, fixed=True)
    assert size_slots(RunConfig(device="cpu"), 50, 50, laptop, fixed=True).count == 32


ALIASED = "{text: &a " + "x" * 100_000 + ", many: [" + "*a," * 40_000 + "]}"


@pytest.mark.slow
def test_aliases_of_a_long_text_are_refused_before_they_are_written_out(tmp_path):
    with pytest.raises(UserError, match="once its aliases are written out"):
        from_yaml(tmp_path, f"task.options: {ALIASED}")
    with pytest.raises(UserError, match="once its aliases are written out") as refusal:
        load_config(None, {"task.options": ALIASED})
    assert len(str(refusal.value)) < 400


def test_a_huge_file_is_refused(tmp_path):
    with (tmp_path / "huge.yaml").open("wb") as file:
        file.truncate(2**28)
    with pytest.raises(UserError, match="over 2,097,152 bytes"):
        load_config(tmp_path / "huge.yaml")


@pytest.mark.parametrize("date", ["2026-13-45", "2026-01-05", "2026-01-05 25:61:00", "="])
def test_what_looks_like_a_date_is_text(tmp_path, date):
    config = from_yaml(tmp_path, f"wandb.name: {date}\ntask.options:\n  day: {date}")
    assert (config.wandb.name, config.task.options) == (date, {"day": date})
    assert from_yaml(tmp_path, config.to_yaml()) == config
    with pytest.raises(UserError, match=r"train\.steps takes a whole number"):
        from_yaml(tmp_path, f"train.steps: {date}")


@pytest.mark.parametrize(
    "value",
    [
        "0x_",
        "1" * 5000,
        "1" + ":1" * 5000,
        "!!bool maybe",
        "!!int ''",
        "!!map 3",
        "!!set {a}",
        "!!binary eA==",
    ],
    ids=lambda value: value[:12],
)
def test_a_value_that_yaml_cannot_build_is_named_with_its_line(tmp_path, value):
    with pytest.raises(UserError, match=r"mine\.yaml, line 2: .{10,120}$"):
        from_yaml(tmp_path, f"task.options:\n  a: {value}")


def test_a_long_chain_of_files_is_refused(tmp_path):
    for number in range(200):
        (tmp_path / f"{number}.yaml").write_text(f"extends: {number + 1}.yaml")
    with pytest.raises(UserError, match="more than 100 extends"):
        load_config(tmp_path / "0.yaml")
