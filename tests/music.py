"""Made-up music, and the data and models made from it."""

import functools
import tempfile
from pathlib import Path

import numpy as np

from raytrainer import load_config, prepare
from raytrainer.audio.io import write_audio
from raytrainer.tokenizers.codec import CodecLayout
from tests.support import TINY

FOUR_LEVELS = CodecLayout((1, 2, 4, 8), 4096)
CHUNK = 1 + 4 * 7
"""The tokens of a chunk in `tiny_music`."""

_HOME = tempfile.TemporaryDirectory(prefix="raytrainer-music-")


def melody(seconds, rate=24_000, seed=0):
    """Seeded notes with overtones, over faint noise."""
    random = np.random.default_rng(seed)
    time = np.arange(int(seconds * rate)) / rate
    notes = 220 * 2 ** (random.choice([0, 3, 5, 7, 10], int(seconds * 2) + 1) / 12)
    phase = 2 * np.pi * np.cumsum(notes[(time * 2).astype(int)]) / rate
    sound = sum(0.2 / overtone * np.sin(overtone * phase) for overtone in (1, 2, 3))
    return (sound + random.normal(0, 0.002, len(time))).astype(np.float32)


def write_song(path, seconds=3, rate=24_000, seed=0):
    write_audio(path, melody(seconds, rate, seed), rate)
    return path


def write_media(path, sound, encoder, rate=24_000, **tags):
    """A file of any format that FFmpeg writes, by its name."""
    import av

    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as container:
        container.metadata.update(tags)
        stream = container.add_stream(encoder, rate, layout="mono")
        stream.bit_rate = 64_000
        frame = av.AudioFrame.from_ndarray(sound[None], format="flt", layout="mono")
        frame.sample_rate, frame.pts = rate, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return path


def random_codes(layout, groups, seed=0):
    return np.random.default_rng(seed).integers(layout.codebook_size, size=(groups, layout.group_tokens))


@functools.cache
def songs():
    """A folder of three, which tests must leave as it is."""
    for seed in range(3):
        write_song(Path(_HOME.name) / "songs" / f"song-{seed}.flac", 3 + seed / 3, seed=seed)
    return Path(_HOME.name) / "songs"


@functools.cache
def prepared_songs():
    return prepare(songs(), Path(_HOME.name) / "data", workers=0)


def tiny_music(run, values=None):
    sizes = {"model.context": 3 * CHUNK, "train.steps": 3, "train.batch_size": 4, "sample.seconds": 0.3}
    located = {"data.path": str(prepared_songs().folder), "run.dir": str(run)}
    return load_config("music-tiny", TINY | sizes | located).with_values(values or {})


@functools.cache
def music_run():
    """The folder of a model that has barely trained."""
    from raytrainer import train

    return Path(train(tiny_music(Path(_HOME.name) / "run", {"sample.count": 1})).dir)


def tiny_delayed(run, values=None):
    sizes = {"model.context": 32, "train.steps": 3, "train.batch_size": 4, "sample.seconds": 0.3}
    located = {"data.path": str(prepared_songs().folder), "data.tokenizer": None, "run.dir": str(run)}
    return load_config("music-small", TINY | sizes | located | {"delayed.code_width": 8}).with_values(
        values or {}
    )


@functools.cache
def tagged_run():
    """The folder of a delayed model that has barely trained, and whose tags do something."""
    from raytrainer import train

    keys = {"music.tags": ["<b>rock</b>", "slow jazz"], "model.style": "classic", "model.tied": False}
    return Path(train(tiny_delayed(Path(_HOME.name) / "tagged", keys | {"sample.count": 1})).dir)
