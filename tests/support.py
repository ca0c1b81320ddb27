import json
import os
import random
import socket
import sys
import time

import pytest

from raytrainer.model.io import StoredModel
from raytrainer.storage import Folder
from raytrainer.storage.checkpoints import committed

COMMAND = [sys.executable, "-m", "raytrainer"]
TINY = {
    "run.workers": 0,
    "run.threads": 1,
    "model.layers": 1,
    "model.width": 32,
    "model.heads": 2,
    "model.context": 16,
    "train.steps": 10,
    "train.batch_size": 6,
    "log.every": 1,
    "eval.windows": 24,
    "sample.count": 0,
    "sample.max_tokens": 16,
}


def unavailable(reason):
    """Skip a test whose model or program is missing. CI installs them all, so there it fails."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def flags(values):
    return [word for key, value in values.items() for word in (f"--{key}", str(value))]


def made_up_text(size, seed=0):
    draw = random.Random(seed)
    parts = (
        ["The cat", "A dog", "My friend", "The old king", "Every child"],
        ["sees", "likes", "follows", "remembers", "paints"],
        ["the moon", "a red boat", "the river", "some bread", "a café"],
    )
    return "".join(" ".join(map(draw.choice, parts)) + ".\n" for _ in range(size // 20 + 1))[:size]


def json_lines(run, name="metrics.jsonl"):
    """The whole lines of a file that a live run may be writing."""
    folder = Folder.at(run)
    return [json.loads(line) for line in folder.read(name).split(b"\n")[:-1]] if folder.has(name) else []


def series(run, key="train/loss"):
    return [line[key] for line in json_lines(run) if key in line]


def events(run, kind):
    return [event for event in json_lines(run, "events.jsonl") if event["kind"] == kind]


def last_weights(run):
    folder, _ = next(committed(Folder.at(run)))
    return StoredModel.read(folder).weights


def assert_same_run(one, other):
    """Bit for bit: every step's losses, and the last weights."""
    for key in ("step", "train/loss", "val/loss", "optim/lr", "optim/grad_norm"):
        assert series(one, key) == series(other, key), key
    ours, theirs = last_weights(one), last_weights(other)
    assert ours.keys() == theirs.keys()
    assert [name for name in ours if not ours[name].equal(theirs[name])] == []


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_for(condition, seconds=180):
    asked = time.monotonic()
    deadline = asked + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(max(0.02, 4 * (time.monotonic() - asked)))  # so that asking leaves the cores to the work
        asked = time.monotonic()
    return result
