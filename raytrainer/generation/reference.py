"""Generation with no cache and no batch: the slow, plain truth that the engine is checked against."""

import torch

from raytrainer.generation.jobs import GenerationRequest
from raytrainer.model.transformer import Transformer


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
