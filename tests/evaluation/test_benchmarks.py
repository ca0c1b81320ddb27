"""Benchmarks from the command, in training, on several workers and in a sweep."""

import json
import math

import pytest
import torch

import raytrainer
from raytrainer.config.outputs import EvalConfig
from raytrainer.errors import UserError
from raytrainer.evaluation import likelihood
from raytrainer.evaluation.benchmarks import scoring
from raytrainer.evaluation.benchmarks.grading import answer_ending
from raytrainer.evaluation.benchmarks.items import Item
from raytrainer.evaluation.benchmarks.prompts import encode_benchmarks
from tests.evaluation.support import (
    chat_task,
    choice_items,
    plain_log_prob,
    read_items,
    sum_items,
    word_items,
    write_items,
)
from tests.generation.models import write_tiny
from tests.support import events, json_lines, series
from tests.training.support import on_gloo, spec_of, train_here, train_in

ACCURACY = "bench/quiz/accuracy"


@pytest.fixture
def files(tmp_path):
    made = {"quiz": choice_items(30), "words": word_items(6), "sums": sum_items(3)}
    return [write_items(tmp_path / f"{name}.test.jsonl", items) for name, items in made.items()]


def bench(line):
    return {key: value for key, value in line.items() if key.startswith("bench/")}


def test_the_command_scores_each_kind_as_the_plain_model_does(tmp_path, files, capsys):
    folder, out = write_tiny(tmp_path / "model", context=64), tmp_path / "items.jsonl"
    words = ["eval", folder, "--benchmark", *files, "--limit", "5", "--max-tokens", "6"]
    assert raytrainer.main([*words, "--json", "--save-items", str(out)]) == 0
    metrics, saved, model = json.loads(capsys.readouterr().out), read_items(out), raytrainer.load(folder)
    assert [item["benchmark"] for item in saved] == ["quiz"] * 5 + ["words"] * 5 + ["sums"] * 3
    for item in saved[:10]:
        texts = {f"{item['prompt']} {answer}".encode(): len(answer) + 1 for answer in item["answers"]}
        expected = [plain_log_prob(model.transformer, *case) for case in texts.items()]
        assert item["log_probs"] == pytest.approx(expected, abs=1e-3)
    for at, item in enumerate(saved[10:]):
        assert item["text"] == model.generate(f"Question: {at} + 1?\nAnswer:", max_tokens=6, temperature=0)
    right = [item["log_probs"][item["gold"]] == max(item["log_probs"]) for item in saved[:5]]
    assert (metrics[ACCURACY], metrics["bench/quiz/items"]) == (sum(right) / 5, 5)
    assert math.log(metrics["bench/words/perplexity"]) == pytest.approx(
        -sum(i["log_probs"][0] for i in saved[5:10]) / 5
    )

    assert raytrainer.main(words) == 0
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert [ACCURACY, f"{metrics[ACCURACY]:.4f}", "+/-", f"{metrics[f'{ACCURACY}_stderr']:.4f}"] in lines


def test_examples_are_earlier_paragraphs_or_earlier_turns(tmp_path):
    items = [
        {"query": "Q1", "choices": ["a", "b"], "gold": 1},
        {"query": "<|endoftext|>", "choices": ["c", "d"], "gold": 0},
    ]
    task = chat_task()
    keys = {"benchmarks": (write_items(tmp_path / "a.jsonl", items),), "benchmark_shots": 1}

    def second_item(**more):
        ids, mask = encode_benchmarks(task, EvalConfig(**keys, **more))[0].sequences[1][1]
        return ["".join("|" if at == 256 else chr(at) for at in part) for part in (ids[~mask], ids[mask])]

    assert second_item() == ["Q1 b\n\n<|endoftext|>", " d"]
    assert second_item(benchmark_chat=True) == ["<user>Q1|<assistant>b|<user><|endoftext|>|<assistant>", "d"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"limit": 0}, "--limit takes a whole number of at least 1"),
        ({"chat": True}, "no chat template"),
        ({"benchmarks": (), "shots": 0}, "--shots is for benchmarks"),
        ({"save_items": "quiz.test.jsonl"}, "would overwrite .*, which it did not write"),
    ],
)
def test_a_wrong_option_is_refused(tmp_path, files, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=message):
        raytrainer.evaluate(write_tiny(tmp_path / "model"), **{"benchmarks": files} | options)


@pytest.mark.slow
def test_a_benchmark_is_logged_decides_the_best_checkpoint_and_leaves_training_alone(tiny, files, tmp_path):
    # The model learns that the moon is right, so by this file it only gets worse.
    wrong = [item | {"gold": int(not item["gold"])} for item in choice_items(30)]
    keys = {
        "eval.benchmarks": [write_items(tmp_path / "quiz.jsonl", wrong), files[1]],
        "eval.benchmark_every": 4,
        "eval.benchmark_limit": 20,
        "eval.best_metric": ACCURACY,
    }
    plain = raytrainer.train(tiny({"eval.every": 3}, "plain"))
    run = raytrainer.train(tiny(keys | {"eval.every": 3}))
    assert series(run.dir) == series(plain.dir)
    lines = [line for line in json_lines(run.dir) if ACCURACY in line]
    assert [line["step"] for line in lines] == [0, 4, 8, 10]
    best = max(lines, key=lambda line: (line[ACCURACY], -line["val/loss"]))
    assert run.best_step == best["step"] < plain.best_step
    assert bench(raytrainer.evaluate(run.dir, benchmarks=keys["eval.benchmarks"], limit=20)) == bench(best)
    assert "do not fit the model's context of 16 tokens" in events(run.dir, "benchmark")[0]["text"]

    other = {"eval.benchmark_limit": 5, "train.steps": 12}
    assert raytrainer.resume(run.dir, other, allow_change=["eval"]).best_step == 12
    stopped = raytrainer.train(tiny(keys | {"eval.every": 1, "eval.patience": 1}, "stopped"))
    assert stopped.step in (4, 8) and ACCURACY in stopped.reason


