"""What a coarse-to-fine run makes of its coarse stream, on the tracks that it held out.

    python benchmarks/coarse_to_fine.py runs/fine /usr/share/games/singularity/music --listen /tmp/fine

The loss is given with the true coarse stream, and with that of a training track. The sound is given as
`log_mel_error` against excerpts of the originals.
"""

import argparse
import time
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

import raytrainer
from raytrainer.audio.io import write_audio
from raytrainer.audio.sound import spectrogram_png
from raytrainer.audio.spectrum import log_mel_error
from raytrainer.audio.tracks import Library
from raytrainer.data.corpus import Corpus
from raytrainer.data.dataset import Dataset, Examples
from raytrainer.data.files import find_files
from raytrainer.distributed.world import World
from raytrainer.evaluation.loss import Evaluator
from raytrainer.generation.engine import Engine
from raytrainer.generation.model import Model
from raytrainer.generation.request import GenerationRequest
from raytrainer.generation.sampling import Sampler
from raytrainer.storage import Folder
from raytrainer.training.run_dir import RunState

EXCERPT_S, EXCERPTS_A_TRACK = 6, 4


@dataclass(frozen=True)
class Mismatched:
    """Held-out windows, each with the coarse codes of some window of `others`."""

    own: Dataset
    others: Dataset

    def __len__(self) -> int:
        return len(self.own)

    def read(self, indices: np.ndarray) -> Examples:
        theirs = self.others.read(indices * len(self.others) // len(self.own))
        return self.own.read(indices) | {"coarse": theirs["coarse"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("run")
    parser.add_argument("music", type=Path, help="the audio that the run's data was prepared from")
    parser.add_argument("--listen", type=Path, help="a folder for the sounds and their spectrograms")
    options = parser.parse_args()
    model = raytrainer.load(options.run)
    report_losses(model, Corpus.open(Folder.at(RunState.read(Folder.at(options.run)).data_folder)))
    report_sound(model, held_out_excerpts(model, options.music), options.listen)


def report_losses(model: Model, corpus: Corpus) -> None:
    held_out, seen = (model.task.windows(corpus, split, training=False) for split in ("val", "train"))
    evaluator = Evaluator(model.task, model.transformer, World(model.device))
    for name, windows in (("the true", held_out), ("another track's", Mismatched(held_out, seen))):
        scores = evaluator.metrics("val", windows)
        each = ", ".join(f"{loss:.3f}" for key, loss in scores.items() if "codebook" in key)
        print(f"loss with {name} coarse stream: {scores['val/loss']:.3f} (by codebook {each})")


def held_out_excerpts(model: Model, music: Path) -> list[np.ndarray]:
    rate, excerpts = model.tokenizer.coarse.codec.sample_rate, []
    for track in Library(find_files([music]), str(music)).split(model.config.data.val_fraction)["val"]:
        for part in np.array_split(np.concatenate(list(track.sound(rate))), EXCERPTS_A_TRACK):
            excerpts.append(part[max(0, len(part) - EXCERPT_S * rate) // 2 :][: EXCERPT_S * rate])
    return excerpts


def report_sound(model: Model, originals: list[np.ndarray], listen: Path | None) -> None:
    coarse, fine = model.tokenizer.coarse.codec, model.tokenizer.fine.codec
    codes, rate = [coarse.encode(sound) for sound in originals], coarse.sample_rate
    sounds = defaultdict(list)
    for original, its_codes in zip(originals, codes, strict=True):
        sounds["the true fine codes"].append(fine.decode(fine.encode(original)))
        sounds["the coarse codes alone"].append(coarse.decode(its_codes))
    sampler = Sampler.from_config(model.config.sample)
    for temperature in sorted({0, sampler.temperature, 1}):
        jobs = [
            GenerationRequest(model.task.prompt(its_codes), replace(sampler, temperature=temperature), seed)
            for seed, its_codes in enumerate(codes)
        ]
        started = time.perf_counter()
        Engine.for_requests(model.transformer, jobs).run()
        speed = sum(map(len, originals)) / rate / (time.perf_counter() - started)
        name = f"generated at temperature {temperature:g} ({speed:.1f} times real time, in one batch)"
        sounds[name] = [model.task.sound(job.prompt, job.generated).samples for job in jobs]
    print(f"log-mel error over {len(originals)} excerpts of {EXCERPT_S} s:")
    for name, made in sounds.items():
        errors = [log_mel_error(a, b[: len(a)], rate) for a, b in zip(originals, made, strict=True)]
        print(f"  {name}: {np.mean(errors):.2f} dB")
    for number, versions in enumerate(zip(originals, *sounds.values(), strict=True) if listen else ()):
        in_turn = np.concatenate(versions)
        write_audio(listen / f"excerpt-{number}.wav", in_turn, rate)
        (listen / f"excerpt-{number}.png").write_bytes(spectrogram_png(in_turn, rate))


if __name__ == "__main__":
    main()
