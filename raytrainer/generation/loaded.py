"""A stored model, ready to generate: what `raytrainer.load` returns."""

import os
from collections.abc import Iterator, Sequence
from typing import Any

from raytrainer.errors import UserError
from raytrainer.generation.devices import choose_device
from raytrainer.generation.engine import Engine
from raytrainer.generation.sampling import Sampler
from raytrainer.generation.text import TextJob
from raytrainer.model.sources import read_model
from raytrainer.model.stored import StoredModel
from raytrainer.tasks import make_task
from raytrainer.tasks.text import TextTask


class Model:
    def __init__(self, stored: StoredModel, device: str = "auto") -> None:
        self.config, self.tokenizer, self.step = stored.config, stored.tokenizer, stored.step
        self.device = choose_device(device)
        self.task = make_task(stored.config, stored.tokenizer)
        self.transformer = self.task.build_model().requires_grad_(False).eval()
        self.transformer.load_weights(stored.weights)
        self.transformer.to(self.device)

    @property
    def text_task(self) -> TextTask:
        if not isinstance(self.task, TextTask):
            raise UserError(f"this model's task is {self.config.task.name}, so it does not write text")
        return self.task

    def generate(self, prompt: str = "", **options: Any) -> str:
        """The continuation of `prompt`. An empty one starts a new document.

        The options are `seed`, `stop` (a string or several), and the `sample` keys `max_tokens`,
        `temperature`, `top_k`, `top_k_start`, `top_k_tokens`, `top_p` and `min_p`, whose defaults
        are those that the model was trained with.
        """
        return "".join(self.stream(prompt, **options))

    def stream(self, prompt: str = "", **options: Any) -> Iterator[str]:
        """As `generate`, piece by piece as it is written."""
        job = self._text_job(prompt, **options)
        return (text for _ in Engine.for_jobs(self.transformer, [job]).steps() if (text := job.take_text()))

    def generate_many(self, prompts: Sequence[str], **options: Any) -> list[str]:
        """What `generate` gives for each prompt, computed in shared batches."""
        jobs = [self._text_job(prompt, **options) for prompt in prompts]
        Engine.for_jobs(self.transformer, jobs).run()
        return [job.text for job in jobs]

    def _text_job(
        self, prompt: str, seed: int | None = None, stop: str | Sequence[str] | None = None, **keys: Any
    ) -> TextJob:
        given = {key: value for key, value in keys.items() if value is not None}
        if "top_k" in given:
            given.setdefault("top_k_start", None)  # a stored schedule would override the user's top-k
        sample = self.config.with_values({"sample": given}).sample
        stops = [stop] if isinstance(stop, str) else list(stop or ())
        if "" in stops:
            raise UserError("a stop string cannot be empty; leave it out")
        if seed is not None and seed < 0:
            raise UserError(f"the seed must be 0 or more, not {seed}")
        task = self.text_task
        try:
            ids = task.tokenizer.encode(prompt.encode().decode()).tolist()
        except UnicodeError:
            raise UserError("the prompt is not valid UTF-8; convert it first") from None
        return TextJob(
            task.tokenizer, task.prompt(ids, sample.max_tokens), Sampler.from_config(sample), seed, stops
        )


def load(model: str | os.PathLike[str], device: str = "auto") -> Model:
    """`model` is a run folder (its best checkpoint), a checkpoint or an export."""
    return Model(read_model(model), device)
