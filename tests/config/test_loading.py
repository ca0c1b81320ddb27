import re
import subprocess
import sys

import pytest

from raytrainer import Config, UserError, load_config
from raytrainer.config import preset_names, resolve_defaults
from raytrainer.config.changes import inherit
from raytrainer.config.model import ModelConfig
from raytrainer.config.schema import key_types, section_help, section_types


def from_yaml(tmp_path, text, encoding="utf-8"):
    (tmp_path / "mine.yaml").write_text(text, encoding=encoding)
    return load_config(tmp_path / "mine.yaml")


@pytest.mark.slow
@pytest.mark.parametrize("name", preset_names())
def test_every_preset_settles_and_survives_yaml(name, tmp_path):
    config = resolve_defaults(load_config(name))
    assert from_yaml(tmp_path, config.to_yaml()) == config == resolve_defaults(config)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_yaml_extends_a_preset_and_reads_values_as_people_write_them(tmp_path, encoding):
    text = "extends: nanogpt-cpu\r\noptim:\r\n  lr: 3e-4\r\ntrain.steps: 1e4\r\nclip: {mode: off}\r\n"
    config = from_yaml(tmp_path, text, encoding)
    assert (config.optim.lr, config.train.steps, config.clip.mode, config.model.layers) == (
        3e-4,
        10_000,
        "off",
        4,
    )


def test_flag_text_becomes_typed_values():
    values = {
        "optim.betas": "0.9,0.99",
        "model.bias": "no",
        "eval.windows": "null",
        "eval.tiers": "[[5.1, 9]]",
    }
    config = load_config(None, values)
    assert config.optim.betas == (0.9, 0.99)
    assert (config.model.bias, config.eval.windows, config.eval.tiers) == (False, None, ((5.1, 9),))


@pytest.mark.parametrize(
    ("values", "said"),
    [
        ({"optim.lrr": 1}, "did you mean optim.lr?"),
        ({"train.lr": 1}, "did you mean optim.lr?"),
        ({"modle": {"layers": 1}}, "did you mean model.layers?"),
        ({"train.steps": 1.5}, "train.steps takes a whole number of at least 1"),
        ({"train.steps": True}, "train.steps takes"),
        ({"optim.lr": "nan"}, "optim.lr takes a number above 0"),
        ({"model.dropout": 1}, "below 1"),
        ({"model.norm": "batch"}, "one of rms, layer"),
        ({"train.steps": 5, "train.epochs": 1}, "only one of"),
        ({"run.workers": 17}, "cannot share a train.batch_size of 16"),
        ({"run.device": "cpu", "run.gpus_per_worker": 1}, "run.device is cpu"),
        ({"train.steps": 5, "schedule.warmup_steps": 5}, "must be below train.steps"),
        ({"model.width": 100, "model.heads": 3}, "model.heads (3) must divide model.width (100)"),
        ({"model.heads": 4, "model.kv_heads": 3}, "model.kv_heads (3) must divide"),
        ({"model.head_size": 7}, "even head size"),
        ({"init.strict": False}, "set init.model"),
    ],
)
def test_a_mistake_is_named(values, said):
    with pytest.raises(UserError, match=re.escape(said)):
        resolve_defaults(load_config(None, values))


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("train:\n  steps: 1\ntrain:\n  batch_size: 2\n", "line 3: train is given twice"),
        ("train:\n\tsteps: 1\n", "line 2: YAML takes no tab"),
        ("extends:\xa0shakespeare\ntrain:\n  steps: 1\n", "no-break space"),
        ("# nothing\n", "is empty"),
        ("train: " + "[" * 600, "nested too deeply"),
        (
            "a0: &0 [x]\n" + "".join(f"a{n + 1}: &{n + 1} [*{n}, *{n}]\n" for n in range(60)),
            "over 100,000 values",
        ),
        ("train: &itself [*itself]\n", "over 100,000 values"),
        ("- 1\n", "must hold sections"),
        ("extends: mine.yaml\n", "extends itself"),
        ("extends: shakespear\n", "did you mean shakespeare?"),
        ("train: !!python/object/apply:os.getcwd []\n", "line 1"),
    ],
)
def test_a_bad_file_is_named(tmp_path, text, said):
    with pytest.raises(UserError, match=re.escape(said)):
        from_yaml(tmp_path, text)


def test_a_config_made_by_hand_is_checked_too():
    with pytest.raises(UserError, match=r"model\.layers takes"):
        Config(model=ModelConfig(layers=0))


def test_a_new_length_replaces_the_presets_and_a_warm_up_that_no_longer_fits():
    assert load_config("nanogpt-cpu", {"train.epochs": 2}).train.steps is None
    assert load_config("nanogpt-cpu", {"train.steps": 101}).schedule.warmup_steps == 100
    assert load_config("nanogpt-cpu", {"train.steps": 1}).schedule.warmup_steps is None


def test_a_key_outranks_the_source_model_which_outranks_the_defaults():
    config = resolve_defaults(
        load_config(None, {"model.layers": 7}), inherited={"layers": 2, "width": 48, "heads": 3}
    )
    assert (config.model.layers, config.model.width, config.model.mlp) == (7, 48, "relu2")


@pytest.mark.parametrize(("size", "shape"), [(1, (1, 32, 1)), (11, (6, 352, 11)), (24, (12, 768, 12))])
def test_the_dial_replaces_a_presets_shape(size, shape):
    model = resolve_defaults(load_config("modern-124m", {"model.size": size})).model
    assert (model.layers, model.width, model.heads) == shape


def test_the_default_model_is_that_of_size_3():
    assert resolve_defaults(load_config(None, {"model.size": 3})).with_values(
        {"model.size": None}
    ) == resolve_defaults(load_config())


def test_the_dial_sets_the_batchs_tokens_and_lowers_only_adamws_rate_for_matrices():
    config = resolve_defaults(load_config(None, {"model.size": "12", "model.context": "512"}))
    assert config.train.batch_size * 512 == 32_768
    assert (config.optim.lr, config.optim.embedding_lr_scale, config.optim.other_lr_scale) == (
        0.02,
        7.5,
        0.25,
    )
    adamw = resolve_defaults(load_config(None, {"model.size": 12, "optim.name": "adamw"})).optim
    assert (adamw.lr, adamw.lr * adamw.embedding_lr_scale) == (2.5e-4, 1e-3)


def test_keys_beside_or_after_the_dial_outrank_it_and_stay(tmp_path):
    config = load_config(None, {"model.size": 6, "train.batch_size": 5}).with_values({"model.layers": 7})
    config = resolve_defaults(config)
    assert (config.model.layers, config.model.width, config.train.batch_size) == (7, 192, 5)
    assert from_yaml(tmp_path, config.to_yaml()) == config
    assert inherit(load_config(None, {"train.batch_size": 5}), config).train.batch_size == 5


def test_a_percentile_makes_clipping_adaptive_unless_a_mode_is_named():
    assert load_config(None, {"clip.percentile": 20}).clip.mode == "adaptive"
    assert load_config(None, {"clip": {"percentile": 20, "mode": "fixed"}}).clip.mode == "fixed"


def test_every_key_has_help():
    assert [item.key for name in section_types() for item in section_help(name)] == list(key_types())


@pytest.mark.slow
def test_help_lists_every_key_without_importing_torch_or_ray():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "raytrainer", "train", "--help"],
        capture_output=True,
        text=True,
    )
    assert [key for key in key_types() if f"--{key} " not in done.stdout] == []
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "yaml" in imported
    assert not imported & {"torch", "ray", "numpy"}
