"""The text model with DPO's loss. Importing it imports torch's compiler, which takes seconds."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from raytrainer.config.tasks import DPOConfig
from raytrainer.model.architecture import Architecture
from raytrainer.model.attention import AttentionContext, FullSequenceContext
from raytrainer.model.lora import adapter_disabled
from raytrainer.model.loss import recomputed_losses, token_losses
from raytrainer.model.prefix_sharing import SharedPrefixContext, TokenMap
from raytrainer.model.transformer import Batch, LossWithSums, Transformer, skips_padding

_TIE = 1e-3
"""Log-ratios this close are a tie. At step 0 all are, and rounding must not decide them."""
_FIXED_SHAPES = ("inputs", "documents", "document_starts", "padding", "sources", "places", "noise")
"""What the blocks read of a batch. The compiler would make a new graph for each shape of the other keys."""


def preference_loss(margins: Tensor, label_smoothing: float) -> Tensor:
    """Each pair's loss, if its label is wrong with the chance `label_smoothing` (conservative DPO)."""
    return -(1 - label_smoothing) * F.logsigmoid(margins) - label_smoothing * F.logsigmoid(-margins)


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
