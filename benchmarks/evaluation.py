"""Scores benchmarks here and in lm-evaluation-harness, and compares the two item by item and in speed.

    python benchmarks/evaluation.py FILE... [--model openai-community/gpt2] [--turns 4] [--items 32]

Needs the `bench` extra. Each FILE is JSON Lines in one of the three forms of docs/evaluation.md. Both sides
run in float32 on the same device, and take turns, so that other load on the machine slows both alike. The
items of a turn are of like length, so that the harness pads as little as it would on a whole set. It runs
each turn at every one of --batch-sizes, and its best total counts. The clock covers tokenizing and scoring,
but not loading a model or writing the harness's prompts.
"""

import argparse
import logging
import os
import tempfile
import time
from collections import Counter

os.environ["TQDM_DISABLE"] = "1"

import numpy as np
import torch
from lm_eval.api.task import ConfigurableTask
from lm_eval.models.huggingface import HFLM

from raytrainer.config.outputs import EvalConfig
from raytrainer.convert.loading import read_model
from raytrainer.distributed.world import World
from raytrainer.evaluation.benchmarks.prompts import Benchmark, encode_benchmark, load_benchmarks
from raytrainer.evaluation.benchmarks.scoring import merge, score_share
from raytrainer.evaluation.loss import Evaluator
from raytrainer.model.devices import choose_device
from raytrainer.tasks import make_task

OUR_NAMES = {"acc": "accuracy", "acc_norm": "accuracy_norm"}


def harness_task(file: str, kind: str, args: argparse.Namespace, cache: str) -> ConfigurableTask:
    if kind == "generation":  # the harness's own gsm8k, with its filters and stop strings
        from lm_eval.tasks import TaskManager

        config = dict(TaskManager(include_path=None).task_index["gsm8k"].cfg)
        config |= {"dataset_name": None, "training_split": None}
        config["generation_kwargs"] |= {"max_gen_toks": args.max_tokens}
        config |= {"doc_to_text": "question"} if args.chat else {}
    elif kind == "multiple_choice":
        config = {
            "output_type": kind,
            "doc_to_text": "query",
            "doc_to_choice": "choices",
            "doc_to_target": "gold",
        }
    else:
        config = {
            "output_type": "loglikelihood",
            "doc_to_text": "context",
            "doc_to_target": "{{' ' + continuation}}",
        }
    config |= {"task": "compared", "dataset_path": "json", "test_split": "test", "fewshot_split": "test"}
    config |= {
        "dataset_kwargs": {"data_files": {"test": file}, "cache_dir": cache},
        "num_fewshot": args.shots,
    }
    task = ConfigurableTask(config=config)
    task.set_fewshot_seed(1234)  # the default of its command
    return task


def turns(benchmark: Benchmark, count: int, size: int) -> list[list[int]]:
    """The items around the middle of each of `count` equal parts of the benchmark, sorted by length."""
    lengths = [len(item.prompt) + np.mean(list(map(len, item.answers))) for item in benchmark.items]
    parts = np.array_split(np.argsort(lengths, kind="stable"), count)
    return [part[max(0, len(part) - size) // 2 :][:size].tolist() for part in parts]


def compare(file: str, evaluator: Evaluator, harness: HFLM, args: argparse.Namespace, cache: str) -> None:
    keys = EvalConfig(
        benchmarks=(file,), benchmark_limit=args.limit, benchmark_shots=args.shots, benchmark_chat=args.chat
    )
    (benchmark,) = load_benchmarks(keys)
    task = harness_task(file, benchmark.kind, args, cache)
    task.build_all_requests(
        limit=args.limit,
        apply_chat_template=args.chat,
        fewshot_as_multiturn=args.chat,
        chat_template=harness.apply_chat_template if args.chat else None,
    )
    seconds: Counter[int | str] = Counter()
    ours = {}
    for turn in turns(benchmark, args.turns, args.items):
        requests = [request for request in task.instances if request.doc_id in turn]
        part = benchmark._replace(
            items=[benchmark.items[at] for at in turn], examples=[benchmark.examples[at] for at in turn]
        )
        sides = list(args.batch_sizes)
        sides.insert(len(sides) // 2, "ours")
        for side in sides:
            began = time.perf_counter()
            if side == "ours":
                encoded = encode_benchmark(part, evaluator.task, args.max_tokens)
                ours |= zip(turn, merge(score_share(evaluator, encoded)), strict=True)
            else:
                harness.batch_size_per_gpu = side
                answers = getattr(harness, requests[0].request_type)(requests, disable_tqdm=True)
            seconds[side] += time.perf_counter() - began
        for request, answer in zip(requests, answers, strict=True):
            request.resps.append(answer)
    task._instances = [request for request in task.instances if request.resps]
    best = min(args.batch_sizes, key=seconds.__getitem__)
    tried = ", ".join(f"{seconds[size]:.1f} s at batch size {size}" for size in args.batch_sizes)
    print(f"{benchmark.name}, {len(ours)} items: {agreement(task, ours)}")
    print(
        f"  {seconds[best] / seconds['ours']:.2f} times as fast: {seconds['ours']:.1f} s against {tried}",
        flush=True,
    )


def agreement(task: ConfigurableTask, ours: dict[int, dict]) -> str:
    task.apply_filters()
    same: Counter[str] = Counter()
    right: Counter[str] = Counter()
    gaps = []
    for index, result in ours.items():
        requests = [request for request in task.instances if request.doc_id == index]
        for way in requests[0].filtered_resps:
            grades = task.process_results(
                requests[0].doc, [request.filtered_resps[way] for request in requests]
            )
            names = OUR_NAMES | {"exact_match": way.replace("-", "_")}
            for theirs in sorted(names.keys() & grades.keys()):
                same[names[theirs]] += result[names[theirs]] == grades[theirs]
                right[names[theirs]] += result[names[theirs]]
        if "text" in result:
            same["text"] += result["text"] == requests[0].resps[0]
        else:
            gaps += list(np.subtract(result["log_probs"], [request.resps[0][0] for request in requests]))
    parts = [
        f"{name} equal on {count}" + f" ({right[name]} right)" * (name in right)
        for name, count in same.items()
    ]
    return ", ".join(parts + ([f"log-likelihoods within {np.abs(gaps).max():.1e}"] if gaps else []))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("files", nargs="+")
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--limit", type=int, default=500, help="choose among the first items of each file")
    parser.add_argument("--turns", type=int, default=4)
    parser.add_argument("--items", type=int, default=32, help="in each turn")
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[4, 8, 16, 32])
    parser.add_argument("--shots", type=int, default=0)
    parser.add_argument("--chat", action="store_true")
    parser.add_argument("--max-tokens", type=int, default=256)
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    device, stored = choose_device(), read_model(args.model)
    task = make_task(
        stored.config.with_values({"model.context": stored.config.model.longest_context}), stored.tokenizer
    )
    model = task.build_model().requires_grad_(False)
    model.load_weights(stored.weights)
    evaluator = Evaluator(task, model.to(device), World(device), torch.float32)
    harness = HFLM(args.model, device=device.type, dtype="float32")
    harness.model(torch.zeros(1, 8, dtype=torch.long, device=device))  # its weights are read on first use
    with tempfile.TemporaryDirectory() as cache:
        for file in args.files:
            compare(file, evaluator, harness, args, cache)


if __name__ == "__main__":
    main()
