"""The benchmarks that go by name: where their makers publish them, and how their records become items."""

import http.client
import json
import logging
import re
import urllib.request
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import pyarrow.parquet as pq

from raytrainer.data.readers.examples import plain_name
from raytrainer.errors import UserError
from raytrainer.evaluation.benchmarks.items import Item, Kind
from raytrainer.storage.folder import cache_folder
from raytrainer.storage.hub import HubRepo

log = logging.getLogger(__name__)

ARC = HubRepo("allenai/ai2_arc", "210d026faf9955653af8916fad021475a3f00453", "dataset")
HELLASWAG = HubRepo("Rowan/hellaswag", "218ec52e09a7e7462a5400043bb9a69a41d06b76", "dataset")
GSM8K = HubRepo("openai/gsm8k", "740312add88f781978c0658806c59bc2815b9866", "dataset")
PIQA = "https://yonatanbisk.com/piqa/data"
LAMBADA = "https://openaipublic.blob.core.windows.net/gpt-2/data"

QUESTION = "Question: {}\nAnswer:"
_TIMEOUT_S = 30


@dataclass(frozen=True)
class NamedBenchmark:
    """A public benchmark, with the split and the wording that lm-evaluation-harness uses."""

    name: str
    kind: Kind
    download: Callable[[str], list[Item]]
    split: str
    examples_split: str | None = "train"
    """Where few-shot examples come from, if not from the other items."""
    shots: int = 0

    def items(self, split: str) -> list[Item]:
        """The items of a split, which is downloaded on first use."""
        folder, file = cache_folder() / "benchmarks", f"{self.name}.{split}.json"
        if folder.has(file):
            try:
                return [Item(*fields) for fields in folder.read_json(file)]
            except (ValueError, TypeError):
                log.warning("%s/%s is damaged, so it is downloaded again", folder, file)
        folder.require_writable("RAYTRAINER_CACHE")
        log.info("downloading the %s split of %s", split, self.name)
        try:
            if not (items := self.download(split)):
                raise ValueError
        except (UserError, ValueError, LookupError, TypeError, AttributeError) as error:
            why = error if isinstance(error, UserError) else "its file does not hold what it should"
            raise UserError(
                f"cannot download the benchmark {self.name}: {why}; try again, or give its items as a file"
            ) from None
        folder.write_json(file, items)
        return items


def _arc_easy(split: str) -> list[Item]:
    return [
        Item(QUESTION.format(row["question"]), choices["text"], choices["label"].index(row["answerKey"]))
        for row in _hub_rows(ARC, f"ARC-Easy/{split}")
        for choices in [row["choices"]]
    ]


def _piqa(split: str) -> list[Item]:
    rows, labels = map(json.loads, _lines(f"{PIQA}/{split}.jsonl")), _lines(f"{PIQA}/{split}-labels.lst")
    return [
        Item(QUESTION.format(row["goal"]), [row["sol1"], row["sol2"]], int(label))
        for row, label in zip(rows, labels, strict=True)
    ]


def _hellaswag(split: str) -> list[Item]:
    def unmarked(text: str) -> str:
        """Without marks such as [header] and [step], which the items from wikiHow carry."""
        return re.sub(r"\[[^]\n]*]", "", text.strip().replace(" [title]", ". ")).replace("  ", " ")

    return [
        Item(
            unmarked(f"{row['activity_label']}: {row['ctx_a']} {row['ctx_b'].capitalize()}"),
            list(map(unmarked, row["endings"])),
            int(row["label"]),
        )
        for row in _hub_rows(HELLASWAG, f"data/{split}")
    ]


def _lambada(split: str) -> list[Item]:
    cut = (json.loads(line)["text"].rpartition(" ") for line in _lines(f"{LAMBADA}/lambada_{split}.jsonl"))
    return [Item(context, [word]) for context, _, word in cut]


def _gsm8k(split: str) -> list[Item]:
    return [
        Item(QUESTION.format(row["question"]), [row["answer"]]) for row in _hub_rows(GSM8K, f"main/{split}")
    ]


def _hub_rows(repo: HubRepo, stem: str) -> list[Mapping[str, Any]]:
    file = f"{stem}-00000-of-00001.parquet"
    try:
        return pq.read_table(repo.fetch([file]) / file).to_pylist()
    except (UserError, OSError) as error:
        why = error if isinstance(error, UserError) else f"it has no {file}"
        raise UserError(f"{repo.name} on the Hub: {why}") from None


def _lines(url: str) -> list[bytes]:
    try:
        with urllib.request.urlopen(url, timeout=_TIMEOUT_S) as response:
            return list(filter(bytes.strip, response.read().splitlines()))
    except (OSError, http.client.HTTPException) as error:
        raise UserError(
            f"{url} did not deliver it ({getattr(error, 'reason', type(error).__name__)})"
        ) from None


NAMED = {
    named.name: named
    for named in (
        NamedBenchmark("arc_easy", "multiple_choice", _arc_easy, "test"),
        NamedBenchmark("piqa", "multiple_choice", _piqa, "valid"),
        NamedBenchmark("hellaswag", "multiple_choice", _hellaswag, "validation"),
        NamedBenchmark("lambada", "last_word", _lambada, "test", examples_split=None),
        NamedBenchmark("gsm8k", "generation", _gsm8k, "test", shots=5),
    )
}


def find_named(source: str) -> NamedBenchmark | None:
    """The benchmark of this name, however it is spelled: ARC-Easy, or the harness's lambada_openai."""
    return NAMED.get("lambada" if (name := plain_name(source)) == "lambada_openai" else name)
