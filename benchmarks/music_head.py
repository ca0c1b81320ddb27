"""What the level-restricted head and the last-chunk objective save in a step of the preset `music`.

    python benchmarks/music_head.py [KEY=VALUE ...]

A step is one window of 6483 made-up tokens in SNAC's 44 kHz layout. KEY=VALUE changes the preset.
"""

import argparse
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from turns import Step, ratio, start_run, take_turns

import raytrainer
from raytrainer.audio.codecs.named import SNAC_44KHZ, PublishedSnac

_LAST_CHUNK = {"music.curriculum": True, "music.last_chunk_share": 1}
VARIANTS = {
    "full softmax, every chunk": {},
    "level softmax": {"music.softmax": "level"},
    "level softmax, last chunk": {"music.softmax": "level", **_LAST_CHUNK},
}


def prepare_made_up_music(folder: Path) -> Path:
    layout = PublishedSnac(SNAC_44KHZ).layout
    codes = np.random.default_rng(0).integers(layout.codebook_size, size=(3 * 144, layout.group_tokens))
    (folder / "shards").mkdir()
    for split in ("train", "val"):
        np.save(folder / "shards" / f"{split}.npy", layout.flatten(codes).astype(np.int16))
    raytrainer.prepare(folder / "shards", folder / "data", tokenizer=SNAC_44KHZ, workers=0)
    return folder / "data"


def music_step(values: Mapping[str, Any], folder: Path) -> Step:
    return start_run("music", values, folder)[1].__next__


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("keys", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        values = {"train.steps": 1000, "train.batch_size": 1, "schedule.warmup_steps": 0}
        values |= {"data.path": prepare_made_up_music(Path(scratch))}
        values |= dict(pair.split("=", 1) for pair in args.keys)
        recipes = {name: (music_step, values | keys, Path(scratch)) for name, keys in VARIANTS.items()}
        timings = take_turns(recipes, args.threads, args.rounds)
    plain = next(iter(timings.values()))
    print("| | seconds a step | times faster | peak memory, MB |\n|---|---|---|---|")
    for name, timing in timings.items():
        gain = ratio(plain.seconds, timing.seconds)
        print(f"| {name} | {timing.median:.1f} | {gain} | {timing.peak_bytes / 1e6:.0f} |")


if __name__ == "__main__":
    main()
