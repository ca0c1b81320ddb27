"""Real run folders, and copies of them whose history a test writes."""

import functools
import json
import shutil
import tempfile
from pathlib import Path

import raytrainer
from raytrainer.reporting.records import RunRecord
from raytrainer.storage import Folder
from tests.support import TINY, made_up_text
from tests.training.support import EVERY_GUARD

_HOME = tempfile.TemporaryDirectory(prefix="raytrainer-report-")


def config(name, values):
    text = Path(_HOME.name) / "story.txt"
    if not text.exists():
        text.write_text(made_up_text(20_000))
    located = {"data.path": str(text), "run.dir": str(Path(_HOME.name) / name)}
    return raytrainer.load_config(None, TINY | located).with_values(values)


@functools.cache
def plain_run():
    return Path(
        raytrainer.train(config("plain", {"sample.count": 1, "sample.every": 5, "eval.every": 5})).dir
    )


@functools.cache
def guarded_run():
    """Every guard acts in it, and it goes on once, from step 70."""
    run = raytrainer.train(config("guarded", EVERY_GUARD | {"train.steps": 70})).dir
    return Path(raytrainer.resume(run, {"train.steps": 80}).dir)


def rewritten(target, lines=None, events=None, **state):
    shutil.copytree(plain_run(), target)
    for name, objects in (("metrics.jsonl", lines), ("events.jsonl", events)):
        if objects is not None:
            (target / name).write_text("".join(json.dumps(line) + "\n" for line in objects))
    stored = json.loads((target / "state.json").read_text())
    (target / "state.json").write_text(json.dumps(stored | state))
    return target


def record(folder):
    return RunRecord.read(Folder.at(folder), folder.name)
