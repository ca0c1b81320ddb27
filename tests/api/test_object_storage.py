"""Runs, sweeps and models in a real S3 server, and in an emulator of Google's store."""

import threading

import pytest

import raytrainer
from raytrainer.storage import Folder, bucket
from tests.support import assert_same_run, events, wait_for


@pytest.mark.slow
def test_a_run_outlasts_an_outage_during_a_save_and_ends_as_on_a_disk(tiny, text_file, s3, s3_relay, capsys):
    values = {"checkpoint.every": 3, "sample.count": 1}
    on_disk = raytrainer.train(tiny(values))
    raytrainer.prepare(text_file, f"{s3}/data", workers=0)

    def end_the_outage():
        wait_for(lambda: s3_relay.is_cut and s3_relay.dropped > dropped + 5)
        s3_relay.is_cut = False

    dropped, s3_relay.cut_on = (
        s3_relay.dropped,
        b"PUT /" + f"{s3[5:]}/run/checkpoints/step-00000006/".encode(),
    )
    threading.Thread(target=end_the_outage, daemon=True).start()
    status = raytrainer.train(tiny(values | {"run.dir": f"{s3}/run", "data.path": f"{s3}/data"}))
    assert s3_relay.dropped > dropped + 5
    assert (status.state, status.dir, status.restarts) == ("finished", f"{s3}/run", 0)
    assert_same_run(on_disk.dir, status.dir)
    plain = {
        name for name, _ in Folder.at(status.dir).walk() if not name.startswith(("checkpoints", "samples"))
    }
    assert plain == {"config.yaml", "state.json", "metrics.jsonl", "events.jsonl", "train.log"}

    assert raytrainer.main(["resume", status.dir, "--train.steps", "12"]) == 0
    assert f"Finished 12 steps in {s3}/run." in capsys.readouterr().out
    raytrainer.resume(on_disk.dir, {"train.steps": 12})
    assert_same_run(on_disk.dir, status.dir)
    for format in ("raytrainer", "hf"):
        exported = raytrainer.export(status.dir, f"{s3}/{format}", format)
        texts = [raytrainer.load(at).generate("The", max_tokens=8, seed=1) for at in (exported, on_disk.dir)]
        assert texts[0] == texts[1]


@pytest.mark.slow
def test_a_run_resumes_from_googles_store(tiny, gs):
    on_disk = raytrainer.train(tiny({"train.steps": 2}))
    raytrainer.train(tiny({"train.steps": 2, "run.dir": gs}))
    for run in (on_disk.dir, gs):
        raytrainer.resume(run, {"train.steps": 4})
    assert [event["step"] for event in events(gs, "resume")] == [2]
    assert_same_run(on_disk.dir, gs)


@pytest.mark.slow
def test_a_sweep_lives_in_a_bucket_and_serves_as_a_model(tiny, s3):
    values = {"run.dir": f"{s3}/sweep", "tune.trials": 2, "tune.search": "random", "train.steps": 4}
    result = raytrainer.tune(tiny(values))
    assert {"best.yaml", "trials.csv"} <= set(Folder.at(result.dir).names())
    assert raytrainer.evaluate(result.dir)["val/loss"] == pytest.approx(result.best.loss, rel=0.05)
    assert raytrainer.tune(tiny(values)).trials == result.trials


def test_a_refused_command_leaves_nothing_in_the_bucket(tiny, s3):
    with pytest.raises(raytrainer.UserError, match="nowhere"):
        raytrainer.train(tiny({"run.dir": f"{s3}/run", "data.path": "nowhere.txt"}))
    assert list(Folder.at(s3).walk()) == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"AWS_SECRET_ACCESS_KEY": "wrong"}, "refused access.*AWS_SECRET_ACCESS_KEY"),
        ({"AWS_ENDPOINT_URL": "http://127.0.0.1:1"}, "cannot reach s3://bucket.*AWS_ENDPOINT_URL"),
    ],
)
def test_a_wrong_setting_is_named_at_once(tiny, s3, monkeypatch, settings, said):
    monkeypatch.setattr(bucket, "_OPENED", {})
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(raytrainer.UserError, match=said):
        raytrainer.train(tiny({"run.dir": f"{s3}/run"}))


@pytest.mark.slow
def test_a_store_that_stays_away_ends_the_command_in_plain_words(s3, s3_relay, monkeypatch):
    Folder.at(s3).write("file", b"")
    monkeypatch.setattr(bucket, "PATIENCE_S", 0.1)
    s3_relay.is_cut = True
    for _ in range(2):
        with pytest.raises(raytrainer.RunFailed, match="has not answered"):
            Folder.at(s3).write("file", b"")
        monkeypatch.undo()  # the second request does not wait, however patient the first was
    s3_relay.is_cut = False
    Folder.at(s3).write("file", b"")
