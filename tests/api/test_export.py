import dataclasses
import logging

import pytest
import torch

import raytrainer
from raytrainer.cli import main
from raytrainer.convert.export import write_export
from raytrainer.convert.loading import read_model
from raytrainer.errors import UserError
from raytrainer.storage import Folder
from raytrainer.tokenizers.text import ByteTokenizer
from tests.convert.support import assert_same_weights, tiny_bpe, tiny_stored
from tests.generation.models import write_tiny
from tests.storage.hub_server import READER, WRITER, Repo, stand_in_hub


@pytest.fixture
def hub(tmp_path):
    with stand_in_hub(tmp_path) as hub:
        yield hub


@pytest.fixture
def checkpoint(tmp_path):
    stored = tiny_stored(ByteTokenizer())
    values = {"data.path": "/diaries", "run.dir": "/diaries/run", "sample.temperature": 0.3}
    state = {f"{name}/exp_avg": torch.ones_like(tensor) for name, tensor in stored.weights.items()}
    stored = dataclasses.replace(stored, config=stored.config.with_values(values), optimizer=state)
    stored.write(Folder.at(tmp_path / "checkpoint"))
    return tmp_path / "checkpoint"


@pytest.mark.parametrize("format", ["raytrainer", "hf"])
def test_an_export_keeps_the_model_and_drops_the_training(checkpoint, tmp_path, capsys, format):
    out = tmp_path / "out"
    assert main(["export", str(checkpoint), "--out", str(out), "--format", format]) == 0
    assert capsys.readouterr().out == f"{out}\n"
    exported = read_model(out, optimizer=True)
    assert_same_weights(exported, read_model(checkpoint))
    assert (exported.step, exported.config.sample.temperature, exported.optimizer) == (7, 0.3, {})
    assert not any(b"diaries" in file.read_bytes() for file in out.iterdir())


@pytest.mark.parametrize("format", ["raytrainer", "hf"])
def test_an_export_names_no_path_or_host_of_the_users(tmp_path, format):
    stored = tiny_stored(tiny_bpe())
    keys = ["data.path", "data.tags", "data.coarse", "data.fine", "mlflow.tracking_uri", "eval.benchmarks"]
    config = stored.config.with_values(dict.fromkeys(keys, "/home/secret"))
    write_export(dataclasses.replace(stored, config=config), Folder.at(tmp_path), format)
    assert [file.name for file in tmp_path.iterdir() if b"secret" in file.read_bytes()] == []


def test_nothing_is_overwritten(checkpoint, tmp_path):
    before = {file: file.read_bytes() for file in checkpoint.iterdir()}
    with pytest.raises(UserError, match="is not empty"):
        raytrainer.export(checkpoint, checkpoint)
    with pytest.raises(UserError, match="cannot write to"):
        raytrainer.export(checkpoint, checkpoint / "manifest.json")
    assert {file: file.read_bytes() for file in checkpoint.iterdir()} == before


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ([], "--out DIR, --push OWNER/NAME"),
        (["--out", "out", "--model.heads", "2"], "model.heads describes a .pt file"),
        (["--push", "tiny"], "is named OWNER/NAME"),
    ],
)
def test_a_mistake_is_one_line(hub, checkpoint, capsys, words, said):
    assert main(["export", str(checkpoint), *words]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert said in line


def test_each_push_replaces_the_last_and_loads_by_name(hub, checkpoint):
    original, names = read_model(checkpoint), []
    for format, marker in (("raytrainer", "manifest.json"), ("hf", "config.json")):
        names.append(raytrainer.export(checkpoint, format=format, push="ada/tiny"))
        files = hub.repos["ada/tiny"].files
        assert files.keys() & {"manifest.json", "config.json"} == {marker}
        assert sum(name.endswith(".safetensors") for name in files) == 1
        assert_same_weights(read_model("ada/tiny"), original)
    assert_same_weights(read_model(names[0]), original)
    assert hub.repos["ada/tiny"].private


def test_a_gguf_file_is_pushed_and_replaced_like_any_export(hub, tmp_path):
    model = write_tiny(tmp_path / "portable", style="portable")
    raytrainer.export(model, format="gguf", push="ada/tiny")
    files = hub.repos["ada/tiny"].files
    assert files["model.gguf"].startswith(b"GGUF") and b"llama-cli -hf ada/tiny" in files["README.md"]
    raytrainer.export(model, format="hf", push="ada/tiny")
    assert not {"model.gguf", "Modelfile"} & hub.repos["ada/tiny"].files.keys()


def test_a_push_spares_the_owners_files(hub, checkpoint):
    own = {"README.md": b"My card", "notes.txt": b"Mine"}
    hub.repos["ada/tiny"] = Repo(commits=[("Start", own)])
    hub.repos["ada/other"] = Repo(commits=[("Start", {"model.safetensors": b"Another model"})])
    raytrainer.export(checkpoint, push="ada/tiny")
    assert own.items() <= hub.repos["ada/tiny"].files.items()
    with pytest.raises(UserError, match="which raytrainer did not put there"):
        raytrainer.export(checkpoint, push="ada/other")
    assert len(hub.repos["ada/other"].commits) == 1


def test_the_token_may_come_from_a_dotenv_file(hub, checkpoint, tmp_path, monkeypatch):
    monkeypatch.delenv("HF_TOKEN")
    with pytest.raises(UserError, match="needs a token; set HF_TOKEN"):
        raytrainer.export(checkpoint, push="ada/tiny")
    (tmp_path / ".env").write_text(f"HF_TOKEN={WRITER}\n")
    assert read_model(raytrainer.export(checkpoint, push="ada/tiny")).step == 7


@pytest.mark.parametrize(
    ("token", "said"),
    [
        ("hf_revoked0123456789", "does not accept the token"),
        (READER, "may not write there"),
        ("hf_cut\nin_two", "characters that no token has"),
        (WRITER, "HTTP 500"),
    ],
)
def test_a_failure_is_explained_without_the_token(hub, checkpoint, monkeypatch, capsys, caplog, token, said):
    hub.repos["ada/tiny"], hub.failing_commits = Repo(), 1
    monkeypatch.setenv("HF_TOKEN", token)
    caplog.set_level(logging.DEBUG)
    assert main(["export", str(checkpoint), "--push", "ada/tiny"]) == 2
    shown = "".join(capsys.readouterr())
    assert said in shown
    assert token not in shown + caplog.text
    assert len(hub.repos["ada/tiny"].commits) == 1