@pytest.mark.slow
def test_a_run_that_stops_early_ends_with_its_benchmarks(tiny, files):
    keys = {"benchmarks": files[:1], "benchmark_every": 100, "benchmark_limit": 4, "every": 1, "patience": 1}
    run = raytrainer.train(tiny({"eval": keys, "optim.lr": 1e-30}))
    assert [line["step"] for line in json_lines(run.dir) if ACCURACY in line] == [0, run.step] == [0, 1]


def test_a_benchmarks_key_without_a_benchmark_is_said_to_be_unused(caplog):
    assert encode_benchmarks(chat_task(), EvalConfig(benchmark_shots=3)) == []
    assert "eval.benchmark_shots does nothing" in caplog.text


@pytest.mark.parametrize(
    ("answer", "chat", "ending"),
    [("Paris", True, "\n"), ("42", False, "\n\n"), ("42", True, None), ("6 x 7\n#### 42", False, None)],
)
def test_where_a_generated_answer_ends(answer, chat, ending):
    assert answer_ending(Item("Q", [answer]), chat) == ending


def test_a_metric_that_no_benchmark_gives_is_refused_before_training(tiny, files):
    with pytest.raises(UserError, match=f"eval.best_metric takes .*{ACCURACY}, .*not bench/quiz/chance"):
        raytrainer.train(tiny({"eval.benchmarks": files, "eval.best_metric": "bench/quiz/chance"}))
    with pytest.raises(UserError, match=f"tune.metric takes .*not {ACCURACY}"):
        raytrainer.tune(tiny({"tune.metric": ACCURACY}))


def train_in_small_batches(world, *specs):
    likelihood._PASS_TOKENS["cpu"], scoring._GENERATED_TOGETHER = 100, 1
    for spec in specs:
        train_in(world, spec)


@pytest.mark.slow
def test_the_results_do_not_depend_on_the_workers_or_on_sharding(tiny, files, tmp_path, monkeypatch):
    keys = {
        "init.model": write_tiny(tmp_path / "model", layers=1),
        "train.steps": 1,
        "eval": {"benchmarks": files, "benchmark_max_tokens": 3, "benchmark_limit": 11},
    }
    alone, *shared = (
        spec_of(tiny(keys | {"train.sharding": way}, name))
        for name, way in zip("abc", ["none", "none", "full"], strict=True)
    )
    monkeypatch.setitem(likelihood._PASS_TOKENS, "cpu", 100)
    monkeypatch.setattr(scoring, "_GENERATED_TOGETHER", 1)
    train_here(alone)
    assert on_gloo(train_in_small_batches, 2, *shared) == [0, 0]
    first, last = map(bench, json_lines(alone.folder.path))
    for spec in shared:
        assert list(map(bench, json_lines(spec.folder.path))) == [first, pytest.approx(last, rel=1e-2)]


def test_ray_workers_give_each_item_the_result_that_one_process_does(ray_cluster, tmp_path, files):
    files[0] = write_items(tmp_path / "many.jsonl", choice_items(100))
    options = {"model": write_tiny(tmp_path / "model", context=32), "benchmarks": files, "max_tokens": 3}
    for workers in (0, 2):
        raytrainer.evaluate(**options, workers=workers, save_items=tmp_path / f"{workers}.jsonl")
    assert read_items(tmp_path / "2.jsonl") == read_items(tmp_path / "0.jsonl")


@pytest.mark.slow
def test_a_sweep_maximises_an_accuracy(tiny, files, tmp_path):
    tune = {
        "space": {"optim.lr": {"grid": [1e-9, 0.02]}},
        "search": "grid",
        "baseline": False,
        "checks": 2,
        "metric": ACCURACY,
    }
    result = raytrainer.tune(tiny({"tune": tune, "eval.benchmarks": files[:1], "train.steps": 20}))
    best, worst = result.trials
    assert best.values == {"optim.lr": 0.02} and best.loss == max(best.losses) > worst.loss
    assert raytrainer.evaluate(result.dir, benchmarks=files[0])[ACCURACY] == best.loss
    assert result.best_config.eval.best_metric == ACCURACY


def test_a_model_that_has_diverged_scores_nan(tmp_path, files, monkeypatch):
    monkeypatch.setattr("raytrainer.model.transformer.LMHead.logits", lambda head, x: head.out(x) * torch.nan)
    metrics = raytrainer.evaluate(
        write_tiny(tmp_path / "model"), benchmarks=files, save_items=tmp_path / "i.jsonl"
    )
    assert [math.isnan(metrics[f"bench/{name}/accuracy"]) for name in ("quiz", "words", "sums")] == [True] * 3
    assert {item["accuracy"] for item in read_items(tmp_path / "i.jsonl")} == {None}
