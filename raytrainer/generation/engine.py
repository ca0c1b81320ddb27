"""Continuous batching: requests join and leave between tokens, and each step is one forward pass."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from raytrainer.generation.kv_cache import KVCache
from raytrainer.generation.request import GenerationRequest
from raytrainer.model.transformer import Transformer

SLOTS = 16
_PIECE_TOKENS = {"cpu": 128, "mps": 512, "cuda": 2048}


@dataclass(frozen=True)
class _Piece:
    """The tokens of one job that a step reads, as indices into `request.tokens`."""

    slot: int
    request: GenerationRequest
    indices: range


class Engine:
    """Not thread-safe: one thread adds jobs and steps. To cancel a job, `end` it."""

    def __init__(self, model: Transformer, slots: int = SLOTS, context: int | None = None) -> None:
        """A `context` shorter than the model's saves memory."""
        self.model, self.context = model, context or model.arch.context
        weight = next(model.norm.parameters())  # frozen matrices may be held in another type
        self.device = weight.device
        self.cache = KVCache(model.arch, slots, self.context, self.device, weight.dtype)
        self.piece_tokens = _PIECE_TOKENS[self.device.type]
        """A prompt is read this many tokens a step, so that a long one never stalls the others."""
        self.waiting: deque[GenerationRequest] = deque()
        self.running: dict[int, GenerationRequest] = {}
        """By slot, the oldest first."""
        self._extras: dict[int, Mapping[str, Tensor]] = {}

    @classmethod
    def for_requests(
        cls,
        model: Transformer,
        requests: Sequence[GenerationRequest],
        slots: int = SLOTS,
        context: int | None = None,
    ) -> Self:
        """An engine that holds `requests`, and is no larger than they need."""
        longest = max((len(request.tokens) + request.prompt.max_tokens for request in requests), default=1)
        engine = cls(model, min(slots, len(requests)), min(longest, context or model.arch.context))
        engine.waiting.extend(requests)
        return engine

    @property
    def busy(self) -> bool:
        return bool(self.waiting or self.running)

    def add(self, request: GenerationRequest) -> None:
        self.waiting.append(request)

    def steps(self) -> Iterator[list[GenerationRequest]]:
        """Step until every job has ended, and raise the first failure."""
        while self.busy:
            advanced = self.step()
            for request in advanced:
                if request.error:
                    raise request.error
            yield advanced

    def run(self) -> None:
        for _ in self.steps():
            pass

    @torch.inference_mode()
    def step(self) -> list[GenerationRequest]:
        """Returns the jobs that got a token or ended. One that fails does so alone."""
        self._release_ended()
        self._admit()
        if not self.running:
            return []
        advanced = []
        for request, index, logits in self._predict(self._plan()):
            if request.finish:
                continue
            is_next = index == len(request.tokens)
            try:
                request.take_logits(index, logits)
            except Exception as error:  # a task's rules run in there, and the other jobs must go on
                request.end("failed", error)
            if is_next or request.finish:
                advanced.append(request)
        self._release_ended()
        return advanced

    def _release_ended(self) -> None:
        for slot in [slot for slot, request in self.running.items() if request.finish]:
            self.cache.clear(slot)
            self._extras.pop(slot, None)
            del self.running[slot]
        self.waiting = deque(request for request in self.waiting if not request.finish)

    def _admit(self) -> None:
        for slot in range(len(self.cache.filled)):
            if self.waiting and slot not in self.running:
                self.running[slot] = self.waiting.popleft()

    def _plan(self) -> list[_Piece]:
        """Every job's newest token, a piece of the oldest prompt, and the shortest others up to a budget.

        Where a prompt is cut never depends on the other jobs, so neither does its rounding.
        """
        pieces = [self._next_piece(slot, request) for slot, request in self.running.items()]
        prompts = [piece for piece in pieces if len(piece.indices) > 1]
        planned = [piece for piece in pieces if len(piece.indices) == 1] + prompts[:1]
        budget = self.piece_tokens
        for piece in sorted(prompts[1:], key=lambda piece: len(piece.indices)):
            budget -= len(piece.indices)
            if budget >= 0:
                planned.append(piece)
        return sorted(planned, key=lambda piece: piece.slot)

    def _next_piece(self, slot: int, request: GenerationRequest) -> _Piece:
        if request.slide(self.context):
            self.cache.clear(slot)
        if not self.cache.filled[slot]:
            self._extras[slot] = self._window_inputs(request)
        unread = range(request.start + self.cache.filled[slot], len(request.tokens))
        return _Piece(slot, request, unread[: self.piece_tokens])

    def _window_inputs(self, request: GenerationRequest) -> Mapping[str, Tensor]:
        extras = request.prompt.extra_inputs(request.tokens, request.start)
        ready = self.model.condition({name: part[None].to(self.device) for name, part in extras.items()})
        return {name: part[0] for name, part in ready.items()}

    def _predict(self, pieces: Sequence[_Piece]) -> Iterator[tuple[GenerationRequest, int, Tensor]]:
        """Read the pieces, and give each prediction that a job wants, with the index it is for."""
        rows = [(piece, index) for piece in pieces for index in piece.indices]
        batch = {"inputs": torch.tensor([[piece.request.tokens[index]] for piece, index in rows])}
        for name in self._extras[pieces[0].slot]:
            batch[name] = torch.stack([self._extras[piece.slot][name] for piece, _ in rows])
        cache = self.cache.extend([(piece.slot, len(piece.indices)) for piece in pieces])
        hidden = self.model.hidden({name: part.to(self.device) for name, part in batch.items()}, cache)
        wanted = [row for row, (piece, index) in enumerate(rows) if piece.request.wants_logits(index + 1)]
        if wanted:
            logits = self.model.head.logits(hidden[wanted])[:, 0].float().cpu()
            for row, predicted in zip(wanted, logits, strict=True):
                piece, index = rows[row]
                yield piece.request, index + 1, predicted


@torch.inference_mode()
def run_uncached(model: Transformer, request: GenerationRequest) -> None:
    """Reads the whole window again for each token."""
    device = next(model.parameters()).device
    while not request.finish:
        request.slide(model.arch.context)
        window = {"inputs": torch.tensor(request.tokens[request.start :])}
        window |= request.prompt.extra_inputs(request.tokens, request.start)
        hidden = model.hidden({name: part[None].to(device) for name, part in window.items()})
        request.take_logits(len(request.tokens), model.head.logits(hidden[:, -1:])[0, 0].float().cpu())
