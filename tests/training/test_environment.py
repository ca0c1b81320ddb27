"""Closed streams, narrow encodings, full disks and moved folders: each gets its right last message."""

import errno
import io
import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

import raytrainer
from raytrainer.storage.local import LocalFolder
from tests.cluster.support import config_file
from tests.support import COMMAND, assert_same_run, json_lines, series


@pytest.mark.slow
def test_with_its_standard_streams_closed_a_run_finishes(tiny):
    config = tiny({"sample": {"count": 1, "every": 5}})
    done = subprocess.run([*COMMAND, "train", config_file(config)], preexec_fn=lambda: os.closerange(0, 3))
    assert (done.returncode, raytrainer.status(config.run.dir).state) == (0, "finished")


@pytest.mark.slow
@pytest.mark.parametrize("redirect", ["2>&-", "2>/dev/full"])
def test_an_error_goes_to_standard_output_if_standard_error_cannot_take_it(redirect):
    done = subprocess.run(
        ["sh", "-c", f'"$@" {redirect}', "sh", *COMMAND, "status", "no"], capture_output=True
    )
    assert (done.returncode, done.stdout[:7]) == (2, b"error: ")


@pytest.mark.slow
@pytest.mark.parametrize("stream", ["absent", "closed", "full"])
def test_a_run_and_a_sweep_from_python_need_no_standard_error(tiny, monkeypatch, stream):
    broken = io.TextIOWrapper(io.FileIO("/dev/full", "w"), write_through=True)
    if stream == "closed":
        broken.close()
    monkeypatch.setattr(sys, "stderr", None if stream == "absent" else broken)
    assert raytrainer.train(tiny({"train.steps": 2})).state == "finished"
    assert raytrainer.tune(tiny({"train.steps": 2, "tune": {"trials": 1, "search": "random"}}, "sweep")).best


def test_a_console_that_cannot_show_the_sample_shows_escapes_and_the_last_message(tiny, monkeypatch):
    for name in ("stdout", "stderr"):
        monkeypatch.setattr(sys, name, io.TextIOWrapper(io.BytesIO(), "ascii"))
    config = tiny({"sample": {"count": 1, "every": 5, "prompt": "café"}})
    assert raytrainer.main(["train", str(config_file(config))]) == 0
    assert b"caf\\xe9" in sys.stderr.buffer.getvalue()
    assert b"Finished 10 steps" in sys.stdout.buffer.getvalue().partition(b"caf\\xe9")[2]


@pytest.mark.slow
@pytest.mark.parametrize("command", ["train", "reset"])
def test_a_disk_that_fills_early_is_named_and_the_repeated_command_ends_alike(tiny, capsys, command):
    """The disk takes a few files, and then stays full."""
    write, left = LocalFolder.writer, 0

    def writer(folder, name):
        nonlocal left
        if str(folder).startswith(run) and (left := left - 1) < 0:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(folder / name))
        return write(folder, name)

    def words(name):
        config = tiny({"train.steps": 2}, name)
        if command == "train":
            return config.run.dir, ["train", str(config_file(config))]
        return raytrainer.train(config).dir, ["resume", config.run.dir, "--reset", "both"]

    unbroken, line = words("unbroken")
    raytrainer.main(line)
    for room in (0, 1, 2, 4, 7):
        (run, line), left = words(f"run-{room}"), room
        with mock.patch.object(LocalFolder, "writer", writer):
            assert raytrainer.main(line) in (1, 2)
        said = capsys.readouterr().err.splitlines()[-1]
        assert said.startswith(f"error: cannot write to {run} (No space left on device)")
        assert "make room" in said and ("run.dir" not in said or (command, room) == ("train", 0))
        assert raytrainer.main(line) == 0
        assert_same_run(unbroken, run)


