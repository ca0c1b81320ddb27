"""The preset `music` on windows of 6483 tokens: the memory of a real step, and what the cache saves.

    python benchmarks/music_full_size.py step
    python benchmarks/music_full_size.py cache

`step` trains for one step on made-up .npy shards in SNAC's 44 kHz layout, one window at a time.
`cache` generates a chunk of 2161 tokens from nothing. Recomputing the prefix for all of them is far too
slow on a CPU, so that is timed at evenly spaced positions, each standing for those around it.
"""

import argparse
import resource
import sys
import tempfile
import time
from pathlib import Path

import torch
from music_head import prepare_made_up_music

import raytrainer
from raytrainer.audio.codecs.named import SNAC_44KHZ, PublishedSnac
from raytrainer.audio.music import MusicPrompt, MusicTask
from raytrainer.generation.engine import Engine, run_uncached
from raytrainer.generation.request import GenerationRequest
from raytrainer.generation.sampling import Sampler

_TIMED_POSITIONS = 8


def step(folder: Path) -> None:
    values = {"train.steps": 1, "train.batch_size": 1, "sample.count": 0, "run.workers": 0}
    located = {"data.path": prepare_made_up_music(folder), "run.dir": folder / "run"}
    raytrainer.train(raytrainer.load_config("music", values | located))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"peak memory {peak / 1e9:.1f} GB")
    if torch.cuda.is_available():
        print(f"peak GPU memory {torch.cuda.max_memory_allocated() / 1e9:.1f} GB")


def cache() -> None:
    task = MusicTask(raytrainer.load_config("music"), PublishedSnac(SNAC_44KHZ))
    model, layout = task.build_model().requires_grad_(False).eval(), task.layout
    model.initialize(0)
    count = layout.chunk_tokens

    def job_after(tokens: list[int], new: int) -> GenerationRequest:
        return GenerationRequest(MusicPrompt(tokens, new, layout=layout, samples=0), Sampler(), seed=0)

    job, started = job_after([layout.separator], count), time.perf_counter()
    Engine.for_requests(model, [job]).run()
    cached_s, started = time.perf_counter() - started, time.perf_counter()
    for part in range(_TIMED_POSITIONS):
        run_uncached(model, job_after(job.tokens[: round((part + 0.5) * count / _TIMED_POSITIONS)], 1))
    uncached_s = (time.perf_counter() - started) * count / _TIMED_POSITIONS
    print(f"{count} tokens: cached {cached_s:.1f} s, recomputed about {uncached_s:.0f} s")
    print(f"the cache is {uncached_s / cached_s:.0f} times faster")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["step", "cache"])
    if parser.parse_args().what == "cache":
        cache()
    else:
        with tempfile.TemporaryDirectory() as folder:
            step(Path(folder))


if __name__ == "__main__":
    main()
