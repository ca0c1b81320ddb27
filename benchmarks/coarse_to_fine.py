"""What a coarse-to-fine run makes of its coarse stream, against the original sound.

    python benchmarks/coarse_to_fine.py runs/fine /usr/share/hyperrogue/music --listen /tmp/fine

It takes excerpts of the tracks that the run held out, or with --all of every track. The last column is the
Fréchet distance from the sound of the true fine codes, as `raytrainer eval` gives it.
"""

import argparse
from pathlib import Path

import numpy as np

import raytrainer
from raytrainer.audio.coarse_to_fine.base import PairedTask
from raytrainer.audio.coarse_to_fine.metrics import compare, decoded
from raytrainer.audio.coarse_to_fine.refine import RefineTask
from raytrainer.audio.io import write_audio
from raytrainer.audio.sound import spectrogram_png
from raytrainer.audio.tracks import Library, excerpts
from raytrainer.data.files import find_files
from raytrainer.generation.engine import Engine
from raytrainer.generation.model import Model
from raytrainer.generation.request import GenerationRequest
from raytrainer.generation.sampling import Sampler


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("run")
    parser.add_argument("music", type=Path)
    parser.add_argument("--all", action="store_true", help="for music that the run has not seen")
    parser.add_argument("--seconds", type=float, default=108, help="of excerpts in all")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--listen", type=Path, help="a folder for the sounds and their spectrograms")
    options = parser.parse_args()
    model = raytrainer.load(options.run)
    pair = model.tokenizer
    coarse, fine, rate = pair.coarse.codec, pair.fine.codec, pair.fine.codec.sample_rate

    sides = Library(find_files([options.music]), str(options.music)).split(model.config.data.val_fraction)
    tracks = [track.path for track in sides["val"] + sides["train"] * options.all]
    originals = list(excerpts(tracks, rate, options.seconds, target_lufs=fine.target_lufs))
    true = [fine.encode(sound) for sound in originals]
    given = (
        [codes[:, : pair.coarse.books] for codes in true]
        if pair.is_nested
        else [*map(coarse.encode, originals)]
    )

    versions = {"the true fine codes": (fine, true), "the coarse stream alone": (coarse, given)}
    for seed in range(options.seeds):
        versions[f"the run, seed {seed}"] = fine, refined(model, model.task, given, seed)
    if isinstance(model.task, RefineTask):
        strength, whole = model.config.refine.strength, model.config.with_values({"refine.strength": 1})
        versions["the run at strength 1"] = fine, refined(model, RefineTask(whole, pair), given, 0)
        unlearned = [model.task.weakened(codes, strength) for codes in shuffled(true, pair.coarse.books)]
        versions[f"shuffled codes at strength {strength:g}"] = fine, unlearned

    print(f"{len(originals)} excerpts: Fréchet, log-mel dB, SI-SDR dB, pitch class, Fréchet")
    sounds: list[list[np.ndarray]] = []
    for name, (codec, codes) in versions.items():
        sounds.append(decoded(codec, codes, rate))
        figures = (
            *compare(sounds[-1], originals, fine).values(),
            compare(sounds[-1], sounds[0], fine)["frechet_distance"],
        )
        print("{:32} {:7.1f} {:6.2f} {:6.1f} {:5.0%} {:7.1f}".format(name, *figures), flush=True)
    for number, its in enumerate(zip(originals, *sounds, strict=True) if options.listen else ()):
        in_turn = np.concatenate(its)
        write_audio(options.listen / f"excerpt-{number}.wav", in_turn, rate)
        (options.listen / f"excerpt-{number}.png").write_bytes(spectrogram_png(in_turn, rate))


def shuffled(excerpts: list[np.ndarray], kept: int) -> list[np.ndarray]:
    """What a model that had learned only how common each code is would draw."""
    codes = np.concatenate(excerpts)
    codes[:, kept:] = np.random.default_rng(0).permuted(codes[:, kept:], axis=0)
    return np.split(codes, np.cumsum([len(its) for its in excerpts[:-1]]))


def refined(model: Model, task: PairedTask, given: list[np.ndarray], seed: int) -> list[np.ndarray]:
    sampler = Sampler.from_config(model.config.sample)
    jobs = [GenerationRequest(task.prompt(codes), sampler, (seed, at)) for at, codes in enumerate(given)]
    Engine.for_requests(model.transformer, jobs).run()
    return [task.sound(job.prompt, job.generated).codes for job in jobs]


if __name__ == "__main__":
    main()
