"""With the real client, offline, read back from the files that it would upload."""

import json
from pathlib import Path

import pytest
import wandb
from wandb.proto.wandb_internal_pb2 import Record

import raytrainer
from tests.music import tiny_music
from tests.support import series


def records(run):
    """W&B's log is a 7-byte header, then chunks of checksum, length and kind, within 32 KiB blocks."""
    for file in sorted(Path(run, "wandb").glob("offline-run-*/*.wandb")):
        content, at, payload = file.read_bytes(), 7, b""
        while at + 7 <= len(content):
            if (room := -at % 2**15) and room < 7:
                at += room
                continue
            size, kind = int.from_bytes(content[at + 4 : at + 6], "little"), content[at + 6]
            payload += content[at + 7 : at + 7 + size]
            at += 7 + size
            if kind in (1, 4):  # whole, or the last part
                yield Record.FromString(payload)
                payload = b""


@pytest.mark.slow
def test_wandb_gets_the_config_metrics_and_samples_under_one_id_and_an_alert_on_failure(tiny):
    names = {"wandb.project": "p", "wandb.entity": "e", "wandb.name": "n", "wandb.group": "g"}
    config = tiny(names | {"wandb.enabled": True, "sample.count": 1})
    run = raytrainer.train(config).dir
    losses = series(run)
    with pytest.raises(raytrainer.RunFailed):
        keys = {"train.steps": 30, "optim.lr": 1e4, "rollback.limit": 0}
        raytrainer.resume(run, keys, allow_change=["optim", "rollback"])

    found = list(records(run))
    runs = {
        (r.run.run_id, r.run.project, r.run.entity, r.run.display_name, r.run.run_group)
        for r in found
        if r.HasField("run")
    }
    assert runs == {(json.loads(Path(run, "state.json").read_text())["id"], "p", "e", "n", "g")}
    logged = [(item.key or item.nested_key[0], item.value_json) for r in found for item in r.history.item]
    assert [float(value) for key, value in logged if key == "train/loss"][:10] == losses
    assert any(key.startswith("samples/") for key, _ in logged)
    assert any(item.key == "optim" for r in found for item in (*r.config.update, *r.run.config.update))
    assert any(r.metric.step_metric == "step" for r in found)
    assert ["diverged" in r.alert.text for r in found if r.HasField("alert")] == [True]


@pytest.mark.parametrize(("owner", "name"), [(wandb, "init"), (wandb.Run, "log")])
def test_a_failure_of_wandb_never_ends_a_run(tiny, monkeypatch, caplog, owner, name):
    def fail(*args, **options):
        raise ConnectionError("down")

    monkeypatch.setattr(owner, name, fail)
    assert raytrainer.train(tiny({"wandb.enabled": True})).state == "finished"
    assert caplog.text.count("W&B failed (down)") == 1


@pytest.mark.slow
def test_music_samples_reach_wandb_as_sound_and_picture(tmp_path, caplog):
    run = raytrainer.train(tiny_music(tmp_path, {"wandb.enabled": True, "sample.count": 1})).dir
    sent = {path.read_bytes() for path in Path(run, "wandb").glob("offline-run-*/files/media/**/*.*")}
    made = {path.read_bytes() for path in Path(run, "samples").iterdir()}
    assert len(made) > 2 and made <= sent and "failed" not in caplog.text
