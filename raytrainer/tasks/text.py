"""Next-token prediction on text."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from raytrainer.data.corpus import BRANCH, SCORED, Corpus
from raytrainer.data.dataset import Dataset, Examples, TokenDataset
from raytrainer.data.packing import PackedDataset
from raytrainer.data.rng import KeyedRNG
from raytrainer.errors import UserError
from raytrainer.model.loss import IGNORE
from raytrainer.model.transformer import Batch, Transformer
from raytrainer.tasks.base import Prompt, Task, Token
from raytrainer.tokenizers.text import TextTokenizer


class TextTask(Task):
    """Next-token prediction on text, chats and prompts with completions."""

    reads = TextTokenizer
    tokenizer: TextTokenizer
    dataset_class: ClassVar[type[TokenDataset]] = TokenDataset

    def windows(self, corpus: Corpus, split: str, training: bool) -> Dataset:
        if corpus.has_stream(BRANCH):
            raise UserError(
                "the data holds chosen and rejected answers, which are for preference tuning; use the preset "
                "dpo, or name the columns of the chosen ones alone, as in --data.column prompt,chosen"
            )
        if self._packs(corpus):
            return self._packed(corpus, split, training)
        # The end of a text opens the next, as it does when the model writes from nothing.
        openers = (self.tokenizer.end_of_text, *self.tokenizer.start_of_text[:1])
        return self.dataset_class(
            corpus.stream(split),
            self.architecture.context,
            ragged=not training,
            scored=corpus.stream(split, SCORED) if corpus.has_stream(SCORED) else None,
            openers=openers if self.config.data.within_documents else None,
        )

    def describe_data(self, corpus: Corpus) -> list[str]:
        return [
            f"{side} part of {name}: {self._packed(part, split, split == 'train').describe()}"
            for name, part in corpus.parts().items()
            if self._packs(part)
            for split, side in (("train", "training"), ("val", "validation"))
        ]

    def batch(self, rows: Examples, draws: KeyedRNG | None, warmup_done: float = 1.0) -> dict[str, Tensor]:
        tokens = torch.tensor(rows["tokens"], dtype=torch.int64)  # (B, T + 1), -1 past the end of the data
        unscored = torch.tensor((rows["tokens"] < 0) | rows.get("unscored", False))
        batch = {
            "inputs": tokens[:, :-1].clamp(min=0),
            "targets": tokens.masked_fill(unscored, IGNORE)[:, 1:].contiguous(),
        }
        if "opens" in rows:
            batch["documents"] = torch.tensor(rows["opens"][:, :-1].cumsum(axis=1))
        if "padding" in rows:
            batch["padding"] = _past_the_last_target(batch["targets"], batch["documents"])
        return batch

    def measure(self, model: Transformer, batch: Batch) -> dict[str, Tensor]:
        targets = batch["targets"].cpu()
        return {**super().measure(model, batch), "bytes": self._token_sizes[targets[targets != IGNORE]].sum()}

    def metrics(self, totals: Mapping[str, float]) -> dict[str, float]:
        return {
            **super().metrics(totals),
            "bits_per_byte": totals["loss"] / math.log(2) / (totals["bytes"] or 1),
        }

    def encode_prompt(self, text: str) -> list[int]:
        """Encode a raw prompt. The spelling of a special token is that token, and a BOS is not doubled."""
        start, ids = list(self.tokenizer.start_of_text), self.tokenizer.encode_markup(text).tolist()
        return ids if ids[: len(start)] == start else start + ids

    def prompt(self, ids: Sequence[int], max_tokens: int) -> Prompt:
        """With no ids, the model starts a new document."""
        tokenizer = self.tokenizer
        ends = frozenset(token for token in tokenizer.stop_ids if token < tokenizer.vocab_size)
        return Prompt(list(ids) or [tokenizer.end_of_text], max_tokens, ends=ends)

    def sample_prompts(self, corpus: Corpus, seed: int) -> dict[str, Prompt]:
        """Without `sample.prompt`, a model that learns answers is asked held-out questions."""
        sample = self.config.sample
        if not sample.prompt and self._packs(corpus) and (questions := self._questions(corpus, sample.count)):
            return {f"text-{n + 1}": self.prompt(ids, sample.max_tokens) for n, ids in enumerate(questions)}
        prompt = self.prompt(self.encode_prompt(sample.prompt), sample.max_tokens)
        return {f"text-{number + 1}": prompt for number in range(sample.count)}

    def render(self, prompt: Prompt, generated: Sequence[Token]) -> tuple[str, dict[str, bytes]]:
        return self.tokenizer.decode([*prompt.tokens, *generated]), {}

    def _questions(self, corpus: Corpus, count: int) -> list[list[int]]:
        """The ids before the first scored token, of the first example in each of some validation windows."""
        dataset = self._packed(corpus, "val", training=False)
        rows = dataset.read(np.arange(min(count, len(dataset))))
        starts = np.argmin(rows["unscored"], axis=1)
        return [tokens[:start].tolist() for tokens, start in zip(rows["tokens"], starts, strict=True)]

    def _packs(self, corpus: Corpus) -> bool:
        """A dataset class of a task's own reads the stream in its own way, such as beyond the window."""
        wanted = self.config.data.packing is not False and self.dataset_class is TokenDataset
        return wanted and corpus.has_stream(SCORED)

    def _packed(self, corpus: Corpus, split: str, training: bool) -> PackedDataset:
        """Validation is packed alike for every seed, so that runs can be compared."""
        seed, context = self.config.run.seed if training else 0, self.architecture.context
        if (key := (str(corpus.folder), split, seed)) not in self._packings:
            packed = PackedDataset.of(corpus.stream(split), corpus.stream(split, SCORED), context, seed)
            if packed.dropped and not len(packed):
                raise UserError(
                    f"no {split} example has a token of its answer within the first {context:,}; "
                    f"raise model.context (the longest needs {packed.longest - 1:,})"
                )
            self._packings[key] = packed
        return self._packings[key]

    @cached_property
    def _packings(self) -> dict[tuple[str, str, int], PackedDataset]:
        """They travel to the workers with the task, so the data is packed once."""
        return {}

    @cached_property
    def _token_sizes(self) -> Tensor:
        return torch.tensor([len(piece) for piece in self.tokenizer.token_bytes])


def _past_the_last_target(targets: Tensor, documents: Tensor) -> Tensor:
    """(B, T): the places that no loss depends on, which are padding and the unscored end of each document."""
    beyond = int(documents.max()) + 1
    of_next_target = documents.masked_fill(targets == IGNORE, beyond).flip(1).cummin(1).values.flip(1)
    return of_next_target != documents
