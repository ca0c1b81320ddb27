from pathlib import Path

import pytest

from raytrainer.convert.loading import read_model
from raytrainer.errors import UserError
from raytrainer.storage.hub import HubRepo, HubWriter
from tests.storage.hub_server import WRITER, Repo, stand_in_hub


@pytest.fixture
def hub(tmp_path):
    with stand_in_hub(tmp_path) as hub:
        yield hub


@pytest.mark.parametrize(
    "typo", ["runs/tiny", "models/tiny", "tiny", "./a/b", "a/b/c", "out/ckpt.pt", "~/tiny", Path("ada/tiny")]
)
def test_a_mistyped_path_asks_no_server(hub, typo):
    Path("models").mkdir()
    with pytest.raises(UserError, match="does not exist"):
        read_model(typo)
    assert hub.requests == []


def test_a_scheme_reaches_a_name_that_a_folder_hides(hub):
    Path("ada").mkdir()
    assert HubRepo.named_by("ada/tiny") is None
    assert HubRepo.named_by("hf://ada/tiny@v1.0") == HubRepo("ada/tiny", "v1.0")


def test_an_unknown_name_is_explained(hub):
    with pytest.raises(UserError, match=r"cannot load ada/tiny: .* no such Hugging Face repository"):
        read_model("ada/tiny")


def test_a_refused_model_costs_no_large_download(hub):
    files = {"config.json": b'{"model_type": "bert"}', "model.safetensors": b"large"}
    hub.repos["ada/bert"] = Repo(commits=[("Start", files)])
    with pytest.raises(UserError, match="model_type is bert"):
        read_model("ada/bert")
    assert [path.rpartition("/")[2] for path in hub.requests if "/resolve/" in path][-1:] == ["config.json"]
    assert not any(path.endswith(".safetensors") for path in hub.requests)
    HubRepo("ada/bert").fetch(["*.safetensors"])  # and such a download would have shown
    assert any(path.endswith(".safetensors") for path in hub.requests)


@pytest.mark.parametrize(
    ("action", "status", "message", "said"),
    [
        ("info", 403, "Private repository storage limit reached", "storage quota"),
        ("commit", 403, "This account is over its quota", "storage quota"),
        ("commit", 403, "Forbidden", "token may not write"),
        ("commit", 429, "You hit the quota of requests", "too many requests"),
    ],
)
def test_a_refused_push_names_its_cause_and_never_the_token(hub, monkeypatch, action, status, message, said):
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    writer = HubWriter.open("ada/model", private=True)
    hub.refusals[action] = status, message
    with pytest.raises(UserError, match=said) as refusal:
        writer.commit({"model.safetensors": b"large"}, [], "Push")
    assert WRITER not in str(refusal.value)
