"""nanoGPT's published CPU recipe as a plain PyTorch loop. It shares no code with raytrainer.

Prints its training seconds and its loss on the last tenth of the text, as JSON.
"""

import argparse
import json
import math
import time
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

LAYERS, HEADS, WIDTH, CONTEXT, BATCH = 4, 4, 128, 64, 12
PEAK_LR, LAST_LR, WARMUP = 1e-3, 1e-4, 100


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH, bias=False) for _ in range(2))
        self.qkv, self.attention_out = (
            nn.Linear(WIDTH, 3 * WIDTH, bias=False),
            nn.Linear(WIDTH, WIDTH, bias=False),
        )
        self.up, self.mlp_out = (
            nn.Linear(WIDTH, 4 * WIDTH, bias=False),
            nn.Linear(4 * WIDTH, WIDTH, bias=False),
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (
            part.unflatten(2, (HEADS, -1)).transpose(1, 2) for part in self.qkv(self.norms[0](x)).chunk(3, 2)
        )
        x = x + self.attention_out(
            F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        )
        return x + self.mlp_out(F.gelu(self.up(self.norms[1](x))))


class Baseline(nn.Module):
    def __init__(self, vocabulary: int) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(vocabulary, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.layers = nn.Sequential(*(Layer() for _ in range(LAYERS)), nn.LayerNorm(WIDTH, bias=False))
        for name, parameter in self.named_parameters():
            if parameter.ndim == 2:
                nn.init.normal_(parameter, std=0.02 / math.sqrt(2 * LAYERS) if "_out" in name else 0.02)

    def forward(self, windows: Tensor) -> Tensor:
        inputs, targets = windows[:, :-1], windows[:, 1:]
        hidden = self.layers(self.tokens(inputs) + self.places.weight[: inputs.shape[1]])
        return F.cross_entropy(F.linear(hidden, self.tokens.weight).flatten(0, 1), targets.flatten())


def learning_rate(step: int, steps: int) -> float:
    if step < WARMUP:
        return PEAK_LR * (step + 1) / (WARMUP + 1)
    return LAST_LR + (PEAK_LR - LAST_LR) * (1 + math.cos(math.pi * (step - WARMUP) / (steps - WARMUP))) / 2


def train(model: Baseline, tokens: Tensor, steps: int) -> Iterator[int]:
    groups = [
        {
            "params": [parameter for parameter in model.parameters() if parameter.ndim == ndim],
            "weight_decay": decay,
        }
        for ndim, decay in ((2, 0.1), (1, 0.0))
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99))
    windows = tokens.unfold(0, CONTEXT + 1, 1)
    for step in range(steps):
        for group in optimizer.param_groups:
            group["lr"] = learning_rate(step, steps)
        model(windows[torch.randint(len(windows), (BATCH,))]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        yield step


@torch.no_grad()
def held_out_loss(model: Baseline, tokens: Tensor) -> float:
    whole = tokens.unfold(0, CONTEXT + 1, CONTEXT)
    batches = [*whole.split(64), tokens[None, len(whole) * CONTEXT :]]
    total = sum(model(batch).item() * batch[:, 1:].numel() for batch in batches if batch.shape[1] > 1)
    return total / (len(tokens) - 1)


def start(file: Path, seed: int) -> tuple[Baseline, Tensor, Tensor]:
    """A new model, its training tokens, and those held out."""
    torch.manual_seed(seed)
    text = file.read_text()
    ids = {character: index for index, character in enumerate(sorted(set(text)))}
    tokens, cut = torch.tensor([ids[character] for character in text]), int(0.9 * len(text))
    return Baseline(len(ids)), tokens[:cut], tokens[cut:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    model, seen, held_out = start(args.text, args.seed)
    steps, began = train(model, seen, args.steps), time.perf_counter()
    list(steps)
    print(json.dumps({"seconds": time.perf_counter() - began, "loss": held_out_loss(model, held_out)}))


if __name__ == "__main__":
    main()