@pytest.mark.slow
@pytest.mark.parametrize("keys", [{}, {"log.every": 100}, {"sample": {"count": 1, "every": 6}}])
def test_a_run_whose_folder_is_moved_says_so_and_goes_on_from_the_new_place(tiny, tmp_path, keys):
    class Move(raytrainer.Callback):
        def on_step(self, trainer, metrics):
            if trainer.step == 6:
                trainer.checkpointer.wait()
                (tmp_path / "run").rename(tmp_path / "moved")

    with pytest.raises(raytrainer.RunFailed, match="run was moved or deleted while"):
        raytrainer.train(tiny(keys | {"checkpoint.every": 4}), callbacks=[Move()])
    assert not [*tmp_path.glob("run/checkpoints"), *tmp_path.glob("run/state.json")]
    assert_same_run(raytrainer.resume(tmp_path / "moved").dir, raytrainer.train(tiny(keys, "unbroken")).dir)


@pytest.mark.slow
@pytest.mark.parametrize(
    "tail",
    [b'{"note": 1}\n', b'[1]\n7\n{"step": null}\n', b'{"step": 99, "data/tokens": "x"}\n', b"\0" * 3_000_000],
    ids=["no step", "no object", "no number", "zeros"],
)
def test_foreign_lines_in_the_metrics_stop_no_command(tiny, tmp_path, tail):
    run = raytrainer.train(tiny()).dir
    tokens = raytrainer.status(run).tokens
    with Path(run, "metrics.jsonl").open("ab") as file:
        file.write(tail)
    assert raytrainer.status(run).tokens == tokens
    raytrainer.report(run, out=tmp_path / "page.html")
    raytrainer.resume(run, {"train.steps": 12})
    assert [line["step"] for line in json_lines(run) if "data/tokens" in line] == list(range(13))


def test_a_manifest_does_not_grow_with_the_checkpoints_that_are_kept(tiny):
    run = raytrainer.train(tiny({"checkpoint": {"milestone": 2, "keep": 1}})).dir
    raytrainer.resume(run, {"train.steps": 15})
    manifests = [
        json.loads(file.read_text()) for file in sorted(Path(run).glob("checkpoints/*/manifest.json"))
    ]
    assert [manifest["step"] for manifest in manifests] == [*range(0, 15, 2), 15]
    assert max(len(manifest["progress"]["kept"]) for manifest in manifests) == 1


def test_only_steps_with_the_whole_softmax_have_an_mfu(tiny):
    run = raytrainer.train(tiny({"train.steps": 20, "train.sampled_softmax": 4, "log.every": 1})).dir
    assert [line["step"] for line in json_lines(run) if "speed/mfu" in line] == [19, 20]


def test_mfu_keeps_its_peak_across_a_resume_unless_the_hardware_changes(tiny):
    def peak_after(measured, start):
        with mock.patch("raytrainer.training.callbacks.monitors.peak_flops", return_value=measured):
            line = json_lines(start().dir)[-1]
        return line["speed/tokens_per_s"] / line["speed/mfu"]

    run = tiny().run.dir
    first = peak_after(1e7, lambda: raytrainer.train(tiny()))
    again = peak_after(2e7, lambda: raytrainer.resume(run, {"train.steps": 11}))
    wider = peak_after(3e7, lambda: raytrainer.resume(run, {"train.steps": 12, "run.threads": 2}))
    assert (again / first, wider / first) == pytest.approx((1, 3), rel=0.01)


@pytest.mark.parametrize(("keys", "watts"), [({}, 10), ({"run.threads": 2}, 20), ({"log.watts": 550}, 550)])
def test_the_energy_estimate_follows_the_threads_in_use(tiny, keys, watts):
    with mock.patch("raytrainer.training.callbacks.monitors.time") as clock:
        clock.monotonic.side_effect = range(0, 10**6, 3600)  # each line takes an hour
        run = raytrainer.train(tiny(keys | {"train.steps": 1, "run.device": "cpu"})).dir
    assert series(run, "energy/estimated_kwh") == pytest.approx([watts / 1000, 2 * watts / 1000])
