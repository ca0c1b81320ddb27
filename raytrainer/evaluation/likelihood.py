"""Log-likelihoods of the marked tokens of many sequences, in few forward passes.

Sequences of like length share a pass. The blocks run once on each distinct prefix and never on padding, and
the head runs only where a token is scored.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from raytrainer.model.attention import FullSequenceContext
from raytrainer.model.loss import CHUNK_LOGITS
from raytrainer.model.prefix_sharing import SharedPrefixContext, TokenMap, find_distinct_tokens
from raytrainer.model.transformer import MLP, Linear, Transformer
from raytrainer.tasks.text import TextTask

_PASS_TOKENS = {"cpu": 2**11, "mps": 2**12, "cuda": 2**14}


class ScoredTokens(NamedTuple):
    """A sequence of ids, and which of them are scored. The first is not."""

    ids: np.ndarray
    mask: np.ndarray

    def windows(self, context: int) -> list["ScoredTokens"]:
        """Cut it into pieces that fit a model. Earlier tokens fill what room the first piece has left."""
        places = np.flatnonzero(self.mask)
        if not len(places):
            return []
        end, pieces = places[-1] + 1, list[ScoredTokens]()
        for first in range(places[0], end, context):
            stop = min(first + context, end)
            start = first - 1 if pieces else max(0, stop - context - 1)
            pieces.append(
                ScoredTokens(self.ids[start:stop], self.mask[start:stop] & (np.arange(start, stop) >= first))
            )
        return [piece for piece in pieces if piece.mask.any()]


class Likelihood(NamedTuple):
    """What a model makes of the scored tokens of one sequence."""

    log_prob: float
    is_greedy: bool
    """Whether each of them was the likeliest token."""


def plan_passes(groups: Sequence[Sequence[ScoredTokens]], context: int, device: str) -> list[list[int]]:
    """The groups of each forward pass, the longest first. A group is sequences that begin alike."""
    lengths = [min(context, max(len(sequence.ids) for sequence in group)) for group in groups]
    passes: list[list[int]] = []
    rows = 0
    for index in sorted(range(len(groups)), key=lambda index: -lengths[index]):
        rows += (own := sum(len(sequence.windows(context)) for sequence in groups[index]))
        if not passes or rows * lengths[passes[-1][0]] > _PASS_TOKENS[device]:
            passes.append([])
            rows = own
        passes[-1].append(index)
    return passes


def likelihoods(
    task: TextTask, model: Transformer, sequences: Sequence[ScoredTokens], device: torch.device
) -> list[Likelihood]:
    """Score the sequences in one forward pass. Each has a scored token."""
    cut = [sequence.windows(model.arch.context) for sequence in sequences]
    windows = [window for its in cut for window in its]
    owners = np.repeat(np.arange(len(cut)), [sum(window.mask.sum() for window in its) for its in cut])
    lengths = torch.tensor([len(window.ids) - 1 for window in windows])
    ids, mask = (_grid(parts) for parts in zip(*windows, strict=True))
    inputs, targets, mask = ids[:, :-1].long(), ids[:, 1:].long(), mask[:, 1:]
    padding = torch.arange(inputs.shape[1]) >= lengths[:, None]
    tokens = find_distinct_tokens(inputs, torch.zeros_like(inputs), padding)
    scored, rows = tokens.sources[mask].unique(return_inverse=True)

    tokens, inputs, scored = (
        TokenMap(*(part.to(device) for part in tokens)),
        inputs.to(device),
        scored.to(device),
    )
    batch = {name: part[None].to(device) for name, part in task.prompt([], 0).extra_inputs([], 0).items()}
    shared = SharedPrefixContext(tokens, FullSequenceContext(inputs, specs=model.attention_specs))
    with _last_mlp_only_at(model, scored), _fusing_gelu(model, device):
        hidden = model.hidden(batch | {"inputs": tokens.select(inputs)}, shared)[0, scored]
    log_probs, is_greedy = _score_targets(model, hidden, rows.to(device), targets[mask].to(device))
    sums, misses = (np.bincount(owners, part.cpu().numpy()) for part in (log_probs, ~is_greedy))
    return [Likelihood(total, not missed) for total, missed in zip(sums.tolist(), misses, strict=True)]


def _grid(rows: Sequence[np.ndarray]) -> Tensor:
    return torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], batch_first=True)


@contextlib.contextmanager
def _last_mlp_only_at(model: Transformer, places: Tensor) -> Iterator[None]:
    """Nothing attends to what the last MLP adds, so it is needed only at the `places` that the head reads."""
    mlp, lengths = model.get_submodule(f"blocks.{len(model.blocks) - 1}.mlp"), []

    def select(_: object, inputs: tuple[Tensor]) -> Tensor:
        lengths.append(inputs[0].shape[1])
        return inputs[0][:, places]

    def spread(_: object, __: object, y: Tensor) -> Tensor:
        return y.new_zeros(1, lengths.pop(), y.shape[2]).index_copy_(1, places, y)

    with mlp.register_forward_pre_hook(select), mlp.register_forward_hook(spread):
        yield


@contextlib.contextmanager
def _fusing_gelu(model: Transformer, device: torch.device) -> Iterator[None]:
    """On a CPU, let oneDNN apply GELU as it writes the product, which spares GPT-2 a tenth of its time."""

    def forward(mlp: MLP, x: Tensor) -> Tensor:
        form = "tanh" if mlp.kind == "gelu" else "none"
        return mlp.out(torch.ops.mkldnn._linear_pointwise(x, mlp.up.weight, mlp.up.bias, "gelu", [], form))

    usable = (
        device.type == "cpu" and torch.backends.mkldnn.is_available() and not torch.is_autocast_enabled("cpu")
    )
    with contextlib.ExitStack() as stack:
        for mlp in model.modules() if usable else ():
            if type(mlp) is not MLP or mlp.kind not in ("gelu", "gelu_exact"):
                continue
            if type(mlp.up) is Linear and mlp.up.weight.dtype == torch.float32:
                mlp.forward = functools.partial(forward, mlp)  # type: ignore[method-assign]
                stack.callback(delattr, mlp, "forward")
        yield


def _score_targets(
    model: Transformer, hidden: Tensor, rows: Tensor, targets: Tensor
) -> tuple[Tensor, Tensor]:
    """Each target's log-probability after its row of `hidden` (N, C), and whether it is the likeliest."""
    log_probs = torch.empty(len(targets), device=hidden.device)
    is_greedy = torch.empty_like(log_probs, dtype=torch.bool)
    size = max(1, 2 * CHUNK_LOGITS[hidden.device.type] // model.arch.vocab_size)
    for first in range(0, len(hidden), size):
        table = model.head.logits(hidden[first : first + size]).log_softmax(-1, dtype=torch.float32)
        here = (rows >= first) & (rows < first + size)
        log_probs[here] = table[rows[here] - first, targets[here]]
        is_greedy[here] = table.argmax(-1)[rows[here] - first] == targets[here]
    return log_probs, is_greedy
