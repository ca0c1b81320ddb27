"""Generation with no cache and no batch: the slow, plain truth that the engine is checked against."""

import torch

from raytrainer.generation.jobs import Job
from raytrainer.model.transformer import Transformer


@torch.inference_mode()
def run_uncached(model: Transformer, job: Job) -> None:
    """Reads the whole window again for each token."""
    device = next(model.parameters()).device
    while not job.finish:
        job.slide(model.arch.context)
        window = {"inputs": torch.tensor(job.tokens[job.start :])}
        window |= job.prompt.extra_inputs(job.tokens, job.start)
        hidden = model.hidden({name: part[None].to(device) for name, part in window.items()})
        job.take_logits(len(job.tokens), model.head.logits(hidden[:, -1:])[0, 0].float().cpu())
