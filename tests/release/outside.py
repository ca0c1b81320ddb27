"""A user's package, written against release 0.1.0. It overrides every method that the manual offered.

Each override changes the losses or the samples, so one that is no longer called fails a test.
The imports are the release's on purpose: do not bring them up to date.
"""

from dataclasses import dataclass

import numpy as np
import torch
from my_package import MyCodec
from raytrainer.model.ends import TokenHead
from raytrainer.model.layers import Linear, Table
from raytrainer.model.rows import fill
from raytrainer.tasks.prompts import Prompt
from raytrainer.tokenizers.audio.sound import Sound

import raytrainer
from raytrainer.model.transformer import Transformer
from raytrainer.tasks.sound import SoundTask
from raytrainer.tasks.text import TextTask


class LoudnessCodec(MyCodec):
    """The manual's codec with its blanks filled in: the peak of each half of a group."""

    gains_from_gpu = True

    def __init__(self, steps=0):
        self.steps, self.device = steps, None

    @classmethod
    def for_recordings(cls, clips):
        return cls(steps=100 if any(len(clip) for clip in clips(cls.sample_rate)) else 0)

    def to(self, device):
        self.device = device
        return self

    def code_vectors(self):
        angles = np.arange(2 * 1024).reshape(2, 1024, 1) * [0.01, 0.03, 0.07, 0.2]
        return np.sin(angles).astype(np.float32)

    def encode_piece(self, sound):
        return np.rint(np.abs(sound).reshape(-1, 2, 160).max(-1) * self.steps).astype(np.int32)

    def decode_piece(self, codes, seed, lead):
        return np.repeat(codes.ravel() / self.steps, 160).astype(np.float32)

    def files(self):
        return {"steps.txt": str(self.steps).encode()}

    @classmethod
    def from_files(cls, files):
        return cls(int(files["steps.txt"]))


class OverlappingWindows:
    block = 4

    def __init__(self, stream, context, hop):
        self.stream, self.context, self.hop = stream, context, hop

    def __len__(self):
        return (len(self.stream) - self.context - 1) // self.hop

    def read(self, indices):
        return {"tokens": self.stream.read(indices * self.hop, self.context + 1)}


class BigramEmbedding(torch.nn.Module):
    def __init__(self, arch):
        super().__init__()
        self.ids = Table(arch.vocab_size, arch.width)
        self.before = Linear(arch.width, arch.width, bias=False)

    def forward(self, inputs, cache):
        vectors = self.ids(inputs)
        return vectors + self.before(cache.earlier("bigram", vectors, 1)[0])


class SharpHead(TokenHead):
    def logits(self, hidden):
        return 4 * super().logits(hidden)


class TiltedTransformer(Transformer):
    def __init__(self, arch):
        super().__init__(arch, embed=BigramEmbedding(arch), head=SharpHead(arch))
        self.tilt = torch.nn.Parameter(torch.zeros(arch.width))

    def initialize(self, seed):
        super().initialize(seed)
        fill(self.tilt, torch.linspace(-1, 1, self.arch.width))

    def condition(self, extras):
        return {"strength": -extras["strength"]}

    def residual(self, batch, cache=None):
        return super().residual(batch, cache) + batch["strength"].reshape(-1, 1, 1) * self.tilt

    def gauges(self):
        return {"model/tilt": self.tilt.abs().mean().item()}


@dataclass(frozen=True)
class StammeringPrompt(Prompt):
    def restrict(self, logits, index):
        return logits.masked_fill(torch.arange(len(logits)) % 2 == index % 2, -torch.inf)

    def follow(self, tokens, drawn):
        return [drawn, drawn] if len(tokens) % 5 == 0 else [drawn]

    def window_start(self, tokens, context):
        return len(tokens) - 2

    def extra_inputs(self, tokens, start):
        return {"strength": torch.tensor([1.0 + start % 7])}


class Tilted(TextTask):
    @classmethod
    def complete(cls, config, tokenizer):
        return config.with_values({"model.context": config.task.options["context"]})

    def build_model(self):
        return TiltedTransformer(self.architecture)

    def windows(self, corpus, split, training):
        return OverlappingWindows(corpus.stream(split), self.config.model.context, 3 if training else 11)

    def batch(self, rows, draws, warmup_done=1.0):
        count = len(rows["tokens"])
        strength = np.ones((count, 1)) if draws is None else warmup_done * draws.uniform("strength", 1)
        return {**super().batch(rows, draws), "strength": torch.tensor(strength, dtype=torch.float32)}

    def measure(self, model, batch):
        return {**super().measure(model, batch), "windows": torch.tensor(len(batch["inputs"]))}

    def metrics(self, totals):
        return {**super().metrics(totals), "window_loss": totals["loss"] / totals["windows"]}

    def sample_prompts(self, corpus, seed):
        return {"stammer": StammeringPrompt([1, 2, 3], 60)}

    def render(self, prompt, generated):
        return "see the file", {".ids": " ".join(map(str, generated)).encode()}


class Bare(raytrainer.Task):
    """A task of only the two methods that have no default."""

    def windows(self, corpus, split, training):
        return OverlappingWindows(corpus.stream(split), self.architecture.context, 5)

    def batch(self, rows, draws, warmup_done=1.0):
        tokens = torch.tensor(rows["tokens"], dtype=torch.int64)
        return {"inputs": tokens[:, :-1], "targets": tokens[:, 1:].contiguous()}


class Hum(Bare, SoundTask):
    @property
    def output_codec(self):
        return self.tokenizer

    def sound_prompt(self, request):
        return Prompt([0], request.max_tokens or round(150 * request.seconds))

    def sound(self, prompt, generated):
        return Sound(np.reshape(generated, (-1, 2)) % 100, self.tokenizer)
