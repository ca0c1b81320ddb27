"""From one sequence's logits to its next token. Nothing here ever sees another sequence's row."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from raytrainer.config.outputs import SampleConfig
from raytrainer.config.values import Range, convert
from raytrainer.errors import RunFailed
from raytrainer.model.devices import send

_BUCKET = 256
_GREEDY_BELOW = 1e-6


class BrokenLogits(RunFailed):
    """The model gave logits that no token can be drawn from."""

    def __init__(self) -> None:
        super().__init__(
            "the model's logits are not finite, so its weights have diverged; use another checkpoint"
        )


@dataclass(frozen=True)
class Sampler:
    """Temperature, then top-k, top-p and min-p. Tokens that tie at a cut are all kept."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    top_k_start: int | None = None
    top_k_tokens: int = 408

    @classmethod
    def from_config(cls, keys: SampleConfig) -> Self:
        return cls(keys.temperature, keys.top_k, keys.top_p, keys.min_p, keys.top_k_start, keys.top_k_tokens)

    def top_k_at(self, generated: int) -> int:
        if self.top_k_start is None or generated >= self.top_k_tokens:
            return self.top_k
        eased = 1 / (1 + math.exp(-10 * (generated / self.top_k_tokens - 0.5)))
        return int(self.top_k_start - (self.top_k_start - self.top_k) * eased)

    def choose(self, logits: np.ndarray, generated: int, random: np.random.Generator) -> int:
        """`logits` is (V,), with -inf for a token that is not allowed."""
        best = int(logits.argmax())  # a NaN counts as the largest
        if not math.isfinite(logits[best]):
            raise BrokenLogits
        if self.temperature < _GREEDY_BELOW:
            return best
        return _draw(self.weights(logits, generated), random)

    def weights(self, logits: np.ndarray, generated: int) -> np.ndarray:
        """Each token's chance, relative to that of the likeliest."""
        weights = np.exp((logits - logits.max()) / np.float32(min(self.temperature, 1e30)))
        if 0 < (k := self.top_k_at(generated)) < len(logits):
            weights *= logits >= np.partition(logits, -k)[-k]
        if self.top_p < 1:
            falling = np.sort(weights)[::-1]
            mass = falling.cumsum(dtype=np.float64)
            weights *= weights >= falling[np.searchsorted(mass, self.top_p * mass[-1])]
        if self.min_p > 0:
            weights *= weights >= self.min_p
        return weights


@dataclass(frozen=True)
class Penalties:
    """What is added to a text's logits before it is sampled: a fixed bias, then penalties for repeating."""

    frequency_penalty: Annotated[float, Range(-2, 2)] = 0.0
    """Taken from a token's logit for each time that it has been generated."""
    presence_penalty: Annotated[float, Range(-2, 2)] = 0.0
    """Taken from a token's logit once it has been generated."""
    repetition_penalty: Annotated[float, Range(0.1, 10)] = 1.0
    """Divides a positive logit and multiplies a negative one, if the prompt or the output has its token."""
    logit_bias: Mapping[int, float] = field(default_factory=dict)

    @classmethod
    def from_options(cls, options: Mapping[str, Any], vocab_size: int) -> Self:
        """Pick and check the penalties among a user's options, in which None is the default."""
        given = {name: options[name] for name in cls.__annotations__ if options.get(name) is not None}
        ids, amounts = Annotated[int, Range(0, vocab_size - 1)], Annotated[float, Range(-100, 100)]
        bias = {
            convert("a token id in logit_bias", token, ids): convert("a value in logit_bias", amount, amounts)
            for token, amount in convert("logit_bias", given.pop("logit_bias", {}), dict[Any, Any]).items()
        }
        numbers = {name: convert(name, value, cls.__annotations__[name]) for name, value in given.items()}
        return cls(**numbers, logit_bias=bias)


class PenaltyState:
    """One sequence's penalties. They are kept for the whole vocabulary, so a long text costs no more."""

    def __init__(self, penalties: Penalties, prompt: Sequence[int], vocab_size: int) -> None:
        self._penalties = penalties
        self._bias, self._counts = np.zeros((2, vocab_size), np.float32)
        self._bias[list(penalties.logit_bias)] = list(penalties.logit_bias.values())
        self._repetition = np.ones(vocab_size, np.float32)
        self._repetition[list(prompt)] = penalties.repetition_penalty

    def apply(self, logits: np.ndarray) -> np.ndarray:
        penalties, logits = self._penalties, logits + self._bias
        logits = np.where(logits > 0, logits / self._repetition, logits * self._repetition)
        logits -= np.float32(penalties.frequency_penalty) * self._counts
        return logits - np.float32(penalties.presence_penalty) * (self._counts > 0)

    def accept(self, token: int) -> None:
        self._counts[token] += 1
        self._repetition[token] = self._penalties.repetition_penalty


