"""The task `dpo`: direct preference optimization (Rafailov et al., 2023) on pairs of answers.

An answer's reward is beta times its log-probability under the model, less that under the reference: the model
that the run started from. The loss asks for the chosen answer's reward to exceed the rejected one's.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from raytrainer.config import Config
from raytrainer.data.corpus import BRANCH, Corpus
from raytrainer.data.dataset import Examples
from raytrainer.data.preferences import CHOSEN, REJECTED, Pair, PairDataset, pairs_in
from raytrainer.data.rng import KeyedRNG
from raytrainer.distributed.world import World
from raytrainer.errors import UserError
from raytrainer.model.loss import IGNORE
from raytrainer.model.transformer import Batch, Transformer
from raytrainer.tasks.text import TextTask
from raytrainer.tokenizers.base import Tokenizer

_PADDING_RUN = 64
"""Padding is cut into documents this short, since attention costs the square of a document's length."""


def collate(windows: Sequence[Sequence[Pair]], context: int) -> dict[str, Tensor]:
    """Spell out the P pairs of B windows, each as two documents, in rows of twice the `context`.

    Beside the keys of packed text, it gives:
    - `sources` and `places`: the `TokenMap` back to the windows, which hold each prompt once
    - `scored` (N,): the places of the scored tokens in the flattened rows
    - `answers` (N,): for each of those 2p if it is in pair p's chosen answer, and 2p + 1 if in the other
    - `answer_tokens` (P, 2): how many each answer has
    """
    width = 2 * context
    size, count = len(windows) * width, 0
    inputs, sources, places = (np.zeros(length, np.int64) for length in (size, size, size // 2))
    targets, padding = np.full(size, IGNORE), np.ones(size, bool)
    documents = -1 - np.arange(size) // min(context, _PADDING_RUN)
    for row, pairs in enumerate(windows):
        at, source = row * width, row * context
        for pair in pairs:
            for own in map(pair.places, (CHOSEN, REJECTED)):
                span = np.arange(at, at + len(own))
                inputs[span], documents[span] = pair.tokens[own], count
                sources[span], places[source + own] = source + own, span
                targets[span[:-1]] = np.where(pair.scored[own], pair.tokens[own], IGNORE)[1:]
                padding[span[:-1]] = False  # nothing is predicted from a last token
                at, count = at + len(own), count + 1
            source += len(pair.tokens)
    scored = np.flatnonzero(targets != IGNORE)
    rows = {
        "inputs": inputs,
        "targets": targets,
        "documents": documents,
        "padding": padding,
        "sources": sources,
    }
    arrays = {name: array.reshape(-1, width) for name, array in rows.items()}
    arrays |= {"places": places, "scored": scored, "answers": documents[scored]}
    arrays["answer_tokens"] = np.bincount(documents[scored], minlength=count).reshape(-1, 2)
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


class PreferenceTask(TextTask):
    """Tunes a text model to prefer each pair's chosen answer."""

    loss_is_noisy = True

    def __init__(self, config: Config, tokenizer: Tokenizer) -> None:
        super().__init__(config, tokenizer)
        self.reference: dict[int, Sequence[float]] = {}
        """By `Pair.key`, the reference's log-probabilities of both answers, as far as they are computed."""
        self.precomputes = False
        """Whether training takes them from there too. If not, each step runs once with the adapter off."""
        self._datasets: dict[tuple[str, str, int], PairDataset] = {}

    @classmethod
    def complete(cls, config: Config, tokenizer: Tokenizer) -> Config:
        init = config.init
        if not (init.model and init.strict and init.embeddings and init.positions) or init.optimizer:
            raise UserError(
                "task.name dpo compares the model with the whole of the one that it starts from; "
                "name that as init.model, and leave init.strict, embeddings, positions and optimizer alone"
            )
        if config.data.packing is False:
            raise UserError("task.name dpo always packs whole pairs; drop data.packing")
        return super().complete(config, tokenizer)

    @property
    def uniform_loss(self) -> float:
        return math.log(2)

    def build_model(self) -> Transformer:
        from raytrainer.tasks.preference_model import PreferenceTransformer

        return PreferenceTransformer(self.architecture, self.config.dpo, bool(self.config.lora.rank))

    def windows(self, corpus: Corpus, split: str, training: bool) -> PairDataset:
        if not corpus.has_stream(BRANCH):
            raise UserError(
                "task.name dpo needs records with a chosen and a rejected answer; "
                "give such data as data.path, or use the preset finetune or lora"
            )
        seed, context = self.config.run.seed if training else 0, self.architecture.context
        if (key := (str(corpus.folder), split, seed)) not in self._datasets:
            self._datasets[key] = PairDataset.of(corpus, split, context, seed)
        if (pairs := self._datasets[key]).too_long and not len(pairs):
            raise UserError(
                f"no pair of the {split} split fits model.context {context:,}, which must hold the prompt "
                f"and both answers; raise it, to {pairs.longest:,} for the longest"
            )
        return pairs

    def describe_data(self, corpus: Corpus) -> list[str]:
        return [
            f"{side} part of {name}: {self.windows(part, split, split == 'train').describe()}"
            for name, part in corpus.parts().items()
            for split, side in (("train", "training"), ("val", "validation"))
        ]

    def batch(self, rows: Examples, draws: KeyedRNG | None, warmup_done: float = 1.0) -> dict[str, Tensor]:
        windows = pairs_in(rows)
        batch = collate(windows, rows["tokens"].shape[1])
        keys = [pair.key for pairs in windows for pair in pairs]
        if self.precomputes if draws else all(key in self.reference for key in keys):
            batch["reference"] = torch.tensor([self.reference[key] for key in keys])
        return batch

    def step_inputs(self, micro_batches: Sequence[Batch], world: World) -> dict[str, Tensor]:
        """The SFT term is a mean over the step's chosen tokens, while the rest is one over its pairs."""
        if not self.config.dpo.sft_weight:
            return {}
        tokens = torch.cat([batch["answer_tokens"][:, 0] for batch in micro_batches]).float()
        pairs, total = world.all_reduce(torch.stack([torch.ones_like(tokens).sum(), tokens.sum()]))
        return {"pairs_a_token": pairs / total}

    def measure(self, model: Transformer, batch: Batch) -> dict[str, Tensor]:
        return model(batch).sums

    def metrics(self, totals: Mapping[str, float]) -> dict[str, float]:
        config, pairs, tokens = self.config.dpo, totals["tokens"], totals["chosen_tokens"]
        return {
            "loss": totals["loss"] / pairs + config.sft_weight * totals["chosen_nll"] / tokens,
            "reward_accuracy": totals["wins"] / pairs,
            "reward_margin": (totals["reward_chosen"] - totals["reward_rejected"]) / pairs,
            "reward_chosen": totals["reward_chosen"] / pairs,
            "reward_rejected": totals["reward_rejected"] / pairs,
            "chosen_nll": totals["chosen_nll"] / tokens,
            "chosen_nll_rise": -totals["reward_chosen"] / config.beta / tokens,
        }

    def trouble(self, metrics: Mapping[str, float]) -> str | None:
        """A model that is ruined for both answers can still rank them, so its loss may be the best yet."""
        rise, most = metrics["val/chosen_nll_rise"], self.config.dpo.max_nll_rise
        if most is None or not rise > most:
            return None
        return (
            f"the chosen answers' loss per token rose by {rise:.3g}, which is more than dpo.max_nll_rise "
            "(a higher dpo.sft_weight or dpo.beta holds it down)"
        )

    def _questions(self, corpus: Corpus, count: int) -> list[list[int]]:
        dataset = self.windows(corpus, "val", training=False)
        firsts = (pairs[0] for pairs in pairs_in(dataset.read(np.arange(min(count, len(dataset))))))
        return [pair.tokens[: pair.scored.argmax()].tolist() for pair in firsts]
