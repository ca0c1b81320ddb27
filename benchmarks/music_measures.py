"""What the measures of music make of things that are not music, and what guidance does to a model.

    python benchmarks/music_measures.py controls RUN
    python benchmarks/music_measures.py match RUN --guidance 0 1 4
    python benchmarks/music_measures.py tags RUN --guidance 0 1 2

`controls` continues the run's held-out prompts with the real music, with its frames shuffled, with its first
frame held as a drone, with a bare click track at 120 beats a minute, with a stretch of the training data, and
with the prompt's last bars in a loop.

`match` continues them with the model, at each `match_guidance`. `looped` is the share of the new codes that
equal those of a fixed time earlier, at the time for which that share is largest.

`tags` generates from nothing with each tag. A clip counts for the tag whose real training music is nearest,
by linear discriminant analysis of the features of the Fréchet distance. Held-out music checks that judge.
"""

import argparse

import numpy as np

import raytrainer
from raytrainer.audio import metrics
from raytrainer.audio.code_space import CodeSpace
from raytrainer.audio.held_out import HeldOutMusic
from raytrainer.audio.sound import Sound
from raytrainer.data.corpus import Corpus
from raytrainer.data.mixture import open_data
from raytrainer.generation.engine import Engine
from raytrainer.generation.request import GenerationRequest
from raytrainer.generation.sampling import Sampler
from raytrainer.tasks.base import Prompt
from raytrainer.tasks.sound import SoundRequest

SECONDS = 10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["controls", "match", "tags"])
    parser.add_argument("run", help="a run of the task delayed")
    parser.add_argument("--count", type=int, default=8, help="prompts, or samples for each tag")
    parser.add_argument("--guidance", type=float, nargs="+", default=[0, 1, 2])
    args = parser.parse_args()
    model = raytrainer.load(args.run)
    corpus = open_data(model.config.data, model.tokenizer)
    if args.what == "tags":
        return steering(model, corpus, args.count, args.guidance)
    task, codec = model.task, model.tokenizer
    real = task.tracks(corpus, "val").spread(2 * codec.groups_in(SECONDS * codec.sample_rate), args.count)
    held_out = HeldOutMusic(codec, real["codes"], [task.tracks(corpus, "train")])
    show("real music", held_out.codes, held_out.measure_real())
    kinds = (
        controls(task.space, held_out)
        if args.what == "controls"
        else continuations(model, held_out, args.guidance)
    )
    for name, codes in kinds.items():
        show(name, codes, held_out.measure(codes))
    return None


def show(name: str, codes: np.ndarray, measures: dict[str, float]) -> None:
    groups = codes.shape[1] // 2
    same = [(codes[:, groups:] == codes[:, groups - lag : -lag]).mean((1, 2)) for lag in range(1, groups + 1)]
    measures = measures | {"looped": np.max(same, axis=0).mean()}
    print(f"{name:18}", *(f"{key} {value:.3f}" for key, value in measures.items()), sep="  ", flush=True)


def controls(space: CodeSpace, held_out: HeldOutMusic) -> dict[str, np.ndarray]:
    codec, (prompts, real) = held_out.codec, np.split(held_out.codes, 2, axis=1)
    count, groups, _ = real.shape
    clicks = 0.5 * (np.arange(groups * codec.group_samples) / codec.sample_rate % 0.5 < 0.002)
    kinds = {
        "shuffled frames": np.random.default_rng(0).permutation(real, axis=1),
        "drone": real[:, :1].repeat(groups, 1),
        "click track": codec.encode(clicks.astype(np.float32))[None].repeat(count, 0),
        "training data": np.resize(held_out.training[0].spread(groups, count)["codes"], real.shape),
        "prompt in a loop": looped(space, prompts),
    }
    return {name: np.concatenate([prompts, codes], 1) for name, codes in kinds.items()}


def looped(space: CodeSpace, prompts: np.ndarray) -> np.ndarray:
    """The long-term match with no model: each new frame is the one that it names."""
    codes, groups = prompts, prompts.shape[1]
    for _ in range(groups):
        codes = np.concatenate([codes, space.matches(codes, groups, last=1)[..., :-1]], 1)
    return codes[:, groups:]


def continuations(
    model: raytrainer.Model, held_out: HeldOutMusic, scales: list[float]
) -> dict[str, np.ndarray]:
    task, groups = model.task, held_out.prompt_groups
    samples, untagged = 2 * groups * held_out.codec.group_samples, np.zeros(len(task.tags))
    kinds = {}
    for scale in scales:
        steering = task.steering(untagged, {"match_guidance": scale})
        prompts = [task.prompt(codes[:groups], samples, steering) for codes in held_out.codes]
        kinds[f"match guidance {scale:g}"] = np.stack([sound.codes for sound in sounds(model, prompts)])
    return kinds


def sounds(model: raytrainer.Model, prompts: list[Prompt]) -> list[Sound]:
    """What `eval` would make of the prompts, with the same seeds."""
    sampler, seed = Sampler.from_config(model.config.sample), model.config.run.seed
    requests = [GenerationRequest(prompt, sampler, (seed, number)) for number, prompt in enumerate(prompts)]
    Engine.for_requests(model.transformer, requests).run()
    return [model.task.sound(request.prompt, request.generated) for request in requests]


def steering(model: raytrainer.Model, corpus: Corpus, count: int, scales: list[float]) -> None:
    task, codec = model.task, model.tokenizer
    groups = codec.groups_in(SECONDS * codec.sample_rate)

    def clip(codes: np.ndarray) -> metrics.Clip:
        return metrics.Clip(codec.decode(codes), codec.sample_rate, codec.group_samples)

    def real_clips(split: str, each: int) -> dict[str, list[metrics.Clip]]:
        rows = task.tracks(corpus, split).spread(groups, 64 * each)
        own = {tag: rows["codes"][has] for tag, has in zip(task.tags, rows["tags"].T, strict=True)}
        return {
            tag: list(map(clip, codes[:: max(1, len(codes) // each)][:each])) for tag, codes in own.items()
        }

    real = real_clips("train", 2 * count)
    textures = [np.concatenate([one.texture for one in own]) for own in real.values()]
    means = np.array([texture.mean(0) for texture in textures])
    precision = np.linalg.inv(np.mean([np.cov(texture.T) for texture in textures], axis=0))

    def judge(name: str, clips: list[metrics.Clip]) -> None:
        offsets = [means - one.texture.mean(0) for one in clips]
        votes = [task.tags[(apart @ precision * apart).sum(1).argmin()] for apart in offsets]
        parts = [
            f"{tag}: {votes.count(tag)} of {len(clips)}, distance {metrics.texture_distance(clips, own):.0f}"
            for tag, own in real.items()
        ]
        beat, dead = np.mean([(one.rhythm.max(), one.dead_share) for one in clips], axis=0)
        print(name, *parts, f"beat {beat:.2f}", f"silent or frozen {dead:.1%}", sep="; ", flush=True)

    for tag, clips in real_clips("val", count).items():
        if clips:
            judge(f"held-out {tag}", clips)
    for scale in scales:
        for tag in task.tags if scale else task.tags[:1]:  # guidance 0 ignores the tag
            prompt = task.sound_prompt(SoundRequest(seconds=SECONDS, tags=tag, scales={"guidance": scale}))
            made = [clip(sound.codes) for sound in sounds(model, [prompt] * count)]
            judge(f"guidance {scale:g}, {tag if scale else 'no tag'}", made)


if __name__ == "__main__":
    main()
