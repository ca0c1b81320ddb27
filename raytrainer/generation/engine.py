"""Continuous batching: requests join and leave between tokens, and each step is one forward pass."""

import contextlib
import functools
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from raytrainer.generation import cpu_kernels
from raytrainer.generation.graphs import DecodeGraphs, can_capture, has_hooks
from raytrainer.generation.kv_cache import BLOCK, KVCache, blocks_for
from raytrainer.generation.request import GenerationRequest
from raytrainer.generation.sampling import Draw, choose_on_device
from raytrainer.model.devices import send
from raytrainer.model.transformer import Transformer

SLOTS = 16
_KEPT_TOKENS = 2048
_PIECE_TOKENS = {"cpu": 128, "mps": 512, "cuda": 2048}
# Not cuDNN's, which plans anew for each length of the keys.
_CUDA_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]

_Prediction = tuple[GenerationRequest, int, Callable[[], None]]
"""A request, an index into its tokens, and the call that hands it what the model predicts there."""


@dataclass(frozen=True)
class _Piece:
    """The tokens of one request that a step reads, as indices into `request.tokens`."""

    slot: int
    request: GenerationRequest
    indices: range


class Engine:
    """Generates for many requests at once, from one KV cache.

    It is not thread-safe: one thread adds requests and steps. To cancel a request, `end` it.
    """

    def __init__(
        self,
        model: Transformer,
        slots: int = SLOTS,
        context: int | None = None,
        cache_bytes: int | None = None,
    ) -> None:
        """When the sequences outgrow `cache_bytes`, the newest wait for the others."""
        self.model, self.context = model, context or model.arch.context
        weight = next(model.norm.parameters())  # frozen matrices may be held in another type
        self.device = weight.device
        self.cache = KVCache(model.cached_arch, slots, self.context, self.device, weight.dtype, cache_bytes)
        self.cache.compiled = cpu_kernels.is_installed(model)
        self.piece_tokens = _PIECE_TOKENS[self.device.type]
        """A prompt is read this many tokens a step, so that a long one never stalls the others."""
        self.graphs = DecodeGraphs(model, self.cache) if can_capture(model) else None
        self.samples_on_device = self.device.type == "cuda"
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
        """Step until every request has ended, and raise the first failure."""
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
        """Returns the requests that got a token or ended. One that fails does so alone."""
        self._release_ended()
        self._admit()
        if not self.running:
            return []
        pieces = self._make_room(self._plan())
        predictions = self._predict(pieces)
        for piece in pieces:
            if not self._extras[piece.slot]:  # with extra inputs, the tokens alone do not decide the keys
                self.cache.publish(piece.slot, piece.request)
        advanced = []
        for request, index, hand_over in predictions:
            if request.finish:
                continue
            is_next = index == len(request.tokens)
            try:
                hand_over()
            except Exception as error:  # a task's rules run in there, and the other requests must go on
                request.end("failed", error)
            if is_next or request.finish:
                advanced.append(request)
        self._release_ended()
        return advanced

    def _release_ended(self) -> None:
        for slot in [slot for slot, request in self.running.items() if request.finish]:
            self._release(slot)
        self.waiting = deque(request for request in self.waiting if not request.finish)

    def _release(self, slot: int) -> GenerationRequest:
        request = self.running.pop(slot)
        if request.error:  # a NaN may have spread to the blocks of the tokens before it
            self.cache.pool.withdraw(self.cache.tables[slot])
        self.cache.clear(slot)
        self._extras.pop(slot, None)
        return request

    def _admit(self) -> None:
        """Start waiting requests in their order, while there is a slot and room for their tokens."""
        for slot in range(len(self.cache.filled)):
            if self.waiting and slot not in self.running:
                together = self.running | {slot: self.waiting[0]}
                if sum(map(self._blocks_wanted, together, together.values())) > self.cache.pool.available:
                    return
                self.running[slot] = self.waiting.popleft()

    def _blocks_wanted(self, slot: int, request: GenerationRequest) -> int:
        """The blocks that a request still lacks for its tokens and the next few."""
        soon = min(len(request.tokens) - request.start + BLOCK, self.context)
        return blocks_for(soon) - len(self.cache.tables[slot])

    def _make_room(self, pieces: list[_Piece]) -> list[_Piece]:
        """Preempt the newest requests until the cache has room for the pieces of the others.

        A preempted request waits again, and later reads its tokens anew.
        """
        cache = self.cache
        while (
            sum(cache.missing_blocks(piece.slot, len(piece.indices)) for piece in pieces)
            > cache.pool.available
        ):
            self.waiting.appendleft(self._release(next(reversed(self.running))))
            pieces = [piece for piece in pieces if piece.slot in self.running]
        return pieces

    def _plan(self) -> list[_Piece]:
        """Each request's newest token, a piece of the oldest prompt, and the shortest others that fit."""
        pieces = [self._next_piece(slot, request) for slot, request in self.running.items()]
        prompts = [piece for piece in pieces if len(piece.indices) > 1]
        planned = [piece for piece in pieces if len(piece.indices) == 1] + prompts[:1]
        budget = self.piece_tokens
        for piece in sorted(prompts[1:], key=lambda piece: len(piece.indices)):
            budget -= len(piece.indices)
            if budget >= 0:
                planned.append(piece)
        return planned

    def _next_piece(self, slot: int, request: GenerationRequest) -> _Piece:
        if request.slide(self.context):
            self.cache.clear(slot)
        if not self.cache.filled[slot]:
            self._extras[slot] = self._window_inputs(request)
        if not self._extras[slot] and not request.score_prompt:
            spared = self.cache.reuse(slot, request)
            if not request.generated_count:  # a request that was preempted counts from nothing again
                request.cached_tokens = spared + (
                    request.cached_tokens if self.cache.filled[slot] > spared else 0
                )
        unread = range(request.start + self.cache.filled[slot], len(request.tokens))
        return _Piece(slot, request, unread[: self.piece_tokens])

    def _window_inputs(self, request: GenerationRequest) -> Mapping[str, Tensor]:
        extras = request.prompt.extra_inputs(request.tokens, request.start)
        ready = self.model.condition({name: part[None].to(self.device) for name, part in extras.items()})
        return {name: part[0] for name, part in ready.items()}

    def _predict(self, pieces: Sequence[_Piece]) -> list[_Prediction]:
        """Read the pieces, and give each prediction that a request wants. Only here does a step wait."""
        rows = [(piece.request, index + 1) for piece in pieces for index in piece.indices]
        wanted = [row for row, (request, index) in enumerate(rows) if request.wants_logits(index)]
        with sdpa_kernel(_CUDA_ATTENTION) if self.device.type == "cuda" else contextlib.nullcontext():
            logits = self._forward(pieces, wanted)
        if logits is None:
            return []
        rows = [rows[row] for row in wanted]
        on_device = self.samples_on_device and logits.ndim == 2  # several codebooks are drawn on the host
        draws = {at: request.plain_draw() for at, (request, _) in enumerate(rows) if on_device}
        drawn = {at: draw for at, draw in draws.items() if draw}
        others = [at for at in range(len(rows)) if at not in drawn]
        tokens = choose_on_device(self._rows(logits, list(drawn)), list(drawn.values())) if drawn else None
        calls: dict[int, Callable[[], None]] = {}
        for at, predicted in zip(others, self._rows(logits, others).cpu() if others else [], strict=True):
            calls[at] = functools.partial(rows[at][0].take_logits, rows[at][1], predicted)
        for (at, draw), token in zip(drawn.items(), [] if tokens is None else tokens.tolist(), strict=True):
            calls[at] = functools.partial(_take_draw, rows[at][0], draw, token, logits.shape[-1])
        return [(request, index, calls[at]) for at, (request, index) in enumerate(rows)]

    def _forward(self, pieces: Sequence[_Piece], wanted: list[int]) -> Tensor | None:
        """One forward pass over the pieces' tokens. Returns the logits of the `wanted` ones, if any."""
        rows = [(piece, index) for piece in pieces for index in piece.indices]
        batch = {"inputs": send([[piece.request.tokens[index]] for piece, index in rows], self.device)}
        for name in self._extras[pieces[0].slot]:
            batch[name] = torch.stack([self._extras[piece.slot][name] for piece, _ in rows]).to(self.device)
        if self.graphs and len(rows) == len(wanted) == len(pieces) <= self.graphs.max_rows:
            return self.graphs.logits(batch, [piece.slot for piece in pieces])
        cache = self.cache.extend([(piece.slot, len(piece.indices)) for piece in pieces])
        hidden = self.model.hidden(batch, cache)
        return self.model.head.logits(self._rows(hidden, wanted))[:, 0].float() if wanted else None

    def _rows(self, tensor: Tensor, rows: list[int]) -> Tensor:
        return tensor if len(rows) == len(tensor) else tensor[send(rows, self.device)]


