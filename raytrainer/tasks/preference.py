"""The task `dpo`: direct preference optimization (Rafailov et al., 2023) on pairs of answers.

An answer's reward is beta times its log-probability under the model, less that under the reference: the model
that the run started from. The loss asks for the chosen answer's reward to exceed the rejected one's.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from raytrainer.config import Config
from raytrainer.config.tasks import DPOConfig
from raytrainer.data.corpus import BRANCH, Corpus
from raytrainer.data.dataset import Examples
from raytrainer.data.preferences import CHOSEN, REJECTED, Pair, PairDataset, pairs_in
from raytrainer.data.rng import KeyedRNG
from raytrainer.distributed.world import World
from raytrainer.errors import UserError
from raytrainer.model.architecture import Architecture
from raytrainer.model.attention import AttentionContext, FullSequenceContext
from raytrainer.model.lora import adapter_disabled
from raytrainer.model.loss import IGNORE, recomputed_losses, token_losses
from raytrainer.model.prefix_sharing import SharedPrefixContext, TokenMap
from raytrainer.model.transformer import Batch, LossWithSums, Transformer, skips_padding
from raytrainer.tasks.text import TextTask
from raytrainer.tokenizers.base import Tokenizer

_TIE = 1e-3
"""Log-ratios this close are a tie. At step 0 all are, and rounding must not decide them."""
_FIXED_SHAPES = ("inputs", "documents", "document_starts", "padding", "sources", "places", "noise")
"""What the blocks read of a batch. The compiler would make a new graph for each shape of the other keys."""
_PADDING_RUN = 64
"""Padding is cut into documents this short, since attention costs the square of a document's length."""


def preference_loss(margins: Tensor, label_smoothing: float) -> Tensor:
    """Each pair's loss, if its label is wrong with the chance `label_smoothing` (conservative DPO)."""
    return -(1 - label_smoothing) * F.logsigmoid(margins) - label_smoothing * F.logsigmoid(-margins)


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


@torch.compiler.disable
def _for_blocks(batch: Batch, but: str = "") -> Batch:
    return {name: batch[name] for name in _FIXED_SHAPES if name in batch and name != but}


class PreferenceTransformer(Transformer):
    """The text model with DPO's loss. It has no weights of its own, so it generates and exports as text.

    Its batches are those of `collate`, with `reference` (P, 2) where that is known beforehand.
    """

    def __init__(self, arch: Architecture, config: DPOConfig, has_adapter: bool) -> None:
        super().__init__(arch)
        self.dpo, self.has_adapter = config, has_adapter

    @functools.partial(torch.compiler.disable, recursive=False)  # so that `hidden` alone is compiled
    def forward(self, batch: Batch, log_probs_only: bool = False) -> Any:
        """The loss. `log_probs_only` is for FSDP's sake, whose hooks need every pass to come through here."""
        inputs, frozen = _for_blocks(batch), None
        if log_probs_only:
            return self._log_probs(self.hidden(inputs), batch)
        if "reference" not in batch:
            assert self.has_adapter, "a full tune needs the reference's log-probabilities beforehand"
            with torch.no_grad(), adapter_disabled(self):
                frozen = self.hidden(_for_blocks(batch, but="noise"))
        return self._loss(self.hidden(inputs), frozen, batch)

    def residual(self, batch: Batch, cache: AttentionContext | None = None) -> Tensor:
        """Compute each pair's prompt once also where shapes must be fixed: on a GPU, and when compiled."""
        if "sources" not in batch or "noise" in batch or skips_padding(batch):
            return super().residual(batch, cache)
        inputs, tokens = batch["inputs"], TokenMap(batch["sources"], batch["places"])
        grid = FullSequenceContext(
            inputs, batch["documents"], batch.get("document_starts"), self.attention_specs
        )
        return tokens.spread(self._residual(tokens.select(inputs), None, SharedPrefixContext(tokens, grid)))

    def _log_probs(self, hidden: Tensor, batch: Batch) -> Tensor:
        """(P, 2): the log-probability of each pair's chosen and rejected answer."""
        scored, shape = batch["scored"], batch["answer_tokens"].shape
        losses = (recomputed_losses if torch.is_grad_enabled() else token_losses)(
            hidden.flatten(0, 1).index_select(0, scored),
            self.head.out.weight[: self.head.vocab_size],
            batch["targets"].flatten()[scored],
            self.head.softcap,
        )
        return losses.new_zeros(shape.numel()).index_add(0, batch["answers"], -losses).view(shape)

    @torch.compiler.disable  # the numbers of pairs and of scored tokens differ from batch to batch
    def _loss(self, hidden: Tensor, frozen: Tensor | None, batch: Batch) -> LossWithSums:
        with torch.no_grad():
            reference = batch["reference"] if frozen is None else self._log_probs(frozen, batch)
        log_probs = self._log_probs(hidden, batch)
        ratios = log_probs - reference
        lead = ratios[:, 0] - ratios[:, 1]
        loss = preference_loss(self.dpo.beta * lead, self.dpo.label_smoothing).sum()
        chosen_nll = -log_probs[:, 0].sum()
        sums = {
            "loss": loss,
            "tokens": torch.ones_like(lead).sum(),  # what the loss is a mean over: here, pairs
            "wins": torch.where(lead.abs() < _TIE, 0.5, (lead > 0).float()).sum(),
            "reward_chosen": self.dpo.beta * ratios[:, 0].sum(),
            "reward_rejected": self.dpo.beta * ratios[:, 1].sum(),
            "chosen_nll": chosen_nll,
            "chosen_tokens": batch["answer_tokens"][:, 0].sum().float(),
        }
        if "pairs_a_token" in batch:
            loss = loss + self.dpo.sft_weight * batch["pairs_a_token"] * chosen_nll
        return LossWithSums(loss[None], sums["tokens"][None], {name: x.detach() for name, x in sums.items()})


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
