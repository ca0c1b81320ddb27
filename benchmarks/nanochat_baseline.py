"""Trains nanochat's own model with its own optimizer on prepared tokens, and prints the held-out loss.

    python benchmarks/nanochat_baseline.py CHECKOUT DATA [--rate 1.2] [--steps 400] [--state FILE]

CHECKOUT is a copy of karpathy/nanochat, whose training script reads only its own data. The rates and
schedules here are that script's defaults, and --rate stands for its correction by the batch size.
"""

import argparse
import dataclasses
import json
import math
import os
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from raytrainer.data.corpus import Corpus
from raytrainer.storage import Folder

RATES = {"unembedding_lr": 0.008, "embedding_lr": 0.3, "matrix_lr": 0.02, "scalar_lr": 0.5}
WEIGHT_DECAY, WARMUP_STEPS, WARMDOWN_SHARE, FINAL_RATE = 0.28, 40, 0.65, 0.05
MOMENTUM_STEPS, MOMENTA = 400, (0.85, 0.97, 0.90)
STEPS_A_SAVE = 20


@dataclass(frozen=True)
class Recipe:
    """One run of nanochat."""

    layers: int = 3
    width: int = 192
    context: int = 128
    batch: int = 16
    steps: int = 400
    rate: float = 1.2
    seed: int = 0
    precision: str = "float32"

    @property
    def heads(self) -> int:
        return max(1, self.width // 64)


class Baseline:
    """nanochat in training. A process can hold only compiled ones or only eager ones."""

    def __init__(self, checkout: Path, data: Path, recipe: Recipe, compiled: bool) -> None:
        if not compiled:  # its optimizer compiles itself on import
            os.environ["TORCHDYNAMO_DISABLE"] = "1"
        os.environ["NANOCHAT_DTYPE"] = recipe.precision
        sys.path.insert(0, str(checkout))
        import torch
        from nanochat.gpt import GPT, GPTConfig

        self.recipe, self.taken, corpus = recipe, 0, Corpus.open(Folder.at(data))
        self.windows = {}
        for split in ("train", "val"):
            stream = corpus.stream(split)
            starts = np.arange(0, len(stream) - recipe.context, recipe.context)
            self.windows[split] = torch.tensor(stream.read(starts, recipe.context + 1)).long()
        torch.manual_seed(recipe.seed)
        shape = {"n_layer": recipe.layers, "n_embd": recipe.width, "sequence_len": recipe.context}
        shape |= {"n_head": recipe.heads, "n_kv_head": recipe.heads}
        self.model = GPT(GPTConfig(vocab_size=corpus.tokenizer().vocab_size, window_pattern="L", **shape))
        self.model.init_weights()
        self.optimizer = self.model.setup_optimizer(**{name: lr * recipe.rate for name, lr in RATES.items()})
        self._forward = torch.compile(self.model, dynamic=False) if compiled else self.model
        self._order = torch.randperm(len(self.windows["train"]))

    def step(self) -> None:
        recipe, step = self.recipe, self.taken
        warmdown = [recipe.steps - round(WARMDOWN_SHARE * recipe.steps), recipe.steps]
        warmed = min(1, (step + 1) / WARMUP_STEPS)
        share = warmed if warmed < 1 else np.interp(step, warmdown, [1, FINAL_RATE])
        ramp = ([0, MOMENTUM_STEPS], MOMENTA[:2]) if step < MOMENTUM_STEPS else (warmdown, MOMENTA[1:])
        decay = WEIGHT_DECAY * recipe.rate * math.cos(math.pi / 2 * step / recipe.steps) ** 2
        for group in self.optimizer.param_groups:
            group["lr"] = float(share) * group["initial_lr"]
            if group["kind"] == "muon":
                group.update(momentum=float(np.interp(step, *ramp)), weight_decay=decay)
        places = np.arange(step * recipe.batch, (step + 1) * recipe.batch) % len(self._order)
        rows = self.windows["train"][self._order[places]]
        self._forward(rows[:, :-1].contiguous(), rows[:, 1:].contiguous()).backward()
        self.optimizer.step()
        self.model.zero_grad()
        self.taken += 1

    def held_out_loss(self) -> float:
        self.model.requires_grad_(False)
        total = sum(
            len(rows) * self.model(rows[:, :-1].contiguous(), rows[:, 1:].contiguous()).item()
            for rows in self.windows["val"].split(self.recipe.batch)
        )
        return total / len(self.windows["val"])


def main() -> None:
    import torch

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("data", type=Path, help="a folder from raytrainer prepare")
    for field in dataclasses.fields(Recipe):
        parser.add_argument(f"--{field.name}", type=field.type, default=field.default)
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--state", type=Path, help="keeps the run, so that a repeat goes on or is answered")
    args = parser.parse_args()
    recipe = Recipe(**{field.name: getattr(args, field.name) for field in dataclasses.fields(Recipe)})
    state = torch.load(args.state) if args.state and args.state.exists() else {}

    def save(**values: object) -> None:
        if args.state:
            torch.save(values, partial := args.state.with_suffix(".part"))
            partial.replace(args.state)

    if "loss" not in state:
        run, seconds = Baseline(args.checkout, args.data, recipe, args.compile), state.get("seconds", 0.0)
        if state:
            run.taken = state["taken"]
            run.model.load_state_dict(state["model"])
            run.optimizer.load_state_dict(state["optimizer"])
        while run.taken < recipe.steps:
            began = time.perf_counter()
            run.step()
            seconds += time.perf_counter() - began
            if run.taken % STEPS_A_SAVE == 0:
                tensors = {"model": run.model.state_dict(), "optimizer": run.optimizer.state_dict()}
                save(taken=run.taken, seconds=seconds, **tensors)
        state = {"loss": run.held_out_loss(), "seconds": seconds}
        save(**state)
    print(json.dumps(state))


if __name__ == "__main__":
    main()
