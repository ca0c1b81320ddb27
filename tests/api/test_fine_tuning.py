"""Runs that start from a model made elsewhere."""

import json

import pytest
import torch

import raytrainer
from raytrainer.convert.hf import write_hf
from raytrainer.convert.loading import read_model
from raytrainer.errors import UserError
from raytrainer.storage import Folder
from tests.convert.support import tiny_bpe, tiny_stored
from tests.convert.their_gpt import TheirGPT


@pytest.fixture
def pretrained(tmp_path):
    write_hf(tiny_stored(tiny_bpe(), style="classic"), Folder.at(tmp_path / "pretrained"))
    return tmp_path / "pretrained"


@pytest.fixture
def finetune(text_file, tmp_path):
    def run(model, values):
        small = {"model.context": 12, "train.steps": 6, "run.workers": 0, "sample.count": 0}
        located = {"init.model": model, "data.path": text_file, "run.dir": tmp_path / "run"}
        raytrainer.train(raytrainer.load_config("finetune", small | located | values))
        lines = map(json.loads, (tmp_path / "run/metrics.jsonl").read_text().splitlines())
        return {line["step"]: line["val/loss"] for line in lines if "val/loss" in line}

    return run


@pytest.mark.parametrize("padded", [False, True])
def test_a_run_takes_the_weights_and_tokenizer_and_improves(pretrained, finetune, tmp_path, padded):
    losses = finetune(pretrained, {"model.pad_vocab": padded, "model.context": 48, "optim.lr": 0.01})
    prepared = json.loads((tmp_path / "run/state.json").read_text())["data_folder"]
    assert losses[0] == pytest.approx(raytrainer.evaluate(pretrained, prepared, windows=32)["val/loss"])
    assert losses[6] < losses[0]
    assert read_model(tmp_path / "run").tokenizer.fingerprint() == tiny_bpe().fingerprint()


def test_data_prepared_with_another_tokenizer_is_refused(pretrained, finetune, text_file, tmp_path):
    raytrainer.prepare([text_file], tmp_path / "bytes", workers=0)
    with pytest.raises(UserError, match="prepared with another tokenizer"):
        finetune(pretrained, {"data.path": tmp_path / "bytes"})


def test_a_context_beyond_the_learned_positions_is_refused(pretrained, finetune):
    with pytest.raises(UserError, match=r"lower model\.context to 48"):
        finetune(pretrained, {"model.context": 64})


def test_an_export_is_scored_only_on_data_that_is_named(pretrained):
    with pytest.raises(UserError, match="name some with --data"):
        raytrainer.evaluate(pretrained)


def test_a_nanogpt_file_hands_over_its_step_and_optimizer(finetune, tmp_path):
    theirs = TheirGPT()
    optimizer = torch.optim.AdamW(theirs.parameters())
    theirs(torch.tensor([[1, 2, 3]])).sum().backward()
    optimizer.step()
    torch.save({"model": theirs.state_dict(), "optim": optimizer.state_dict(), "step": 4}, tmp_path / "a.pt")
    values = {"model.heads": 2, "data.tokenizer": "byte", "init.step": True, "init.optimizer": True}
    assert list(finetune(tmp_path / "a.pt", values)) == [4, 6]
    last = read_model(tmp_path / "run/checkpoints/step-00000006", optimizer=True)
    assert last.optimizer["blocks.0.attention.qkv.weight/step"] == 3
