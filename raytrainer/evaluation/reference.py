"""Computes the reference's log-probabilities of preference pairs, for DPO to look up afterwards."""

import contextlib
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from raytrainer.data.corpus import Corpus
from raytrainer.data.dataset import Dataset
from raytrainer.data.preferences import pairs_in
from raytrainer.evaluation.loss import Evaluator, evaluating, spread_evenly
from raytrainer.model import devices
from raytrainer.tasks.preference import PreferenceTask

AsReference = Callable[[], contextlib.AbstractContextManager[object]]
"""Inside what it returns, the evaluator's model is the reference."""


def add_scored(
    evaluator: Evaluator,
    corpus: Corpus,
    caps: Mapping[str, int | None],
    as_reference: AsReference = contextlib.nullcontext,
) -> None:
    """Add the pairs that `evaluate_corpus` scores, given each split's cap on its windows. A collective."""
    for part in corpus.parts().values():
        for split, cap in caps.items():
            dataset = evaluator.task.windows(part, split, training=False)
            list(add_missing(evaluator, dataset, spread_evenly(len(dataset), cap), as_reference))


def add_missing(
    evaluator: Evaluator, dataset: Dataset, windows: np.ndarray, as_reference: AsReference
) -> Iterator[int]:
    """Add the pairs of these `windows` to the task's `reference`, on every worker. A collective.

    After each pass it yields how many windows are done. The batches do not depend on what is known already,
    so neither does the rounding.
    """
    task, world, size = evaluator.task, evaluator.world, evaluator.batch_size
    assert isinstance(task, PreferenceTask)
    for first in range(0, len(windows), size * world.size):
        at = first + size * world.rank
        at = at if at < len(windows) else first  # FSDP needs every worker in every pass
        rows = dataset.read(windows[at : at + size])
        keys = [pair.key for pairs in pairs_in(rows) for pair in pairs]
        evaluator.heartbeat()
        if not world.any(any(key not in task.reference for key in keys)):
            continue
        batch = devices.to_device(task.batch(rows, None), world.device)
        with as_reference(), evaluating(evaluator.model), devices.autocast(world.device, evaluator.dtype):
            log_probs = evaluator.model(batch, log_probs_only=True).tolist()
        for found in world.all_gather(list(zip(keys, log_probs, strict=True))):
            for key, both in found:
                task.reference.setdefault(key, both)
        yield min(first + size * world.size, len(windows))
