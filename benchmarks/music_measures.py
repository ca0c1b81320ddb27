"""What the measures of music make of things that are not music, and whether tags steer a model.

    python benchmarks/music_measures.py controls RUN
    python benchmarks/music_measures.py tags RUN

`controls` continues the run's held-out prompts with the real music, with its frames shuffled, with its first
frame held as a drone, with a bare click track at 120 beats a minute, and with a stretch of the training data.

`tags` generates from nothing with each tag. A sample counts for the tag whose real training music is nearest,
by linear discriminant analysis of the features of the Fréchet distance.
"""

import argparse

import numpy as np

import raytrainer
from raytrainer.audio import metrics
from raytrainer.audio.continuation import ContinuationTask
from raytrainer.data.corpus import Corpus
from raytrainer.data.mixture import open_data

SECONDS = 10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["controls", "tags"])
    parser.add_argument("run")
    parser.add_argument("--count", type=int, default=8, help="prompts, or samples for each tag")
    parser.add_argument("--guidance", type=float, nargs="+", default=[0, 1, 2])
    args = parser.parse_args()
    model = raytrainer.load(args.run)
    corpus = open_data(model.config.data, model.tokenizer)
    if args.what == "controls":
        controls(model.task, corpus, args.count)
    else:
        steering(model, corpus, args.count, args.guidance)


def clip(task: ContinuationTask, sound: np.ndarray) -> metrics.Clip:
    return metrics.Clip(sound.astype(np.float32), task.tokenizer.sample_rate, task.tokenizer.group_samples)


def controls(task: ContinuationTask, corpus: Corpus, count: int) -> None:
    codec, random = task.tokenizer, np.random.default_rng(0)
    groups = codec.groups_in(SECONDS * codec.sample_rate)
    real, size = task.tracks(corpus, "val").spread(2 * groups, count)["codes"], groups * codec.group_samples
    training = task.tracks(corpus, "train")
    whole = [codec.decode(codes) for codes in real]
    given, true = ([clip(task, sound[part]) for sound in whole] for part in (np.s_[:size], np.s_[size:]))
    clicks = 0.5 * (np.arange(size) / codec.sample_rate % 0.5 < 0.002)
    kinds = {
        "real music": real[:, groups:],
        "shuffled frames": random.permutation(real[:, groups:], axis=1),
        "drone": real[:, groups : groups + 1].repeat(groups, 1),
        "click track": [codec.encode(clicks.astype(np.float32))] * len(real),
        "training data": training.spread(groups, len(real))["codes"],
    }
    for name, continuations in kinds.items():
        clips = true if name == "real music" else [clip(task, codec.decode(codes)) for codes in continuations]
        row = metrics.continuation_measures(given, clips)
        row["frechet_distance"] = metrics.texture_distance(given if clips is true else clips, true)
        sources = (codes[:, 0] for codes in training.scan(groups))
        copied = metrics.longest_copies([codes[:, 0] for codes in continuations], sources)
        row["copied_s"] = copied.max() / codec.groups_per_second
        print(f"{name:16}", *(f"{key} {value:.2f}" for key, value in row.items()), sep="  ", flush=True)


def steering(model: raytrainer.Model, corpus: Corpus, count: int, scales: list[float]) -> None:
    task, codec = model.task, model.tokenizer
    rows = task.tracks(corpus, "train").spread(
        codec.groups_in(SECONDS * codec.sample_rate), 16 * len(task.tags)
    )
    clips = [clip(task, codec.decode(codes)) for codes in rows["codes"]]
    real = {
        tag: [one for one, has in zip(clips, marks, strict=True) if has]
        for tag, marks in zip(task.tags, rows["tags"].T, strict=True)
    }
    textures = [np.concatenate([one.texture for one in own]) for own in real.values()]
    means = np.array([texture.mean(0) for texture in textures])
    precision = np.linalg.inv(np.mean([np.cov(texture.T) for texture in textures], axis=0))

    def nearest(sample: metrics.Clip) -> str:
        apart = means - sample.texture.mean(0)
        return task.tags[(apart @ precision * apart).sum(1).argmin()]

    for scale in scales:
        for tag in task.tags if scale else task.tags[:1]:  # guidance 0 ignores the tag
            options = {"seconds": SECONDS, "tags": [tag], "guidance": scale}
            made = [clip(task, model.generate_sound(seed=seed, **options).samples) for seed in range(count)]
            votes = [nearest(sample) for sample in made]
            apart = {other: metrics.texture_distance(made, own) for other, own in real.items()}
            parts = [
                f"{other}: {votes.count(other)} of {count}, distance {apart[other]:.0f}" for other in real
            ]
            beat = np.mean([sample.rhythm.max() for sample in made])
            print(
                f"guidance {scale:g}, {tag if scale else 'no tag'}",
                *parts,
                f"beat {beat:.2f}",
                sep="; ",
                flush=True,
            )


if __name__ == "__main__":
    main()
