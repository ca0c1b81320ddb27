import threading

import pytest

import raytrainer
from raytrainer.convert.loading import read_model
from raytrainer.errors import UserError
from tests.convert.support import assert_same_weights
from tests.storage.hub_server import READER, WRITER, Repo, stand_in_hub
from tests.support import events

PUSHING = {"hub.repo": "ada/tiny", "train.steps": 5, "checkpoint.milestone": 2}


@pytest.fixture
def hub(tmp_path):
    with stand_in_hub(tmp_path) as hub:
        yield hub


def said(run, kind):
    return [event["text"] for event in events(run, kind)]


def commits(hub):
    return [message for message, _ in hub.repos["ada/tiny"].commits[1:]]


@pytest.mark.slow
@pytest.mark.parametrize(("format", "private"), [("raytrainer", True), ("hf", False)])
def test_milestones_are_pushed_and_the_best_ends_on_top(hub, tiny, tmp_path, format, private):
    raytrainer.train(tiny({**PUSHING, "hub.format": format, "hub.private": private}))
    assert hub.repos["ada/tiny"].private == private
    assert ("config.json" in hub.repos["ada/tiny"].commits[-1][1]) == (format == "hf")
    assert commits(hub) == ["Step 2", "Step 4", "Step 5"]
    assert_same_weights(read_model("ada/tiny"), read_model(tmp_path / "run"))
    first = said(tmp_path / "run", "hub_push")[0].removeprefix("pushed as ")
    assert_same_weights(read_model(first), read_model(tmp_path / "run/checkpoints/step-00000002"))


def test_a_last_milestone_is_pushed_once(hub, tiny, tmp_path):
    raytrainer.train(tiny({**PUSHING, "train.steps": 4}))
    assert len(said(tmp_path / "run", "hub_push")) == len(commits(hub)) == 2


def test_a_failed_upload_ends_nothing_and_shows_no_token(hub, tiny, tmp_path, capsys):
    hub.failing_commits = 1
    assert raytrainer.train(tiny(PUSHING)).state == "finished"
    assert commits(hub) == ["Step 4", "Step 5"]
    (failure,) = said(tmp_path / "run", "hub_failure")
    assert "HTTP 500" in failure
    assert "step-00000002 --format raytrainer --push ada/tiny" in failure
    written = b"".join(file.read_bytes() for file in (tmp_path / "run").rglob("*") if file.is_file())
    assert WRITER.encode() not in written + "".join(capsys.readouterr()).encode()


def test_a_hanging_upload_holds_up_neither_training_nor_the_end(hub, tiny, tmp_path):
    hub.open_for_commits.clear()
    assert raytrainer.train(tiny({**PUSHING, "hub.wait_minutes": 0.001})).state == "finished"
    assert commits(hub) == []
    assert "outlasted hub.wait_minutes" in said(tmp_path / "run", "hub_failure")[0]
    hub.open_for_commits.set()
    for thread in threading.enumerate():  # it must end while the stand-in is still the Hub
        if thread.name == "hub-push":
            thread.join()


def test_the_token_is_checked_before_any_worker_starts(hub, tiny, tmp_path, monkeypatch):
    hub.repos["ada/tiny"] = Repo()
    monkeypatch.setenv("HF_TOKEN", READER)
    with pytest.raises(UserError, match="may not write there"):
        raytrainer.train(tiny(PUSHING))
    assert not (tmp_path / "run/checkpoints").exists()
