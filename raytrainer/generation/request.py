"""Generation requests: one sequence's tokens, sampler and seed, its text as it comes, and why it ended."""

import codecs
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from raytrainer.generation.grammar import GrammarMatcher
from raytrainer.generation.sampling import BrokenLogits, Draw, Penalties, PenaltyState, Sampler
from raytrainer.tasks.base import Prompt, Token
from raytrainer.tokenizers.text import TextTokenizer

Finish = Literal["stop", "length", "cancelled", "failed"]
Seed = int | tuple[int, ...] | None


@dataclass(frozen=True)
class TokenScore:
    """Log-probabilities as the model gives them, before penalties, temperature and the cuts."""

    logprob: float
    top: dict[int, float]


class GenerationRequest:
    """One sequence being generated: its tokens, its own sampler and seed, and why it ended."""

    def __init__(
        self,
        prompt: Prompt,
        sampler: Sampler,
        seed: Seed = None,
        *,
        top_scores: int | None = None,
        score_prompt: bool = False,
        cache_key: str = "",
    ) -> None:
        """With `top_scores`, each new token is scored beside that many of the likeliest.

        With `score_prompt`, so is each token of the prompt, which must then fit the context.
        Only requests with the same `cache_key` share prefixes.
        """
        self.prompt, self.sampler, self.cache_key = prompt, sampler, cache_key
        self.tokens: list[Token] = list(prompt.tokens)
        self.start = 0
        """Where in `tokens` the model's window begins."""
        self.scores: dict[int, TokenScore] = {}
        """By index in `tokens`."""
        self.top_scores, self.score_prompt = top_scores, score_prompt
        self.finish: Finish | None = None if prompt.max_tokens or score_prompt else "length"
        self.error: Exception | None = None
        self.cached_tokens = 0
        """How many tokens of the prompt the engine found in its prefix cache."""
        self._random = np.random.default_rng(seed)

    @property
    def generated(self) -> list[Token]:
        return self.tokens[len(self.prompt.tokens) :]

    @property
    def generated_count(self) -> int:
        return len(self.tokens) - len(self.prompt.tokens)

    @property
    def output_size(self) -> int:
        """How much of the output is ready to be shown."""
        return self.generated_count

    def slide(self, context: int) -> bool:
        """Move the window on if it has outgrown the context, and say whether it had."""
        if len(self.tokens) - self.start <= context:
            return False
        self.start = self.prompt.window_start(self.tokens, context)
        return True

    def wants_logits(self, index: int) -> bool:
        """Whether the model's prediction for `tokens[index]` is of any use."""
        return index == len(self.tokens) or (self.score_prompt and index not in self.scores)

    def take_logits(self, index: int, logits: Tensor) -> None:
        """Score the token at `index`, having chosen it first if it is the next one."""
        is_new = index == len(self.tokens)
        if is_new and not self.prompt.max_tokens:
            self.end("length")
            return
        token = self._choose(logits) if is_new else self.tokens[index]
        if self.top_scores is not None:
            self.scores[index] = _score(logits, token, self.top_scores)
        if is_new:
            self.take_token(token)

    def plain_draw(self) -> Draw | None:
        """The next draw, unless it needs the logits on the host, for scores or for a task's rules."""
        has_rules = type(self.prompt).restrict is not Prompt.restrict
        if has_rules or self.top_scores is not None or self.score_prompt:
            return None
        return Draw(self.sampler, self.generated_count, self._random)

    def take_token(self, token: Token) -> None:
        """Append the token that was chosen next, and end the request if it is the last."""
        for following in self.prompt.follow(self.tokens, token):
            self.append(following)
        if isinstance(token, int) and token in self.prompt.ends:
            self.end("stop")
        elif self.generated_count >= self.prompt.max_tokens:
            self.end("length")

    def append(self, token: Token) -> None:
        self.tokens.append(token)

    def end(self, finish: Finish, error: Exception | None = None) -> None:
        """End the request, unless it has ended already."""
        if self.finish is None:
            self.finish, self.error = finish, error

    def _choose(self, logits: Tensor) -> Token:
        allowed = self._allowed(logits)
        if allowed.ndim == 1:
            return self.sampler.choose(allowed, self.generated_count, self._random)
        return [self.sampler.choose(row, self.generated_count, self._random) for row in allowed]

    def _allowed(self, logits: Tensor) -> np.ndarray:
        """The logits that the sampler sees."""
        return self.prompt.restrict(logits, len(self.tokens)).numpy()


