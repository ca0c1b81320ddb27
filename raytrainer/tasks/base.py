"""The interface between the one training loop, generation, and each kind of model."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor

from raytrainer.config import Config
from raytrainer.data.corpus import Corpus
from raytrainer.data.dataset import Dataset, Examples
from raytrainer.data.rng import KeyedRNG
from raytrainer.data.sampler import MixedDataset
from raytrainer.distributed.world import World
from raytrainer.errors import UserError
from raytrainer.model.architecture import Architecture
from raytrainer.model.transformer import Batch, Transformer
from raytrainer.tokenizers.base import Tokenizer

Token = Any
"""One position of a sequence: an id, or a list of ids if the model has several codebooks."""


@dataclass(frozen=True)
class Prompt:
    """Where a generated sequence starts, and the rules by which it goes on.

    The rules here suit text. A task with others overrides them in a subclass.
    """

    tokens: Sequence[Token]
    """At least one."""
    max_tokens: int
    ends: frozenset[int] = frozenset()
    """Ids at which generation ends."""

    def restrict(self, logits: Tensor, index: int) -> Tensor:
        """`logits` (V,) or (codebooks, V), with -inf for what may not stand at `index` of the sequence."""
        return logits

    def follow(self, tokens: Sequence[Token], drawn: Token) -> Sequence[Token]:
        """What is appended to `tokens` once `drawn` is sampled. A task may mend it, or add given tokens."""
        return [drawn]

    def window_start(self, tokens: Sequence[Token], context: int) -> int:
        """Where the model starts reading again once `tokens` have outgrown its context."""
        return len(tokens) - 1 - context // 2

    def extra_inputs(self, tokens: Sequence[Token], start: int) -> Mapping[str, Tensor]:
        """What the model takes beside `inputs` for the window that begins at `start`, with no batch axis."""
        return {}


Generate = Callable[[Sequence[Prompt]], list[list[Token]]]
"""Continues prompts with the model and its default sampler, and returns the new tokens of each."""


class Task(ABC):
    """One kind of model: its dataset and batches, its embedding and head, and its metrics."""

    reads: ClassVar[type] = Tokenizer
    """The kind of tokenizer that its data must have."""
    sample_flags: ClassVar[str] = ""
    """What `raytrainer sample` cannot do without, for the command that a finished run suggests."""
    loss_is_noisy: ClassVar[bool] = False
    """Whether a healthy run's loss swings widely from step to step, which the guards must then allow."""

    def __init__(self, config: Config, tokenizer: Tokenizer) -> None:
        self.require_readable(config, type(tokenizer))
        self.config, self.tokenizer = config, tokenizer
        self.architecture = Architecture.from_config(config, tokenizer.vocab_size)

    @classmethod
    def require_readable(cls, config: Config, tokenizer: type[Tokenizer]) -> None:
        if not issubclass(tokenizer, cls.reads):
            remedy = "name another data.tokenizer" if config.data.random else "give other data as data.path"
            raise UserError(
                f"task.name is {config.task.name}, but the data holds {tokenizer.kind} tokens; "
                f"{remedy}, or use a preset such as {tokenizer.preset}"
            )

    @classmethod
    def complete(cls, config: Config, tokenizer: Tokenizer) -> Config:
        """`config` with the keys that follow from the task and its data. A run is planned with the result."""
        return config

    @property
    def uniform_loss(self) -> float:
        """The loss of a blind guess, by which the guards tell that a run has diverged."""
        return math.log(self.tokenizer.vocab_size)

    @property
    def least_context(self) -> int:
        """The shortest context that generation can be held to."""
        return 1

    def describe(self) -> str:
        """What a user should be told as a run starts, if anything."""
        return ""

    def describe_data(self, corpus: Corpus) -> list[str]:
        """What a user should be told about how the data becomes windows, a line for each part."""
        return []

    def build_model(self) -> Transformer:
        return Transformer(self.architecture)

    @abstractmethod
    def windows(self, corpus: Corpus, split: str, training: bool) -> Dataset:
        """The examples of a split: those to train on, or those that score all of it once."""

    def training_dataset(self, corpus: Corpus) -> Dataset:
        """The dataset to train on. Of a mixture, `windows` is given each source alone."""
        if not corpus.sources:
            return self.windows(corpus, "train", training=True)
        weights = {name: source.weight for name, source in corpus.sources.items() if source.weight}
        parts = {name: self.training_dataset(corpus.sources[name].corpus) for name in weights}
        for name in (name for name, part in parts.items() if not len(part)):
            raise UserError(
                f"the training part of the source {name} of data.mix is shorter than one window; "
                "add data, lower model.context, or give it the weight 0"
            )
        return MixedDataset(parts, weights)

    @abstractmethod
    def batch(self, rows: Examples, draws: KeyedRNG | None, warmup_done: float = 1.0) -> dict[str, Tensor]:
        """The model's input for some windows. `draws` is None outside training.

        `warmup_done` is the share of warm-up that has passed, for a curriculum to follow.
        """

    def step_inputs(self, micro_batches: Sequence[Batch], world: World) -> dict[str, Tensor]:
        """Inputs that depend on the whole global batch, which each micro-batch gets. A collective."""
        return {}

    def measure(self, model: Transformer, batch: Batch) -> dict[str, Tensor]:
        """Sums over these windows, which add up over batches and workers."""
        score = model(batch)
        return {"loss": score.losses.sum(), "tokens": score.counts.sum()}

    def metrics(self, totals: Mapping[str, float]) -> dict[str, float]:
        """What is reported, from the sums of `measure`. It includes `loss`, which decides what is best."""
        loss = totals["loss"] / totals["tokens"]
        return {"loss": loss, "perplexity": math.exp(min(loss, 700))}

    def trouble(self, metrics: Mapping[str, float]) -> str | None:
        """Why a validation's `val/*` metrics show a ruined model whatever its loss, if they do."""
        return None

    def sample_prompts(self, corpus: Corpus, seed: int) -> dict[str, Prompt]:
        """What a run's samples continue, by name."""
        return {}

    def generation_metrics(self, corpus: Corpus, generate: Generate) -> dict[str, float]:
        """Measures of what the model generates, by full name, for `eval` and the last step of a run."""
        return {}

    def render(self, prompt: Prompt, generated: Sequence[Token]) -> tuple[str, dict[str, bytes]]:
        """A sample as the user gets it: a text, and any files by the ending of their name."""
        return " ".join(map(str, [*prompt.tokens, *generated])), {}
