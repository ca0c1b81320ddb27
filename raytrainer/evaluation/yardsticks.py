"""Yardsticks for bits per byte: what xz, or another model, needs for the text that a validation scores."""

import itertools
import lzma
import math
import re
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from raytrainer.data.corpus import Corpus, MixtureSource
from raytrainer.data.dataset import Dataset, TokenDataset
from raytrainer.data.packing import PackedDataset
from raytrainer.errors import UserError
from raytrainer.evaluation.likelihood import ScoredTokens, likelihoods, plan_passes
from raytrainer.evaluation.loss import Evaluator, evaluating, spread_evenly
from raytrainer.model import devices
from raytrainer.tasks import Task
from raytrainer.tasks.text import TextTask
from raytrainer.tokenizers.text import TextTokenizer

XZ, COMPARED = "val/xz_bits_per_byte", "val/compare_bits_per_byte"
XZ_TOKENS = 2**21
"""Of a longer text xz is given this much, spread evenly, which takes some seconds."""

Yardstick = Callable[[Sequence[ScoredTokens], TextTokenizer], float]
"""Gives the bits per byte of the scored tokens of some passages."""


def xz_metrics(task: Task, corpus: Corpus, splits: Sequence[str], cap: int | None) -> dict[str, float]:
    """What `xz -9e` reaches on the windows that `evaluate_corpus` scores. Empty if they are not text."""
    most = max(1, XZ_TOKENS // task.architecture.context)
    return _measure(XZ, _xz, task, corpus, splits, min(cap or most, most))


def compared_metrics(
    other: Evaluator, task: Task, corpus: Corpus, splits: Sequence[str], cap: int | None
) -> dict[str, float]:
    """What another model reaches on those windows, in its own tokens and with its own context."""
    if not isinstance(other.task, TextTask):
        raise UserError(f"--compare takes a model of text, not one of {other.task.config.task.name}")
    metrics = _measure(COMPARED, lambda *text: _model(other, *text), task, corpus, splits, cap)
    if not metrics:
        raise UserError(f"--compare is for bits per byte, which a {task.config.task.name} run does not have")
    return metrics


def _measure(
    key: str, yardstick: Yardstick, task: Task, corpus: Corpus, splits: Sequence[str], cap: int | None
) -> dict[str, float]:
    """The yardstick's metric, and of a mixture also each source's, weighted as `val/bits_per_byte` is."""
    if not isinstance(task, TextTask):
        return {}
    sizes, metrics, weights = _token_sizes(task.tokenizer), {}, []
    for name, (part, weight) in (corpus.sources or {"": MixtureSource(corpus, 1.0)}).items():
        datasets = [task.windows(part, split, training=False) for split in splits]
        if not all(isinstance(dataset, TokenDataset | PackedDataset) for dataset in datasets):
            return {}
        passages = [passage for dataset in datasets for passage in _passages(dataset, cap)]
        scored = sizes[
            np.concatenate([passage.ids[passage.mask] for passage in passages] or [[]]).astype(int)
        ]
        if scored.sum():
            metrics[key.replace("/", f"/{name}/") if name else key] = yardstick(passages, task.tokenizer)
            weights.append((weight if task.config.eval.weighted else 1) * scored.mean())
    return {key: float(np.average(list(metrics.values()), weights=weights))} | metrics if any(weights) else {}


def _passages(dataset: Dataset, cap: int | None) -> Iterator[ScoredTokens]:
    """The scored windows: packed examples one by one, or runs of text with a window on either side."""
    if not len(indices := spread_evenly(len(dataset), cap)):
        return
    if not isinstance(dataset, TokenDataset):
        rows = dataset.read(indices)
        cuts = np.flatnonzero(rows["opens"])[1:]
        examples = map(
            ScoredTokens, np.split(rows["tokens"].ravel(), cuts), np.split(~rows["unscored"].ravel(), cuts)
        )
        yield from (example for example in examples if example.mask.any())
        return
    size, runs = dataset.context, np.split(indices, np.flatnonzero(np.diff(indices) > 1) + 1)
    starts = np.array([(run[0] - 1) * size for run in runs])
    lengths = np.array([(len(run) + 2) * size for run in runs]) + 1
    tokens = dataset.stream.read_joined(starts, lengths)
    marks = tokens >= 0 if dataset.scored is None else dataset.scored.read_joined(starts, lengths) > 0
    for ids, mask in zip(*(np.split(part, lengths.cumsum()[:-1]) for part in (tokens, marks)), strict=True):
        mask[: size + 1] = mask[-size:] = False
        yield ScoredTokens(ids[ids >= 0], mask[ids >= 0])


def _token_sizes(tokenizer: TextTokenizer) -> np.ndarray:
    return np.array([len(piece) for piece in tokenizer.token_bytes])


def _bytes(ids: np.ndarray, tokenizer: TextTokenizer) -> bytes:
    return b"".join(map(tokenizer.token_bytes.__getitem__, ids.tolist()))


def _xz(passages: Sequence[ScoredTokens], tokenizer: TextTokenizer) -> float:
    text = b"".join(_bytes(passage.ids[passage.mask], tokenizer) for passage in passages)
    # A dictionary beyond the text's size gains nothing, and the preset's takes 674 MB.
    settings = {"id": lzma.FILTER_LZMA2, "preset": 9 | lzma.PRESET_EXTREME, "dict_size": max(len(text), 4096)}
    return 8 * len(lzma.compress(text, filters=[settings])) / len(text)


def _model(other: Evaluator, passages: Sequence[ScoredTokens], tokenizer: TextTokenizer) -> float:
    task, model, device = other.task, other.model, other.world.device
    assert isinstance(task, TextTask)
    sizes = _token_sizes(tokenizer)
    if task.tokenizer.fingerprint() == tokenizer.fingerprint():
        counts = [sizes[passage.ids[passage.mask]].sum() for passage in passages]
    else:
        theirs = _token_sizes(task.tokenizer)
        passages, counts = zip(
            *(_retokenize(passage, tokenizer, sizes, task.tokenizer, theirs) for passage in passages),
            strict=True,
        )
    windows = [[window] for passage in passages for window in passage.windows(model.arch.context)]
    log_prob = 0.0
    with evaluating(model), devices.autocast(device, other.dtype):
        for batch in plan_passes(windows, model.arch.context, device.type):
            log_prob += sum(
                found.log_prob for found in likelihoods(task, model, [windows[at][0] for at in batch], device)
            )
            other.heartbeat()
    return -log_prob / math.log(2) / max(int(sum(counts)), 1)


def _retokenize(
    passage: ScoredTokens,
    ours: TextTokenizer,
    our_sizes: np.ndarray,
    theirs: TextTokenizer,
    their_sizes: np.ndarray,
) -> tuple[ScoredTokens, int]:
    """The passage in other tokens, and how many bytes the scored ones cover.

    A token is scored if its last byte is, so no word is cut where one of our windows ends.
    """
    start = np.array(theirs.start_of_text, dtype=np.int32)
    # The first token cannot be scored, so a tokenizer with no start of text gets an end of text there.
    first = start[:0] if len(start) else np.array([theirs.end_of_text])
    ids, masks, covered = [first], [np.zeros(len(first), bool)], 0
    borders = [-1, *np.flatnonzero(passage.ids == ours.end_of_text), len(passage.ids)]
    for before, end in itertools.pairwise(borders):
        document = ScoredTokens(*(part[before + 1 : end] for part in passage))
        # A passage may begin or end within a character.
        raw = _bytes(document.ids, ours).decode(errors="surrogateescape")
        text = re.sub("[\udc80-\udcff]", "?", raw)
        tokens = theirs.encode(text) if text else start[:0]
        is_scored = np.repeat(document.mask, our_sizes[document.ids])
        # Where a tokenizer normalises the text, its tokens' ends are stretched to fit the original.
        ends = their_sizes[tokens].cumsum()
        ends = np.ceil(ends * len(is_scored) / ends.max(initial=1)).astype(int)
        mask = is_scored[np.maximum(ends - 1, 0)]
        covered += np.diff(ends, prepend=0)[mask].sum()
        closing = passage.mask[end : end + 1]
        ids += [start, tokens, np.full(len(closing), theirs.end_of_text)]
        masks += [np.zeros(len(start), bool), mask, closing]
    return ScoredTokens(np.concatenate(ids), np.concatenate(masks)), covered
