"""Loads a benchmark and writes its prompts: few-shot examples, the chat template, and token ids."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from raytrainer.config.outputs import EvalConfig
from raytrainer.data.files import find_files
from raytrainer.data.readers.examples import plain_name
from raytrainer.errors import UserError, did_you_mean
from raytrainer.evaluation.benchmarks.grading import metric_names
from raytrainer.evaluation.benchmarks.items import Item, Kind, read_items, warn_once
from raytrainer.evaluation.benchmarks.named import NAMED, QUESTION, find_named
from raytrainer.evaluation.likelihood import ScoredTokens
from raytrainer.storage import Folder
from raytrainer.tasks import Task
from raytrainer.tasks.text import TextTask
from raytrainer.tokenizers.chat import ChatTemplate

_HARNESS_SEED = 1234  # with it, each item gets the examples that lm-evaluation-harness draws


class Benchmark(NamedTuple):
    """The items that are scored, each with its few-shot examples."""

    name: str
    kind: Kind
    items: Sequence[Item]
    examples: Sequence[Sequence[Item]]
    chat: bool


@dataclass(frozen=True)
class EncodedBenchmark:
    """A benchmark in one model's tokens."""

    name: str
    kind: Kind
    items: Sequence[Item]
    sequences: Sequence[Sequence[ScoredTokens]]
    """For each item, its prompt followed by each answer. For a generated answer, the prompt alone."""
    chat: bool
    max_tokens: int
    """The longest answer that is generated."""

    def prompt_room(self, context: int) -> int:
        """How many tokens of a sequence the model reads."""
        return max(context - self.max_tokens, context // 2, 1) if self.kind == "generation" else context + 1

    def truncation_warning(self, context: int) -> str | None:
        room = self.prompt_room(context)
        if count := sum(any(len(sequence.ids) > room for sequence in its) for its in self.sequences):
            return (
                f"{count:,} of the {len(self.items):,} items of {self.name} do not fit the model's context "
                f"of {context:,} tokens, so it does not see their start"
            )
        return None


def benchmark_name(source: str) -> str:
    """What stands for a benchmark in its metrics: its name, or its file's name up to the first dot."""
    return plain_name(source) if find_named(source) else Folder.at(source).name.partition(".")[0]


def absolute_source(source: str) -> str:
    """A benchmark's name as it is, or its file in a form that means the same everywhere."""
    return source if find_named(source) or not Folder.at(source).exists() else str(Folder.at(source))


def load_benchmarks(config: EvalConfig) -> list[Benchmark]:
    """Read or download `eval.benchmarks`."""
    names, defaults = list(map(benchmark_name, config.benchmarks)), vars(EvalConfig())
    for key, value in {} if names else vars(config).items():
        if key.startswith("benchmark_") and value != defaults[key]:
            warn_once(f"eval.{key} does nothing without eval.benchmarks")
    for name, source in zip(names, config.benchmarks, strict=True):
        if not name or names.count(name) > 1:
            raise UserError(
                f"the benchmark {source} needs a name of its own, which is its file's up to the first dot; "
                "rename the file, or list it once"
            )
    return [_load(name, source, config) for name, source in zip(names, config.benchmarks, strict=True)]


def check_metric(key: str, metric: str, benchmarks: Sequence[Benchmark]) -> None:
    """Refuse, as the value of `key`, what is neither a validation's metric nor one of these benchmarks'."""
    known = [f"bench/{its.name}/{name}" for its in benchmarks for name in metric_names(its.kind, its.items)]
    if metric in known or metric.startswith(("val/", "train_eval/")):
        return
    others = f"or {', '.join(known)}" if known else "or the accuracy of one of eval.benchmarks"
    raise UserError(f"{key} takes a validation metric, such as val/loss, {others}, not {metric}")


def _load(name: str, source: str, config: EvalConfig) -> Benchmark:
    shots, pool = config.benchmark_shots, None
    if named := find_named(source):
        kind, items = named.kind, named.items(named.split)
        shots = named.shots if shots is None else shots
        pool = named.items(named.examples_split) if shots and named.examples_split else None
    else:
        kind, items = _read_file(source)
        if kind == "generation" and not config.benchmark_chat:
            items = [item._replace(prompt=QUESTION.format(item.prompt)) for item in items]
    scored = items[: config.benchmark_limit]
    examples = list(_draw_examples(name, scored, pool or items, shots or 0, is_own=not pool))
    return Benchmark(name, kind, scored, examples, config.benchmark_chat)


def _read_file(source: str) -> tuple[Kind, list[Item]]:
    if not Folder.at(source).exists():
        hint = did_you_mean(source, NAMED) or f"; the names are {', '.join(NAMED)}"
        raise UserError(f"the benchmark {source} is neither a file nor a known name{hint}")
    files = find_files([source])
    if not (files and files[0].named):
        raise UserError(f"the benchmark {source} is a folder; name its files, each of which is a benchmark")
    return read_items(files[0])


def _draw_examples(
    name: str, items: Sequence[Item], pool: Sequence[Item], shots: int, is_own: bool
) -> Iterator[list[Item]]:
    """Draw each item's examples. If the pool holds the items themselves, none is its own example."""
    draw = random.Random(_HARNESS_SEED)
    for item in items:
        drawn = draw.sample(pool, min(shots + is_own, len(pool)))
        examples = [other for other in drawn if not (is_own and other == item)][:shots]
        if len(examples) < shots:
            others = [other for other in pool if other != item]
            if len(others) < shots:
                raise UserError(
                    f"{name} has only {len(others):,} items to show as examples; ask for fewer shots"
                )
            examples = draw.sample(others, shots)
        yield examples


def require_text_task(task: Task) -> TextTask:
    if not isinstance(task, TextTask):
        raise UserError(f"benchmarks are for models of text, and this one's task is {task.config.task.name}")
    return task


def encode_benchmarks(task: Task, config: EvalConfig) -> list[EncodedBenchmark]:
    """Load `eval.benchmarks`, and tokenize them for the task's model."""
    return [
        encode_benchmark(benchmark, require_text_task(task), config.benchmark_max_tokens)
        for benchmark in load_benchmarks(config)
    ]


def encode_benchmark(benchmark: Benchmark, task: TextTask, max_tokens: int) -> EncodedBenchmark:
    name, kind, items, examples, chat = benchmark
    writer = _ChatWriter(task) if chat else _PlainWriter(task)
    sequences = []
    for number, (item, shown) in enumerate(zip(items, examples, strict=True), 1):
        prompt = writer.prompt(item, shown)
        try:
            if kind == "generation":
                (ids,) = writer.encode([prompt])
                sequences.append([ScoredTokens(ids, np.zeros(len(ids), dtype=bool))])
            else:
                sequences.append(_with_answers(writer, prompt, item.answers))
        except UserError as error:
            raise UserError(f"item {number} of {name}: {error}") from None
    return EncodedBenchmark(name, kind, items, sequences, chat, max_tokens)


class _PlainWriter:
    """Writes examples as a prompt, a space and the answer, with a blank line between them."""

    def __init__(self, task: TextTask) -> None:
        self._tokenizer = task.tokenizer

    def prompt(self, item: Item, examples: Sequence[Item]) -> str:
        return "".join(f"{shown.prompt} {shown.answers[shown.gold]}\n\n" for shown in examples) + item.prompt

    def answer(self, text: str) -> str:
        return f" {text}"

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        start = np.array(self._tokenizer.start_of_text, dtype=np.int32)
        return [np.concatenate([start, ids]) for ids in self._tokenizer.encode_batch(texts)]


class _ChatWriter:
    """Writes examples as earlier turns of a conversation."""

    def __init__(self, task: TextTask) -> None:
        if (template := ChatTemplate.of(task.tokenizer)) is None:
            raise UserError("this model has no chat template; drop --chat, or eval.benchmark_chat")
        self._template = template

    def prompt(self, item: Item, examples: Sequence[Item]) -> str:
        turns = [text for shown in examples for text in (shown.prompt, shown.answers[shown.gold])]
        messages = [
            {"role": "assistant" if at % 2 else "user", "content": text}
            for at, text in enumerate([*turns, item.prompt])
        ]
        return self._template.render(self._template.escaped(messages), add_generation_prompt=True)

    def answer(self, text: str) -> str:
        return self._template.escaped(text)

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [self._template.tokenize(text)[0] for text in texts]


def _with_answers(
    writer: _PlainWriter | _ChatWriter, prompt: str, answers: Sequence[str]
) -> list[ScoredTokens]:
    """The prompt's ids, followed by those that each answer adds. White space at its end counts as theirs."""
    given, *wholes = writer.encode([prompt.rstrip(), *(prompt + writer.answer(text) for text in answers)])
    sequences = []
    for whole in wholes:
        kept = min(len(given), len(whole) - 1)  # an answer may vanish into the prompt's last token
        sequences.append(
            ScoredTokens(np.concatenate([given[:kept], whole[kept:]]), np.arange(len(whole)) >= kept)
        )
    return sequences
