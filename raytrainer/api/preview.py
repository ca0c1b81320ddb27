"""Shows a run's first training sequences as the model gets them, without starting the run."""

import codecs
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from raytrainer.config import Config
from raytrainer.convert.loading import read_shapes
from raytrainer.data.rng import KeyedRNG
from raytrainer.data.sampler import batch_sampler_for
from raytrainer.errors import UserError
from raytrainer.model.loss import IGNORE
from raytrainer.model.transformer import Batch
from raytrainer.tokenizers.text import TextTokenizer
from raytrainer.training.planning import plan_new
from raytrainer.training.run_dir import choose_folder


class Segment(NamedTuple):
    """Neighbouring tokens that are all scored, or all only read."""

    text: str
    scored: bool


Example = list[Segment]
"""The tokens of a sequence that attend to each other."""


class Preview:
    """The training sequences of a new run. Making one prepares raw data into the cache, and nothing else."""

    def __init__(self, config: Config) -> None:
        needs_no_weights = config.init.model and not config.init.optimizer
        source = read_shapes(str(config.init.model), config) if needs_no_weights else None
        plan = plan_new(config, choose_folder(config, fresh=False), source)
        if not isinstance(plan.tokenizer, TextTokenizer):
            raise UserError(
                "preview shows text; raytrainer roundtrip lets you hear what a codec makes of audio"
            )
        self._spec, self._tokenizer, self._first_step = plan.spec(), plan.tokenizer, plan.step

    def describe(self) -> list[str]:
        """The lines about its data that the run would begin with."""
        corpus = self._spec.corpus
        return [*corpus.describe().splitlines(), *self._spec.task.describe_data(corpus)]

    def sequences(self) -> Iterator[list[Example]]:
        """Each sequence's examples, batch after batch without end."""
        spec, config = self._spec, self._spec.config
        dataset, places = spec.task.training_dataset(spec.corpus), range(config.train.batch_size)
        sampler = batch_sampler_for(dataset, len(places), config.run.seed)
        for step in itertools.count(self._first_step):
            rows = dataset.read(sampler.at(range(step, step + 1), places)[0])
            batch = spec.task.batch(
                rows, KeyedRNG(config.run.seed, step, places), spec.schedule.warmup_done(step)
            )
            yield from (self._examples(batch, row) for row in range(len(batch["inputs"])))

    def _examples(self, batch: Batch, row: int) -> list[Example]:
        """The last token of a sequence is only a target."""
        inputs, targets = batch["inputs"][row].numpy(), batch["targets"][row].numpy()
        documents = batch["documents"][row].numpy() if "documents" in batch else np.zeros_like(inputs)
        padding = batch["padding"][row].numpy() if "padding" in batch else np.zeros(len(inputs), bool)
        tokens, scored = np.append(inputs, targets[-1]), np.append(False, targets != IGNORE)
        shown = scored | np.append(~padding, False)
        borders = np.flatnonzero(np.diff(np.append(documents, documents[-1])[shown])) + 1
        return list(map(self._segments, np.split(tokens[shown], borders), np.split(scored[shown], borders)))

    def _segments(self, tokens: np.ndarray, scored: np.ndarray) -> Example:
        """A character whose bytes lie in two segments goes to the later one."""
        tokenizer, decoder = self._tokenizer, codecs.getincrementaldecoder("utf-8")("replace")
        pieces = [tokenizer.token_bytes[token] or tokenizer.spell(token).encode() for token in tokens]
        borders = [0, *(np.flatnonzero(np.diff(scored)) + 1).tolist(), len(tokens)]
        return [
            Segment(decoder.decode(b"".join(pieces[start:stop]), stop == len(tokens)), bool(scored[start]))
            for start, stop in itertools.pairwise(borders)
        ]
