import argparse
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers

from raytrainer.cli import main
from raytrainer.config import Config
from raytrainer.convert.loading import read_model
from raytrainer.errors import UserError
from tests.convert.support import assert_close, build, scramble, tiny_bpe
from tests.convert.their_gpt import HEADS, WIDTH, TheirGPT
from tests.storage.hub_server import Repo, stand_in_hub

IDS = torch.tensor([[3, 1, 4, 1, 5, 2, 6, 5, 3]])
BYTES = Config().with_values({"model.heads": HEADS, "data.tokenizer": "byte"})


@pytest.fixture
def path(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out" / "ckpt.pt"


def logits(stored, ids=IDS):
    return build(stored).logits({"inputs": ids})


@pytest.mark.parametrize(
    ("prefix", "wrap", "step", "variant"),
    [
        ("", lambda state: state, 0, {}),
        ("_orig_mod.", lambda state: {"model": state, "iter_num": 40}, 40, {"bias": False}),
        ("module.", lambda state: {"model": state, "step": np.int64(9)}, 9, {"tied": False}),
        ("module._orig_mod.", lambda state: state, 0, {"qkv": ("q_proj", "k_proj", "v_proj")}),
        ("", lambda state: {"model": state, "step": torch.tensor(5)}, 5, {"qkv": ("query", "key", "value")}),
    ],
)
def test_every_form_computes_the_same(path, prefix, wrap, step, variant):
    theirs = TheirGPT(**variant)
    torch.save(wrap(theirs.state_dict(prefix=prefix)), path)
    stored = read_model(path, hint=BYTES)
    assert_close(logits(stored)[..., :256], theirs(IDS))
    assert (stored.step, stored.architecture.tied) == (step, variant.get("tied", True))


def test_the_added_end_of_text_is_far_rarer_than_an_average_token(path):
    torch.save(TheirGPT().state_dict(), path)
    read = logits(read_model(path, hint=BYTES))
    assert read[..., 256].mean() < read.mean() - read.mean(1).std()


def test_a_state_dict_of_transformers_is_turned(path):
    config = transformers.GPT2Config(vocab_size=256, n_layer=1, n_embd=WIDTH, n_head=HEADS, n_positions=12)
    theirs = scramble(transformers.GPT2LMHeadModel(config))
    torch.save(theirs.state_dict(), path)
    assert_close(logits(read_model(path, hint=BYTES))[..., :256], theirs(IDS).logits)


def test_a_gated_mlp_needs_its_kind(path):
    theirs = TheirGPT(gated=True)
    torch.save(theirs.state_dict(), path)
    with pytest.raises(UserError, match="its MLP is gated"):
        read_model(path, hint=BYTES)
    stored = read_model(path, hint=BYTES.with_values({"model.mlp": "swiglu"}))
    assert_close(logits(stored)[..., :256], theirs(IDS))


@pytest.mark.parametrize("place", ["out", "data/plays"])
def test_a_checkpoint_with_its_meta_file_needs_no_hint(path, tmp_path, place):
    theirs, letters = TheirGPT(vocabulary=7), "gfedcba"
    notes = {"config": argparse.Namespace(n_head=HEADS, dataset="plays"), "best_val_loss": np.float32(1.5)}
    torch.save({"model": theirs.state_dict(), **notes}, path)
    (tmp_path / place).mkdir(parents=True, exist_ok=True)
    (tmp_path / place / "meta.pkl").write_bytes(
        pickle.dumps({"stoi": {x: letters.index(x) for x in letters}})
    )
    stored = read_model(path)
    ours = logits(stored, torch.tensor(stored.tokenizer.encode("badge"))[None])
    expected = theirs(torch.tensor([[letters.index(x) for x in "badge"]]))
    assert_close(ours[..., stored.tokenizer.encode(letters).tolist()], expected)


def test_the_size_of_gpt2s_vocabulary_names_its_tokenizer(path, tmp_path):
    torch.save({"model": TheirGPT(vocabulary=50304).state_dict(), "model_args": {"n_head": HEADS}}, path)
    spec = '{"model": {"type": "BPE", "vocab": {"a": 0, "<|endoftext|>": 50256}, "merges": []}}'
    with stand_in_hub(tmp_path) as hub:
        hub.repos["openai-community/gpt2"] = Repo(commits=[("Start", {"tokenizer.json": spec.encode()})])
        assert logits(read_model(path)).shape[-1] == 50257


def test_following_the_errors_leads_to_an_export(path, tmp_path, capsys):
    tokenizer, theirs = tiny_bpe(), TheirGPT(vocabulary=320)
    (tmp_path / "tokenizer.json").write_bytes(tokenizer.files()["tokenizer.json"])
    torch.save(theirs.state_dict(), path)
    command = ["export", str(path), "--out", str(tmp_path / "export")]
    for said, remedy in [
        ("--model.heads N", ["--model.heads", "2"]),
        ("--data.tokenizer X", ["--data.tokenizer", "char"]),
        ("as --data.path", ["--data.tokenizer", str(tmp_path / "tokenizer.json")]),
    ]:
        assert main(command) == 2
        assert said in capsys.readouterr().err
        command += remedy
    assert main(command) == 0
    assert_close(logits(read_model(tmp_path / "export")), theirs(IDS)[..., :280])


def test_characters_can_come_from_the_training_text(path, tmp_path, monkeypatch):
    monkeypatch.setenv("RAYTRAINER_CACHE", str(tmp_path / "cache"))
    (tmp_path / "input.txt").write_text("abcdefg" * 20)
    torch.save(TheirGPT(vocabulary=7).state_dict(), path)
    hint = BYTES.with_values({"data.tokenizer": "char", "data.path": tmp_path / "input.txt"})
    assert read_model(path, hint=hint).tokenizer.characters == "abcdefg"


def test_another_tokenizer_is_refused_unless_the_embeddings_stay_behind(path):
    torch.save(TheirGPT(vocabulary=7).state_dict(), path)
    with pytest.raises(UserError, match="its 7 tokens are not the 257"):
        read_model(path, hint=BYTES)
    hint = BYTES.with_values({"init.model": path, "init.embeddings": False})
    assert logits(read_model(path, hint=hint)).shape[-1] == 257


def test_a_tensor_without_a_place_is_refused(path):
    torch.save({**TheirGPT().state_dict(), "lm_head.bias": torch.ones(256)}, path)
    with pytest.raises(UserError, match=r"holds lm_head\.bias"):
        read_model(path, hint=BYTES)


def one_group(named):
    return [list(named)]


def by_dimension(named):
    return [[name for name in named if named[name].ndim == ndim] for ndim in (2, 1)]


def sorted_sparing_tables(named):
    linear = {name for name in named if named[name].ndim == 2 and ".h." in name}
    return [sorted(linear), sorted(named.keys() - linear)]


@pytest.mark.parametrize("grouping", [one_group, by_dimension, sorted_sparing_tables])
@pytest.mark.parametrize(("key", "qkv"), [("optimizer", ("c_attn",)), ("optim", ("q", "k", "v"))])
def test_adamw_takes_the_same_next_step(path, grouping, key, qkv):
    def step(optimizer, logits):
        optimizer.zero_grad()
        F.cross_entropy(logits[0, :-1, :256], IDS[0, 1:]).backward()
        optimizer.step()

    theirs = TheirGPT(qkv=qkv)
    named = dict(theirs.named_parameters())
    optimizer = torch.optim.AdamW([{"params": [named[x] for x in group]} for group in grouping(named)], 0.01)
    for _ in range(3):
        step(optimizer, theirs(IDS))
    torch.save({"model": theirs.state_dict(), key: optimizer.state_dict()}, path)

    stored = read_model(path, optimizer=True, hint=BYTES)
    ours = build(stored)
    continued = torch.optim.AdamW(ours.parameters(), 0.01)
    for name, parameter in ours.named_parameters():
        slots = ("exp_avg", "exp_avg_sq", "step")
        continued.state[parameter] = {slot: stored.optimizer[f"{name}/{slot}"] for slot in slots}
    step(optimizer, theirs(IDS))
    step(continued, ours.logits({"inputs": IDS}))
    assert_close(ours.logits({"inputs": IDS})[..., :256], theirs(IDS))


def test_an_unknown_grouping_is_refused_only_when_the_optimizer_is_wanted(path):
    theirs = TheirGPT()
    optimizer = torch.optim.AdamW(list(theirs.parameters())[::-1])
    theirs(IDS).sum().backward()
    optimizer.step()
    torch.save({"model": theirs.state_dict(), "optimizer": optimizer.state_dict()}, path)
    assert read_model(path, hint=BYTES).optimizer == {}
    with pytest.raises(UserError, match="in an unknown way"):
        read_model(path, optimizer=True, hint=BYTES)
