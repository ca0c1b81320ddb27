"""Runs that start from a model made elsewhere."""

import json
from pathlib import Path

import pytest
import torch

import raytrainer
from raytrainer.convert.hf import write_hf
from raytrainer.convert.loading import read_model
from raytrainer.errors import UserError
from raytrainer.storage import Folder
from raytrainer.storage.formats import HF_EXPORT
from tests.convert.support import tiny_bpe, tiny_stored
from tests.convert.their_gpt import TheirGPT


@pytest.fixture
def pretrained(tmp_path):
    write_hf(tiny_stored(tiny_bpe(), style="classic"), Folder.at(tmp_path / "pretrained"))
    return tmp_path / "pretrained"


@pytest.fixture
def finetune(text_file, tmp_path):
    def run(model, values, callbacks=()):
        small = {"model.context": 12, "train.steps": 6, "run.workers": 0, "sample.count": 0}
        located = {"init.model": model, "data.path": text_file, "run.dir": tmp_path / "run"}
        raytrainer.train(raytrainer.load_config("finetune", small | located | values), callbacks=callbacks)
        lines = map(json.loads, (tmp_path / "run/metrics.jsonl").read_text().splitlines())
        return {line["step"]: line["val/loss"] for line in lines if "val/loss" in line}

    return run


@pytest.mark.slow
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


def test_the_presets_own_context_gives_way_to_fewer_learned_positions(pretrained, text_file, tmp_path):
    values = {"init.model": pretrained, "data.path": text_file, "run.dir": tmp_path / "run"}
    config = raytrainer.load_config("finetune", values | {"run.workers": 0, "train.steps": 1})
    assert raytrainer.load(raytrainer.train(config).dir).context == 48
    assert raytrainer.train(config).state == "finished"


def test_the_preset_takes_as_many_workers_as_it_took():
    assert raytrainer.load_config("finetune", {"run.workers": "8"}).train.batch_size == 8
    with pytest.raises(UserError, match="cannot share"):
        raytrainer.load_config("finetune", {"train.batch_size": 2}).with_values({"run.workers": 4})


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


@pytest.mark.slow
def test_a_run_that_only_got_worse_says_so_at_its_end_and_on_each_use(
    pretrained, finetune, text_file, tmp_path, capsys, monkeypatch
):
    finetune(pretrained, {"optim.lr": 0.03, "train.steps": 25})
    good = (tmp_path / "run").rename(tmp_path / "good")
    monkeypatch.chdir(tmp_path)
    values = {"init.model": good, "data.path": text_file, "run.dir": "run", "run.workers": 0}
    values |= {"model.context": 12, "train.steps": 2, "optim.lr": 0.1}
    assert raytrainer.main(["train", "finetune", *(f"--{key}={value}" for key, value in values.items())]) == 0
    out, err = capsys.readouterr()
    last = str(max(Path("run/checkpoints").glob("step-00000002*")))
    assert "DID NOT HELP" in out and f"raytrainer sample {last}" in out
    assert "BEFORE training" in err and last in err
    for command in (["sample", "--max-tokens", "1"], ["eval"], ["export", "--out", "best"]):
        assert raytrainer.main([*command, "run"]) == 0
        err = capsys.readouterr().err
        assert "BEFORE training" in err and last in err
    assert raytrainer.main(["sample", last, "--max-tokens", "1"]) == 0
    assert capsys.readouterr().err == ""


def test_a_run_that_improved_gives_no_warning(pretrained, finetune, tmp_path, caplog):
    finetune(pretrained, {"optim.lr": 0.01})
    assert raytrainer.load(tmp_path / "run").step == 6 and not caplog.records


@pytest.mark.slow
def test_repeating_a_command_of_the_release_finds_its_run_under_its_old_name(
    pretrained, text_file, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.yaml").write_text("extends: finetune\nmodel.context: 12\n")
    values = {"init.model": pretrained, "data.path": text_file, "train.steps": 2, "run.workers": 0}
    config = raytrainer.load_config("mine.yaml", values | {"sample.count": 0})
    old = raytrainer.train(config.released)
    assert raytrainer.load(old.dir).config.model.dropout == 0.1
    assert raytrainer.train(config).dir == old.dir
    new = raytrainer.train(config, fresh=True)
    assert new.dir != old.dir and raytrainer.load(new.dir).config.model.dropout == 0
    there = config.with_values({"run.dir": new.dir})
    assert raytrainer.train(there).state == "finished"


@pytest.mark.slow
@pytest.mark.parametrize("own", [0.0, 0.25])
def test_the_preset_takes_the_dropout_of_the_model(finetune, tmp_path, own):
    write_hf(tiny_stored(tiny_bpe(), style="classic", dropout=own), Folder.at(tmp_path / "theirs"))
    (tmp_path / "theirs" / HF_EXPORT.file).unlink()  # so only config.json tells
    finetune(tmp_path / "theirs", {})
    assert read_model(tmp_path / "run").config.model.dropout == own


class Spoil(raytrainer.Callback):
    """Makes the weights useless once, at `step`."""

    def __init__(self, step):
        self.step = step

    def on_step(self, trainer, metrics):
        if trainer.step == self.step:
            self.step = None
            trainer.model.norm.weight.data.fill_(float("nan"))


class StopAtOnce(raytrainer.Callback):
    def on_start(self, trainer):
        trainer.stop()


@pytest.mark.slow
def test_step_0_names_its_base_and_copies_nothing_yet_loads_and_resumes(pretrained, finetune, tmp_path):
    whole = finetune(pretrained, {})
    (tmp_path / "run").rename(tmp_path / "whole")
    finetune(pretrained, {}, [StopAtOnce()])
    assert not list((tmp_path / "run/checkpoints/step-00000000").glob("*.safetensors"))
    assert raytrainer.evaluate(tmp_path / "run")["val/loss"] == pytest.approx(whole[0])
    pretrained.rename(tmp_path / "moved")
    with pytest.raises(UserError, match="needs its base model; put it back"):
        raytrainer.resume(tmp_path / "run")
    (tmp_path / "moved").rename(pretrained)
    assert finetune(pretrained, {}) == whole


def test_a_rollback_to_step_0_reads_the_base_again(pretrained, finetune, tmp_path):
    values = {"rollback.patience": 2, "optim.lr": 0.01, "checkpoint.keep": 5}
    losses = finetune(pretrained, values, [Spoil(2)])
    assert raytrainer.status(tmp_path / "run").rollbacks == 1 and losses[6] < losses[0]
    again = tmp_path / "run/checkpoints/step-00000000-t1"
    assert again.is_dir() and not list(again.glob("*.safetensors"))


def test_step_0_holds_its_weights_if_a_callback_has_changed_them(pretrained, finetune, tmp_path):
    class Halve(StopAtOnce):
        def on_start(self, trainer):
            with torch.no_grad():
                trainer.model.norm.weight /= 2
            super().on_start(trainer)

    finetune(pretrained, {}, [Halve()])
    stored, base = (read_model(place).weights["norm.weight"] for place in (tmp_path / "run", pretrained))
    assert torch.equal(stored, base / 2)


@pytest.mark.parametrize("preset", ["lora", "dpo"])
def test_a_tuning_preset_gives_each_worker_a_window_unless_a_batch_is_given(preset):
    assert raytrainer.load_config(preset, {"run": {"workers": "2,6"}}).train.batch_size == 6
    assert raytrainer.load_config(preset, {"run.workers": 1}).train == raytrainer.load_config(preset).train
    with pytest.raises(UserError, match="cannot share"):
        raytrainer.load_config(preset, {"run.workers": 4, "train.batch_size": 2})