class KeptEngine:
    """Keeps an engine for one sequence between calls, so that the next turn of a chat finds its prefix."""

    def __init__(self, context: int) -> None:
        self._context = context
        self._idle: deque[tuple[Engine, object]] = deque(maxlen=1)

    def __reduce__(self) -> tuple[type[Self], tuple[int]]:
        """A copy starts with no engine, whose memory cannot be pickled."""
        return type(self), (self._context,)

    def steps(self, model: Transformer, request: GenerationRequest) -> Iterator[list[GenerationRequest]]:
        """Run a request. A call that overlaps with another gets a new engine, and so does a changed model."""
        tokens, version = len(request.tokens) + request.prompt.max_tokens, _version(model)
        engine = kept_version = None
        with contextlib.suppress(IndexError):
            engine, kept_version = self._idle.pop()
        if engine is None or kept_version != version or engine.context < min(tokens, self._context):
            engine = Engine(model, 1, min(max(2 * tokens, _KEPT_TOKENS), self._context))
        engine.add(request)
        yield from engine.steps()
        self._idle.append((engine, version))


def _version(model: Transformer) -> object:
    """Changes when the weights do. With hooks, anything may have changed."""
    if has_hooks(model):
        return object()
    weights = list(model.parameters())
    # Torch counts no write through `data`, so a few values of each weight are compared too.
    values = torch.cat([torch.atleast_2d(p.detach())[-1].flatten()[:8].float() for p in weights]).tolist()
    return values, [(id(p), p.is_cpu and p.data_ptr(), p.is_inference() or p._version) for p in weights]


def _take_draw(request: GenerationRequest, draw: Draw, token: int, vocab: int) -> None:
    request.take_token(draw.accept(token, vocab))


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
