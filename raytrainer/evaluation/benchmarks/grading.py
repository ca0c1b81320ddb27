"""Decides whether each item was answered rightly, and sums that up as a benchmark's metrics."""

import math
import re
import unicodedata
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any

import numpy as np

from raytrainer.evaluation.benchmarks.items import Item, Kind
from raytrainer.evaluation.likelihood import Likelihood

ItemResult = dict[str, Any]
"""What the model gave for one item, and under the name of each accuracy whether that was right."""

ACCURACIES = ("accuracy", "accuracy_norm", "strict_match", "flexible_extract")
_FINAL = "####"
"""In GSM8K it stands between the working and the result."""
_NUMBER = re.compile(r"(?:(?<![\w)])-)?[$€£]?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)")
# The two ways in which lm-evaluation-harness finds GSM8K's result. They compare spellings, so 18.0 is not 18.
_STRICT, _FLEXIBLE = re.compile(r"#### (-?[\d.,]+)", re.ASCII), re.compile(r"-?[$\d.,]{2,}|-?\d+", re.ASCII)


def grade_likelihoods(kind: Kind, item: Item, found: Sequence[Likelihood]) -> ItemResult:
    log_probs = [likelihood.log_prob for likelihood in found]
    if kind == "last_word":
        grades = {"accuracy": found[0].is_greedy}
    else:
        per_character = np.divide(log_probs, [len(choice) or 1 for choice in item.answers])
        grades = {
            "accuracy": np.argmax(log_probs) == item.gold,
            "accuracy_norm": per_character.argmax() == item.gold,
        }
    is_broken = any(map(math.isnan, log_probs))
    return {"log_probs": log_probs} | {
        name: math.nan if is_broken else int(right) for name, right in grades.items()
    }


def grade_text(item: Item, text: str | None) -> ItemResult:
    """Grade a generated answer. None stands for a model whose logits are not finite."""
    written = text or ""
    grades = {"accuracy": any(_matches(written, _result(answer)) for answer in item.answers)}
    if _has_working(item):
        wanted = _spelling(_result(item.answers[0]))
        grades["strict_match"] = wanted in map(_spelling, _STRICT.findall(written)[:1])
        grades["flexible_extract"] = wanted in map(_spelling, _FLEXIBLE.findall(written)[-1:])
    return {"text": text} | {name: math.nan if text is None else int(right) for name, right in grades.items()}


def answer_ending(item: Item, chat: bool) -> str | None:
    """The line breaks that end an answer. A number may follow some working, which in a chat is long."""
    if any(_FINAL in answer or "\n" in answer.strip() for answer in item.answers):
        return None
    if any(map(_is_number, item.answers)):
        return None if chat else "\n\n"
    return "\n"


def metric_names(kind: Kind, items: Sequence[Item]) -> list[str]:
    """The metrics that measure the model, by which it can be judged."""
    if kind == "generation":
        return ["accuracy", *(["strict_match", "flexible_extract"] if all(map(_has_working, items)) else [])]
    return ["accuracy", "accuracy_norm" if kind == "multiple_choice" else "perplexity"]


def summarise(kind: Kind, items: Sequence[Item], results: Sequence[Mapping[str, Any]]) -> dict[str, float]:
    metrics, count = {}, len(results)
    for name in metric_names(kind, items):
        if name == "perplexity":
            metrics[name] = math.exp(
                min(-math.fsum(result["log_probs"][0] for result in results) / count, 700)
            )
            continue
        metrics[name] = share = sum(result[name] for result in results) / count
        metrics[f"{name}_stderr"] = math.sqrt(share * (1 - share) / max(count - 1, 1))
    guesses = [1 / len(item.answers) for item in items if kind == "multiple_choice"]
    return metrics | {"chance": math.fsum(guesses) / count, "items": count}


def _has_working(item: Item) -> bool:
    return _FINAL in item.answers[0] and _is_number(_result(item.answers[0]))


def _result(answer: str) -> str:
    return answer.rpartition(_FINAL)[2].strip()


def _matches(text: str, wanted: str) -> bool:
    _, marked, final = text.partition(_FINAL)
    if _is_number(wanted):
        numbers = _NUMBER.findall((final if marked else text).replace("\N{MINUS SIGN}", "-"))
        return bool(numbers) and _value(numbers[0 if marked else -1]) == _value(wanted)
    lines = (final if marked else text).strip().split("\n")[: wanted.count("\n") + 1]
    return _plain(" ".join(lines)) == _plain(wanted)


def _is_number(text: str) -> bool:
    return bool(_NUMBER.fullmatch(text.strip().removesuffix("%")))


def _value(number: str) -> Decimal:
    return Decimal(re.sub(r"[^\d.-]", "", number))


def _plain(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split()).removesuffix(".")


def _spelling(number: str) -> str:
    return re.sub("[,$]", "", number).removesuffix(".")
