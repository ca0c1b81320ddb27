"""Adapters go to peft and come from it with the same logits."""

import json
import shutil

import peft
import pytest
import torch
import transformers

import raytrainer
from raytrainer.api.dry_run import dry_run
from raytrainer.convert.loading import read_model
from raytrainer.tokenizers.portable import portable_files
from tests.convert.support import TEXT, assert_close, scramble, tiny_bpe
from tests.storage.hub_server import stand_in_hub

IDS = torch.arange(3, 27)[None]
SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
FAMILIES = {
    "llama": SIZES | {"num_key_value_heads": 2, "tie_word_embeddings": True},
    "phi3": SIZES | {"num_key_value_heads": 2},  # fused as ours are
    "gpt_neox": SIZES,  # fused head by head
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4},  # fused and transposed
}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A folder with a text, and a random model of each family."""
    home, tokenizer = tmp_path_factory.mktemp("peft"), tiny_bpe()
    (home / "text.txt").write_text(TEXT * 40)
    special = {"bos_token_id": 0, "eos_token_id": tokenizer.end_of_text, "pad_token_id": None}
    for family, settings in FAMILIES.items():
        config = transformers.AutoConfig.for_model(
            family, vocab_size=tokenizer.vocab_size, **special, **settings
        )
        scramble(transformers.AutoModelForCausalLM.from_config(config)).save_pretrained(home / family)
        for name, content in portable_files(tokenizer, 64).items():
            (home / family / name).write_bytes(content)
    return home


def tune(home, base, run, values=None):
    keys = {"init.model": base, "data.path": home / "text.txt", "run": {"dir": run, "workers": 0}}
    keys |= {"train": {"steps": 2, "batch_size": 2}, "model.context": 24, "optim.lr": 0.03, "lora.rank": 2}
    keys |= {"eval.windows": 1, "sample.count": 0}
    raytrainer.train(raytrainer.load_config(None, keys).with_values(values or {}))
    return run / "checkpoints" / "step-00000002"


@torch.no_grad()
def ours(model):
    return raytrainer.load(model, "cpu").transformer.logits({"inputs": IDS})


@torch.no_grad()
def theirs(adapter):
    return peft.AutoPeftModelForCausalLM.from_pretrained(adapter).eval()(IDS).logits


def made_by_peft(base, folder, **settings):
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    config = peft.LoraConfig(**{"r": 2, "target_modules": "all-linear", "task_type": "CAUSAL_LM"} | settings)
    model, generator = peft.get_peft_model(model, config), torch.Generator().manual_seed(0)
    for weight in filter(lambda weight: weight.requires_grad, model.parameters()):
        weight.data += 0.1 * torch.randn(weight.shape, generator=generator)
    model.save_pretrained(folder)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "targets"), [*((family, None) for family in FAMILIES), ("llama", "q,v"), ("gpt2", "v,down")]
)
def test_peft_loads_an_export_to_the_same_logits_and_so_do_we(home, tmp_path, family, targets):
    tuned = tune(home, home / family, tmp_path / "run", {"lora.targets": targets, "lora.alpha": 3})
    adapter = raytrainer.export(tuned, tmp_path / "adapter", "peft")
    assert (ours(tuned) - ours(home / family)).abs().max() > 0.1
    assert_close(theirs(adapter), ours(tuned))
    assert_close(ours(adapter), ours(tuned))


@pytest.mark.slow
def test_an_adapter_on_an_adapter_becomes_one_for_the_first_base(home, tmp_path):
    first = tune(home, home / "llama", tmp_path / "first", {"lora.targets": "q,up"})
    second = tune(home, first, tmp_path / "second", {"lora.rank": 3, "lora.alpha": 1})
    assert_close(theirs(raytrainer.export(second, tmp_path / "adapter", "peft")), ours(second))


@pytest.mark.slow
def test_an_adapter_keeps_to_its_commit_of_a_base_on_the_hub_and_can_be_pushed(home, tmp_path):
    with stand_in_hub(tmp_path):
        pinned = raytrainer.export(home / "llama", format="hf", push="ada/base")
        tuned = tune(home, "ada/base", tmp_path / "run")
        expected = ours(tuned)
        raytrainer.export(home / "gpt2", format="hf", push="ada/base")
        assert read_model(tuned).unmerged.base.model == f"hf://{pinned}"
        raytrainer.export(tuned, format="peft", push="ada/adapter")
        assert_close(ours("ada/adapter"), expected)


def test_a_dry_run_needs_no_weights(home, tmp_path):
    shutil.copytree(home / "llama", tmp_path / "base", ignore=shutil.ignore_patterns("*.safetensors"))
    keys = {"init.model": tmp_path / "base", "data.path": home / "text.txt", "train.steps": 2}
    planned = dry_run(raytrainer.load_config("lora", keys))
    model = transformers.AutoModelForCausalLM.from_pretrained(home / "llama")
    model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))
    assert (planned.parameters, planned.parameters + planned.frozen) == model.get_nb_trainable_parameters()


@pytest.mark.slow
@pytest.mark.parametrize("format", ["hf", "raytrainer"])
def test_the_other_formats_merge_and_need_no_base(home, tmp_path, format):
    base = raytrainer.export(home / "llama", tmp_path / "base")
    tuned = tune(home, base, tmp_path / "run")
    expected, merged = ours(tuned), raytrainer.export(tuned, tmp_path / "merged", format)
    (tmp_path / "base").rename(tmp_path / "gone")
    assert_close(ours(merged), expected)
    assert read_model(merged).config.lora.rank is None


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")  # peft's, about tied and saved embeddings
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *((family, {}) for family in FAMILIES),
        ("llama", {"use_rslora": True, "rank_pattern": {"q_proj": 5}, "alpha_pattern": {"mlp.up_proj": 3}}),
        ("llama", {"target_modules": ["embed_tokens", "lm_head", "v_proj"]}),
        ("llama", {"modules_to_save": ["lm_head", "input_layernorm"], "target_modules": ["o_proj"]}),
        ("gpt2", {"bias": "all", "layers_to_transform": [1], "target_modules": ["c_attn"]}),
    ],
)
def test_an_adapter_of_peft_loads_as_a_model(home, tmp_path, family, settings):
    adapter = made_by_peft(home / family, tmp_path, **settings)
    assert_close(ours(adapter), theirs(adapter))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"use_dora": True}, "sets use_dora, which is more than plain LoRA; merge it"),
        ({"init_lora_weights": "pissa"}, "sets init_lora_weights"),
        ({"peft_type": "IA3"}, "only LORA is read"),
        ({"lora_alpha": "much"}, "lora_alpha of its adapter_config.json takes a number"),
        ({"alpha_pattern": {"(a+)+": 1}}, "regular expression"),
        ({"base_model_name_or_path": None}, "names no base model"),
        ({"base_model_name_or_path": "{home}/gone"}, "needs its base model, but .*gone does not exist"),
        ({"base_model_name_or_path": "{home}/gpt2"}, "which its base model does not have"),
        ({"base_model_name_or_path": "{adapter}"}, "is an adapter too"),
    ],
)
def test_an_adapter_that_would_compute_something_else_is_refused(home, tmp_path, settings, message):
    file = made_by_peft(home / "llama", tmp_path) / "adapter_config.json"
    changed = json.dumps(json.loads(file.read_text()) | settings)
    file.write_text(changed.replace("{home}", str(home)).replace("{adapter}", str(tmp_path)))
    with pytest.raises(raytrainer.UserError, match=message):
        read_model(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"lora.rank": None}, "this has none"),
        ({"init.embeddings": False}, "trained embed.tokens.weight in full"),
        ({"model.rope_base": 500}, "changed model.rope_base"),
    ],
)
def test_a_run_that_is_more_than_an_adapter_is_not_exported_as_one(home, tmp_path, values, message):
    tuned = tune(home, home / "llama", tmp_path / "run", values)
    with pytest.raises(raytrainer.UserError, match=f"{message}.*--format hf"):
        raytrainer.export(tuned, tmp_path / "adapter", "peft")
    assert not list(tmp_path.glob("adapter/*"))
