"""Samples from the model in training, written to the run folder."""

from raytrainer.generation.samples import make_samples
from raytrainer.training.journal import RunLogger
from raytrainer.training.messages import Sampled
from raytrainer.training.run import TrainModule
from raytrainer.training.run_folder import SAMPLES
from raytrainer.training.scoring import evaluating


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
