"""lm-evaluation-harness scores a local multiple-choice task through the server and through transformers.

    python benchmarks/harness.py TEXT_FILE [--model openai-community/gpt2]

Needs the `bench` extra. Each question is a line of the text, and asks which of four lines comes next.
"""

import argparse
import json
import random
import tempfile
from itertools import pairwise
from pathlib import Path

import lm_eval
import numpy as np
import yaml
from lm_eval.tasks import TaskManager

import raytrainer

TASK = "next_line"


def write_task(text: str, questions: int, folder: Path) -> None:
    lines = [line for line in text.splitlines() if len(line) > 30]
    draw = random.Random(0)
    with (folder / "questions.jsonl").open("w") as file:
        for line, following in draw.sample(list(pairwise(lines)), questions):
            choices = draw.sample([following, *draw.sample(lines, 3)], 4)
            print(json.dumps({"line": line, "choices": choices, "gold": choices.index(following)}), file=file)
    task = {
        "task": TASK,
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / "questions.jsonl")}, "cache_dir": str(folder)},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "line",
        "doc_to_choice": "choices",
        "doc_to_target": "gold",
        "metric_list": [
            {"metric": name, "aggregation": "mean", "higher_is_better": True} for name in ("acc", "acc_norm")
        ],
    }
    (folder / "task.yaml").write_text(yaml.safe_dump(task))


def score(backend: str, options: dict[str, str], folder: Path) -> np.ndarray:
    """Prints the accuracies, and returns each choice's log-likelihood."""
    tasks = TaskManager(include_path=str(folder), include_defaults=False)
    found = lm_eval.simple_evaluate(backend, options, [TASK], task_manager=tasks, batch_size=8, device="cpu")
    result = found["results"][TASK]
    print(f"{backend}: acc {result['acc,none']:.4f}, acc_norm {result['acc_norm,none']:.4f}")
    return np.array([[answer[0] for answer in sample["filtered_resps"]] for sample in found["samples"][TASK]])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--questions", type=int, default=40)
    parser.add_argument("--port", type=int, default=8000)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_task(args.text.read_text("utf-8"), args.questions, folder)
        theirs = score("hf", {"pretrained": args.model, "dtype": "float32"}, folder)
        with raytrainer.serve(args.model, name=args.model, port=args.port) as url:
            ours = score(
                "local-completions", {"model": args.model, "base_url": f"{url}/v1/completions"}, folder
            )
    print(f"largest difference among {ours.size} log-likelihoods: {np.abs(ours - theirs).max():.1e}")


if __name__ == "__main__":
    main()
