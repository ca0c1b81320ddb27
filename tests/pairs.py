"""Made-up paired code streams, and the tasks and runs made from them."""

import numpy as np

from raytrainer import load_config
from raytrainer.audio.coarse_to_fine.pair import Codebooks, CodePair
from raytrainer.config import resolve_defaults
from raytrainer.tasks import make_task
from tests.neural_codecs import random_codec
from tests.support import TINY

PAIR = CodePair(Codebooks(2, 8), Codebooks(3, 10), ratio=2)
SHAPES = {"coarse": "2x8", "fine": "3x10", "frame_ratio": 2}
TINY_FINE = {key: value for key, value in TINY.items() if key != "model.context"} | {
    "data": SHAPES,
    "fine": {"frames": 4, "delay": 2},
    "sample.seconds": 0.4,
    "eval.prompts": 1,
}


def fine_of(coarse):
    """The one right answer: each fine codebook repeats a coarse one, plus its own number."""
    return np.repeat(coarse[:, [0, 1, 0]] + np.arange(3), 2, axis=0)


def made_up_tracks(lengths=(60, 3, 41, 50)):
    random = np.random.default_rng(0)
    coarse = {f"song-{number}": random.integers(8, size=(n, 2)) for number, n in enumerate(lengths)}
    return {name: (codes, fine_of(codes)) for name, codes in coarse.items()}


def write_folders(root, tracks=None):
    for name, streams in (tracks or made_up_tracks()).items():
        for stream, codes in zip(("coarse", "fine"), streams, strict=True):
            path = root / stream / f"{name}.npy"
            path.parent.mkdir(parents=True, exist_ok=True)
            np.save(path, codes)
    return root


def tiny_fine(data, run, values=None):
    located = {"data.path": data, "run.dir": run}
    return load_config("fine-tiny", TINY_FINE | located).with_values(values or {})


def fine_task(pair=PAIR, model=None, **keys):
    return make_task(resolve_defaults(tiny_fine(None, None, {"fine": keys, "model": model})), pair)


def nested_names():
    """The first codebook and the first three, of a Mimi with random weights."""
    folder, _ = random_codec("mimi")
    return {"coarse": f"{folder}:1", "fine": f"{folder}:3"}


def nested_of(coarse):
    """The one right answer: the coarse code, and then two that follow from it."""
    return np.concatenate([coarse, 10 + coarse, 30 - coarse], axis=1)


def nested_tracks():
    coarse = np.random.default_rng(0).integers(4, size=(3, 70, 1))
    return {f"song-{number}": (codes, nested_of(codes)) for number, codes in enumerate(coarse)}


def tiny_refine(data, run, values=None):
    own = {
        "data": nested_names() | {"path": data},
        "run.dir": run,
        "model.context": 8,
        "refine.code_width": 8,
    }
    return load_config("fine-small", TINY | own | {"sample.seconds": 0.4, "refine.strength": 1}).with_values(
        values or {}
    )
