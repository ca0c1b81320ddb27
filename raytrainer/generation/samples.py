"""The samples that a run shows as it trains."""

from dataclasses import dataclass

from raytrainer.data.corpus import Corpus
from raytrainer.generation.engine import Engine
from raytrainer.generation.jobs import GenerationRequest
from raytrainer.generation.sampling import Sampler
from raytrainer.model.transformer import Transformer
from raytrainer.tasks import Task


@dataclass(frozen=True)
class RenderedSample:
    name: str
    text: str
    """For text, the prompt and its continuation."""
    files: dict[str, bytes]
    """By ending, such as .wav."""


def make_samples(task: Task, model: Transformer, corpus: Corpus, seed: int) -> list[RenderedSample]:
    """Follows `task.config.sample`. Touches neither the model nor any global random generator."""
    sampler = Sampler.from_config(task.config.sample)
    prompts = task.sample_prompts(corpus, seed).items()
    requests = {
        name: GenerationRequest(prompt, sampler, (seed, number))
        for number, (name, prompt) in enumerate(prompts)
    }
    Engine.for_requests(model, list(requests.values())).run()
    return [
        RenderedSample(name, *task.render(request.prompt, request.generated))
        for name, request in requests.items()
    ]
