"""The callback that writes samples of the model in training to the run folder."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from raytrainer.data.corpus import Corpus
from raytrainer.evaluation.loss import evaluating
from raytrainer.generation.engine import Engine
from raytrainer.generation.request import GenerationRequest
from raytrainer.generation.sampling import Sampler
from raytrainer.model.transformer import Transformer
from raytrainer.tasks import Task
from raytrainer.tasks.base import Prompt, Token
from raytrainer.training.callbacks.base import Callback
from raytrainer.training.checkpoint_policy import at_multiple, is_milestone
from raytrainer.training.messages import Sampled
from raytrainer.training.run_dir import SAMPLES

if TYPE_CHECKING:
    from raytrainer.training.trainer import Trainer


class Samples(Callback):
    """Generates samples on rank 0 every `sample.every` steps, at milestones and at the end.

    At the end it also logs the task's `generation_metrics`.
    """

    def on_step(self, trainer: "Trainer", metrics: Mapping[str, float]) -> None:
        config, step = trainer.config, trainer.step
        is_due = trainer.is_finished or at_multiple(step, config.sample.every) or is_milestone(config, step)
        if is_due and config.sample.count and not trainer.has_diverged:
            with trainer.clock("sample"):
                trainer.module.parallel.on_main(lambda: self._write(trainer), trainer.channel.heartbeat)

    def _write(self, trainer: "Trainer") -> None:
        spec, step = trainer.spec, trainer.step
        try:
            with evaluating(trainer.model):
                samples = make_samples(spec.task, trainer.model, spec.corpus.heaviest, spec.config.run.seed)
                if trainer.is_finished:
                    trainer.log(
                        measure_generation(spec.task, trainer.model, spec.corpus, trainer.channel.heartbeat)
                    )
        except Exception as error:  # a sample is never worth the run
            trainer.event("sample_failed", f"warning: sampling failed ({error}); the run goes on")
            return
        for sample in samples:
            files = sample.files or {".txt": sample.text.encode()}
            named = {f"step-{step:08d}-{sample.name}{ending}": content for ending, content in files.items()}
            for name, content in named.items():
                (spec.folder / SAMPLES).write(name, content)
            trainer.channel.send(Sampled(step, sample.name, sample.text, list(named)))


@dataclass(frozen=True)
class RenderedSample:
    """One generated sample, as its task renders it."""

    name: str
    text: str
    """For text, the prompt and its continuation."""
    files: dict[str, bytes]
    """By ending, such as .wav."""


def make_samples(task: Task, model: Transformer, corpus: Corpus, seed: int) -> list[RenderedSample]:
    """Generate what `task.config.sample` asks for. It touches neither the model nor any global generator."""
    prompts = task.sample_prompts(corpus, seed)
    made = _generate(task, model, list(prompts.values()), seed, lambda: None)
    return [
        RenderedSample(name, *task.render(prompt, tokens))
        for (name, prompt), tokens in zip(prompts.items(), made, strict=True)
    ]


def measure_generation(
    task: Task, model: Transformer, corpus: Corpus, heartbeat: Callable[[], object] = lambda: None
) -> dict[str, float]:
    """The task's `generation_metrics`, with the seed of its run."""
    seed = task.config.run.seed
    return task.generation_metrics(corpus, lambda prompts: _generate(task, model, prompts, seed, heartbeat))


def _generate(
    task: Task, model: Transformer, prompts: Sequence[Prompt], seed: int, heartbeat: Callable[[], object]
) -> list[list[Token]]:
    sampler = Sampler.from_config(task.config.sample)
    requests = [GenerationRequest(prompt, sampler, (seed, number)) for number, prompt in enumerate(prompts)]
    for _ in Engine.for_requests(model, requests).steps():
        heartbeat()
    return [request.generated for request in requests]