def _score(logits: Tensor, token: int, count: int) -> TokenScore:
    logprobs = torch.log_softmax(logits, dim=-1)
    if not (logprob := logprobs[token]).isfinite():
        raise BrokenLogits
    values, ids = logprobs.topk(min(count, len(logprobs)))
    return TokenScore(logprob.item(), dict(zip(ids.tolist(), values.tolist(), strict=True)))


class TextRequest(GenerationRequest):
    """A request whose tokens are decoded as they come, and that ends before a stop string."""

    def __init__(
        self,
        tokenizer: TextTokenizer,
        prompt: Prompt,
        sampler: Sampler,
        seed: Seed = None,
        stop: Sequence[str] = (),
        drop_space: bool = False,
        *,
        penalties: Penalties | None = None,
        grammar: GrammarMatcher | None = None,
        token_bytes: Sequence[bytes] | None = None,
        **scoring: Any,
    ) -> None:
        """With `drop_space`, a space before the first word is left out of the text.

        `token_bytes` is the text of each token, if not the tokenizer's. It must be that of the `grammar`.
        """
        super().__init__(prompt, sampler, seed, **scoring)
        self.text = ""
        """The continuation so far. It only ever grows."""
        self._pieces, self._stop = token_bytes or tokenizer.token_bytes, stop
        self._penalties = None if penalties == Penalties() else penalties
        self._penalty_state: PenaltyState | None = None
        self._grammar = grammar and grammar.copy()
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""
        self._taken = 0
        self._drop_space = drop_space

    @property
    def output_size(self) -> int:
        return len(self.text)

    def take_text(self) -> str:
        """What `text` has gained since the last call."""
        new, self._taken = self.text[self._taken :], len(self.text)
        return new

    def plain_draw(self) -> Draw | None:
        return None if self._penalties or self._grammar else super().plain_draw()

    def append(self, token: int) -> None:
        super().append(token)
        if token in self.prompt.ends:
            return
        if self._penalty_state:
            self._penalty_state.accept(token)
        stops = self._stop if self._advance_grammar(token) else ()
        pending = self._held + self._decoder.decode(self._pieces[token])
        if self._drop_space and pending:
            pending, self._drop_space = pending.removeprefix(" "), False
        if found := [at for stop in stops if (at := pending.find(stop)) >= 0]:
            self.text += pending[: min(found)]
            super().end("stop")
            return
        starts = (at for at in range(len(pending)) if any(stop.startswith(pending[at:]) for stop in stops))
        safe = next(starts, len(pending))
        self.text += pending[:safe]
        self._held = pending[safe:]

    def end(self, finish: Finish, error: Exception | None = None) -> None:
        if self.finish is None:
            self.text += self._held + self._decoder.decode(b"", final=True)
        super().end(finish, error)

    def _allowed(self, logits: Tensor) -> np.ndarray:
        allowed = super()._allowed(logits)
        if self._penalties:  # made only now, so that a request in a queue holds nothing large
            self._penalty_state = self._penalty_state or PenaltyState(
                self._penalties, self.prompt.tokens, len(allowed)
            )
            allowed = self._penalty_state.apply(allowed)
        return self._grammar.mask(allowed, self.prompt.ends) if self._grammar else allowed

    def _advance_grammar(self, token: int) -> bool:
        """Say whether a stop string may cut this token's text. None may cut JSON or a tool call short."""
        if self._grammar is None:
            return True
        was_complete = self._grammar.is_complete
        self._grammar.accept(token)
        return was_complete and self._grammar.is_complete
