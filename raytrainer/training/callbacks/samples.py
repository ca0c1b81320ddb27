"""The samples that a run shows as it trains."""

from dataclasses import dataclass

from raytrainer.data.corpus import Corpus
from raytrainer.evaluation.loss import evaluating
from raytrainer.generation.engine import Engine
from raytrainer.generation.request import GenerationRequest
from raytrainer.generation.sampling import Sampler
from raytrainer.model.transformer import Transformer
from raytrainer.tasks import Task
from raytrainer.training.messages import Sampled
from raytrainer.training.run_dir import SAMPLES
from raytrainer.training.run_logger import RunLogger
from raytrainer.training.train_module import TrainModule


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


def write_samples(run: TrainModule, logger: RunLogger) -> None:
    step, folder = run.progress.step, run.spec.folder / SAMPLES
    try:
        with evaluating(run.model):
            samples = make_samples(run.spec.task, run.model, run.spec.corpus.heaviest, run.config.run.seed)
    except Exception as error:  # a sample is never worth the run
        logger.event("sample_failed", f"warning: sampling failed ({error}); the run goes on", step)
        return
    for sample in samples:
        files = sample.files or {".txt": sample.text.encode()}
        named = {f"step-{step:08d}-{sample.name}{ending}": content for ending, content in files.items()}
        for name, content in named.items():
            folder.write(name, content)
        logger.listener(Sampled(step, sample.name, sample.text, list(named)))