@dataclass(frozen=True)
class Draw:
    """One token to be chosen on the device. The token, and the state of `random`, come out as by `choose`."""

    sampler: Sampler
    generated: int
    random: np.random.Generator

    def peek(self, vocab: int) -> np.ndarray:
        """The random numbers of both races. They are not used up, since a last bucket needs fewer."""
        state = self.random.bit_generator.state
        clocks = self.random.standard_exponential(-(-vocab // _BUCKET) + _BUCKET)
        self.random.bit_generator.state = state
        return clocks

    def accept(self, token: int, vocab: int) -> int:
        """Check what `choose_on_device` gave, and use up the random numbers that it took."""
        if token < 0:
            raise BrokenLogits
        if self.sampler.temperature >= _GREEDY_BELOW:
            bucket = min(_BUCKET, vocab - token // _BUCKET * _BUCKET)
            self.random.standard_exponential(-(-vocab // _BUCKET) + bucket)
        return token


def choose_on_device(logits: Tensor, draws: Sequence[Draw]) -> Tensor:
    """`Sampler.choose` for all rows of `logits` (N, V), with no wait for the device. Broken rows get -1."""
    vocab, samplers = logits.shape[1], [draw.sampler for draw in draws]
    largest, best = logits.max(1, keepdim=True)
    if all(sampler.temperature < _GREEDY_BELOW for sampler in samplers):
        return torch.where(largest.isfinite(), best, -1)[:, 0]
    top_ks = [min(max(0, draw.sampler.top_k_at(draw.generated)) or vocab, vocab) for draw in draws]
    settings = [
        (min(s.temperature, 1e30), k, s.top_p, s.min_p) for s, k in zip(samplers, top_ks, strict=True)
    ]
    table = np.concatenate([settings, [draw.peek(vocab) for draw in draws]], axis=1)
    temperature, top_k, top_p, min_p, first_clocks, second_clocks = send(table, logits.device).split(
        [1, 1, 1, 1, -(-vocab // _BUCKET), _BUCKET], dim=1
    )
    weights = ((logits - largest) / temperature.float()).exp()
    cuts_mass = any(sampler.top_p < 1 for sampler in samplers)
    if cuts_mass or min(top_ks) < vocab:
        falling = logits.sort(1, descending=True).values
        cut = falling.gather(1, top_k.long() - 1)
        if cuts_mass:
            mass = (((falling - largest) / temperature.float()).exp() * (falling >= cut)).double().cumsum(1)
            last = falling.gather(1, (mass < top_p * mass[:, -1:]).sum(1, keepdim=True).clamp(max=vocab - 1))
            cut = torch.where(top_p < 1, cut.maximum(last), cut)
        weights *= logits >= cut
    buckets = F.pad(weights * (weights >= min_p.float()), (0, -vocab % _BUCKET)).unflatten(1, (-1, _BUCKET))
    first = (buckets.sum(2) / first_clocks).argmax(1, keepdim=True)
    within = buckets.take_along_dim(first[:, :, None], 1)[:, 0]
    drawn = first * _BUCKET + (within / second_clocks).argmax(1, keepdim=True)
    return torch.where(largest.isfinite(), torch.where(temperature < _GREEDY_BELOW, best, drawn), -1)[:, 0]


def _draw(weights: np.ndarray, random: np.random.Generator) -> int:
    """A bucket of ids, then an id within it, which takes hundreds of random numbers and not V of them.

    One number against the cumulative sum would be cheaper still, but there the rounding of every
    logit moves every border, and a seed would give other text in a batch than alone.
    """
    first = _BUCKET * _race(np.add.reduceat(weights, np.arange(0, len(weights), _BUCKET)), random)
    return first + _race(weights[first : first + _BUCKET], random)


def _race(weights: np.ndarray, random: np.random.Generator) -> int:
    """The first of some exponential clocks to ring is each one in proportion to its rate."""
    return int((weights / random.standard_exponential(len(weights))).argmax())
