"""Runs a model over a benchmark.

The items are cut into batches without regard to the workers, which then take the batches in turn. So an
item is always computed beside the same others, and its result does not depend on how many workers there are.
"""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from raytrainer.evaluation.benchmarks.grading import (
    ItemResult,
    answer_ending,
    grade_likelihoods,
    grade_text,
    summarise,
)
from raytrainer.evaluation.benchmarks.prompts import EncodedBenchmark, require_text_task
from raytrainer.evaluation.likelihood import ScoredTokens, likelihoods, plan_passes
from raytrainer.evaluation.loss import Evaluator, evaluating
from raytrainer.generation.engine import Engine
from raytrainer.generation.request import TextRequest
from raytrainer.generation.sampling import BrokenLogits, Sampler
from raytrainer.model import devices
from raytrainer.tokenizers.chat import ChatTemplate
from raytrainer.tokenizers.templates import AnswerEnd, answer_end

_GENERATED_TOGETHER = 32
_NEXT_QUESTION = "Question:"


def score_share(evaluator: Evaluator, benchmark: EncodedBenchmark) -> Iterator[dict[int, ItemResult]]:
    """Yield the results of this worker's batches, by the index of the item. With `lockstep`, a collective."""
    world, context = evaluator.world, evaluator.model.arch.context
    if benchmark.kind == "generation":
        assert not evaluator.lockstep, "workers generate for different numbers of steps"
        indices = list(range(len(benchmark.items)))
        batches = [indices[at : at + _GENERATED_TOGETHER] for at in indices[::_GENERATED_TOGETHER]]
    else:
        batches = plan_passes(benchmark.sequences, context, world.device.type)
    score = _generate if benchmark.kind == "generation" else _rank
    for first in range(0, len(batches), world.size):
        with evaluating(evaluator.model), devices.autocast(world.device, evaluator.dtype):
            is_mine = first + world.rank < len(batches)
            results = score(evaluator, benchmark, batches[first + world.rank]) if is_mine else {}
            if evaluator.lockstep and not is_mine:  # FSDP needs every worker in every pass
                filler = ScoredTokens(np.zeros(2, dtype=np.int32), np.array([False, True]))
                likelihoods(require_text_task(evaluator.task), evaluator.model, [filler], world.device)
        evaluator.heartbeat()
        yield results


def merge(shares: Iterable[Mapping[int, ItemResult]]) -> list[ItemResult]:
    """The results of all batches, in the order of the items."""
    merged = {index: result for share in shares for index, result in share.items()}
    return [merged[index] for index in range(len(merged))]


def benchmark_metrics(benchmark: EncodedBenchmark, results: Sequence[ItemResult]) -> dict[str, float]:
    metrics = summarise(benchmark.kind, benchmark.items, results)
    return {f"bench/{benchmark.name}/{name}": value for name, value in metrics.items()}


def _rank(evaluator: Evaluator, benchmark: EncodedBenchmark, batch: Sequence[int]) -> dict[int, ItemResult]:
    task, groups = require_text_task(evaluator.task), {at: benchmark.sequences[at] for at in batch}
    sequences = [sequence for group in groups.values() for sequence in group]
    found = iter(likelihoods(task, evaluator.model, sequences, evaluator.world.device))
    return {
        at: grade_likelihoods(benchmark.kind, benchmark.items[at], [next(found) for _ in group])
        for at, group in groups.items()
    }


def _generate(
    evaluator: Evaluator, benchmark: EncodedBenchmark, batch: Sequence[int]
) -> dict[int, ItemResult]:
    task, room = require_text_task(evaluator.task), benchmark.prompt_room(evaluator.model.arch.context)
    template = ChatTemplate.of(task.tokenizer) if benchmark.chat else None
    end = answer_end(template, task.tokenizer) if template else AnswerEnd(None, None, False)
    requests = {}
    for at in batch:
        prompt = task.prompt(benchmark.sequences[at][0].ids[-room:].tolist(), benchmark.max_tokens)
        if end.token is not None:
            prompt = dataclasses.replace(prompt, ends=prompt.ends | {end.token})
        stop = [_NEXT_QUESTION, *filter(None, [end.text])]
        requests[at] = TextRequest(task.tokenizer, prompt, Sampler(temperature=0), stop=stop)
    endings = {at: answer_ending(benchmark.items[at], benchmark.chat) for at in batch}
    try:
        for _ in Engine.for_requests(evaluator.model, list(requests.values())).steps():
            for at, ending in endings.items():
                if ending and ending in requests[at].text.lstrip():
                    requests[at].end("stop")
            evaluator.heartbeat()
    except BrokenLogits:
        return {at: grade_text(benchmark.items[at], None) for at in batch}
    return {at: grade_text(benchmark.items[at], request.text) for at, request in requests.items()}
