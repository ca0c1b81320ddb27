import gzip
import itertools
import json
import signal
import subprocess
import sys

import pytest

from raytrainer import UserError, prepare
from raytrainer.config.data import DataConfig
from raytrainer.data.mixture import open_data
from raytrainer.data.prepare import scan
from raytrainer.data.sources import plan_preparation
from raytrainer.storage import Folder
from tests.data.support import stored_files, write
from tests.music import prepared_songs, songs
from tests.support import made_up_text

RECORDS = "".join(json.dumps({"text": made_up_text(300, seed)}) + "\n" for seed in range(100))
KILLED_IN_A_WRITE = """
import itertools, os, signal, sys
sys.modules["torch"] = None  # text must not wait for it
from raytrainer import main
from raytrainer.data.prepare import scan

scan.SHARD_BYTES, writes = 1000, itertools.count()
os.fsync = lambda file: next(writes) == 30 and os.kill(os.getpid(), signal.SIGKILL)
main(["prepare", sys.argv[1], "--out", sys.argv[2], "--run.workers", "0"])
"""


@pytest.fixture(autouse=True)
def small_shards(monkeypatch, caplog):
    caplog.set_level("INFO", "raytrainer")
    monkeypatch.setattr(scan, "SHARD_BYTES", 1000)


def interrupted(plan, folder, tasks):
    def mapper(function, items):
        yield from map(function, items[:tasks])
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        plan.build(folder, mapper)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz"])
def test_after_a_kill_the_same_command_goes_on_to_the_same_files(tmp_path, caplog, name):
    raw = write(tmp_path / "in", {name: gzip.compress(RECORDS.encode()) if name.endswith("gz") else RECORDS})
    whole, out = prepare(raw, tmp_path / "whole", workers=0), raw / "out"
    assert subprocess.run([sys.executable, "-c", KILLED_IN_A_WRITE, raw, out]).returncode == -signal.SIGKILL
    with pytest.raises(UserError, match="was not prepared to the end"):
        open_data(DataConfig(str(out)))
    first = next(out.glob("train-00000.tokens.*"))
    before = first.stat().st_ino
    assert stored_files(prepare(raw, out, workers=0).folder) == stored_files(whole.folder)
    assert "resuming: " in caplog.text
    assert first.stat().st_ino == before
    assert {path.name for path in out.glob(".*")} <= {".preparing"}


def test_parts_of_other_data_are_not_kept(tmp_path):
    write(
        tmp_path, {"a.jsonl": RECORDS, "b.jsonl": RECORDS.replace("cat", "bat")[: RECORDS.index("\n", 4000)]}
    )
    for number, earlier in enumerate([DataConfig(), DataConfig(tokenizer="char")]):
        out = Folder.at(tmp_path / str(number))
        interrupted(plan_preparation([tmp_path / f"{'ab'[number]}.jsonl"], earlier), out, tasks=9)
        prepare(tmp_path / "b.jsonl", str(out), workers=0)
        assert stored_files(out) == stored_files(
            prepare(tmp_path / "b.jsonl", tmp_path / "b", workers=0).folder
        )


def test_audio_goes_on_too(tmp_path, caplog):
    whole, out = prepared_songs(), Folder.at(tmp_path)
    interrupted(plan := plan_preparation([songs()], DataConfig(), whole.tokenizer()), out, tasks=1)
    resumed = plan.build(out)
    assert "resuming: 1 of 2 parts" in caplog.text
    assert (resumed.manifest["splits"], resumed.describe()) == (whole.manifest["splits"], whole.describe())


@pytest.mark.parametrize(("name", "tasks"), [("a.jsonl", 25), ("a.jsonl.gz", 7)])
def test_one_file_is_shared_among_tasks_that_may_run_in_any_order(tmp_path, name, tasks):
    write(tmp_path, {"a.jsonl": RECORDS, "a.jsonl.gz": gzip.compress(RECORDS.encode())})
    calls = itertools.count()

    def backwards(function, items):
        return [function(item) or next(calls) for item in reversed(items)]

    corpus = plan_preparation([tmp_path / name], DataConfig()).build(Folder.at(tmp_path / "out"), backwards)
    assert next(calls) == tasks
    assert stored_files(corpus.folder) == stored_files(
        prepare(tmp_path / "a.jsonl", tmp_path / "a", workers=0).folder
    )


def test_a_file_that_changes_meanwhile_is_noticed(tmp_path):
    plan = plan_preparation([write(tmp_path / "in", {"a.jsonl": RECORDS})], DataConfig())
    write(tmp_path / "in", {"a.jsonl": RECORDS.replace("cat", "bat")})
    with pytest.raises(UserError, match="changed while"):
        plan.build(Folder.at(tmp_path / "out"))
