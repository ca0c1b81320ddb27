"""Scores whole splits of a corpus, and of a mixture each source and their total."""

from collections import Counter
from collections.abc import Mapping, Sequence

from raytrainer.data.corpus import Corpus
from raytrainer.errors import UserError
from raytrainer.training.scoring import Evaluator


def evaluate_corpus(
    evaluator: Evaluator, prefix: str, corpus: Corpus, splits: Sequence[str], cap: int | None
) -> dict[str, float]:
    """`cap` limits the windows of each split of each source."""
    task = evaluator.task

    def totals(part: Corpus, what: str) -> Mapping[str, float]:
        sums = evaluator.totals(*(task.windows(part, split, training=False) for split in splits), cap=cap)
        if sums.get("tokens") == 0:
            remedy = "score more windows, or add data" if cap else "add data"
            raise UserError(f"the {prefix} windows of {what} hold no token that is scored; {remedy}")
        return sums

    def named(start: str, sums: Mapping[str, float]) -> dict[str, float]:
        return {f"{start}/{name}": value for name, value in task.metrics(sums).items()}

    if not corpus.sources:
        return named(prefix, totals(corpus, "the data"))
    each: dict[str, float] = {}
    pooled: Counter[str] = Counter()
    for name, (part, weight) in corpus.sources.items():
        if not weight and "val" not in splits:
            continue
        sums = totals(part, f"the source {name}")
        each |= named(f"{prefix}/{name}", sums)
        # As if each source had its share of the scored tokens, so that the loss is the mean of theirs.
        share = (weight if task.config.eval.weighted else 1) / sums.get("tokens", 1)
        pooled.update({key: value * share for key, value in sums.items()})
    return named(prefix, pooled) | each
