"""Every key changes something. A new one fails here until it has a case.

A case says how to watch the product, from which values to start, and a value for the key that must change
what is seen. What is seen never includes the config itself, or a clock.
"""

import contextlib
import functools
import io
import json
import math
import random
import re
import tempfile
from pathlib import Path
from unittest import mock

import pytest

import raytrainer
from raytrainer.cluster.resources import size_request
from raytrainer.config.schema import flatten, key_types
from raytrainer.model.transformer import Transformer
from raytrainer.optim.schedule import Schedule
from raytrainer.training.guards import Guards
from tests.conftest import ROOT
from tests.music import tiny_music
from tests.pairs import made_up_tracks, tiny_fine, write_folders
from tests.support import TINY, json_lines, made_up_text

_HOME = tempfile.TemporaryDirectory(prefix="raytrainer-keys-")
HOME = Path(_HOME.name)
STORY, OTHER, LINES, RECORDS, PAIRS, EARLIER = (
    str(HOME / name)
    for name in ("story.txt", "other.txt", "lines.jsonl", "records.jsonl", "pairs", "earlier")
)
SMALL = {"train.steps": 3, "train.batch_size": 2, "eval.windows": 2, "sample.max_tokens": 6}


@pytest.fixture(scope="module", autouse=True)
def inputs():
    text = made_up_text(4000)
    Path(STORY).write_text(text)
    Path(OTHER).write_bytes(text.encode("cp1252"))
    Path(LINES).write_text("".join(json.dumps({"text": line}) + "\n" for line in text.splitlines()))
    records = ({"text": line, "loud": line.upper()} for line in text.splitlines())
    Path(RECORDS).write_text("".join(json.dumps(record) + "\n" for record in records))
    write_folders(Path(PAIRS))
    write_folders(HOME / "short", made_up_tracks([2, 2, 2]))  # so short that two ratios fit
    with (
        mock.patch("raytrainer.training.callbacks.monitors.peak_flops", return_value=1e9),
        mock.patch("os.fsync"),
    ):
        raytrainer.train(text_config(EARLIER, CLASSIC))
        yield


def text_config(run, values):
    return raytrainer.load_config(None, TINY | SMALL | {"data.path": STORY, "run.dir": run}).with_values(
        values
    )


def left_by(make_config, values):
    """What a run leaves in its folder."""
    run = Path(tempfile.mkdtemp(dir=HOME))
    state = raytrainer.train(make_config(run, values)).state
    timed = ("speed/", "time/", "energy/")
    lines = [{key: line[key] for key in line if not key.startswith(timed)} for line in json_lines(run)]
    samples = {file.name: file.read_bytes() for file in run.glob("samples/*")}
    return state, lines, samples, sorted(folder.name for folder in run.glob("checkpoints/*"))


def text(values):
    return left_by(text_config, values)


def fails(values):
    try:
        return not text(values)
    except (raytrainer.UserError, raytrainer.RunFailed):
        return True


def music(values):
    return left_by(lambda run, values: tiny_music(run, SMALL).with_values(values), values)


def fine(values):
    return left_by(lambda run, values: tiny_fine(PAIRS, run, SMALL).with_values(values), values)


def swept(values):
    keys = {"tune": {"trials": 2, "checks": 1, "search": "random", "space": {"optim.lr": RATES}}}
    result = raytrainer.tune(text_config(tempfile.mkdtemp(dir=HOME), keys).with_values(values))
    return [(trial.values, trial.state, trial.losses) for trial in result.trials]


def judged(values):
    """The guards' verdicts on losses and norms that are noisy, then spike, then climb."""
    guards, draw, seen = Guards(text_config(None, values), warmup=20, uniform_loss=9), random.Random(0), []
    for step in range(120):
        rise = 3 if step == 50 else math.exp(max(0, step - 70) / 40)
        loss, norm = 2 * rise * draw.gauss(1, 0.01), 0.3 * rise**2 * draw.gauss(1, 0.05)
        seen.append((guards.check(step, loss, norm, amplify=lambda ramp: ramp), guards.state.lr_scale))
        seen.append(step % 10 == 0 and guards.starts_grokfast(step, 1.1 * loss))
    return seen


def scheduled(values):
    return list(
        map(Schedule.of(text_config(None, {"train.steps": 100} | values).schedule, steps=100), range(100))
    )


def requested(values):
    nodes = [{"CPU": 8, "GPU": 2, "accelerator_type:H100": 1}]
    return size_request(
        text_config(None, {"run.workers": 1, "run.threads": None} | values).run, nodes, fixed=True
    )


def energy(values):
    with mock.patch("raytrainer.training.callbacks.monitors.time") as clock:
        clock.monotonic.side_effect = range(1000)
        return raytrainer.train(text_config(tempfile.mkdtemp(dir=HOME), values)).kwh


def passes(values):
    with mock.patch.object(Transformer, "forward", autospec=True, side_effect=Transformer.forward) as forward:
        text(values)
    return forward.call_count


def told_to_ray(values):
    with mock.patch("ray.init", side_effect=InterruptedError) as init, pytest.raises(InterruptedError):
        text(values | {"run.workers": 1})
    return init.call_args.kwargs["log_to_driver"]


def trials_at_once(values):
    """What a sweep on eight cores announces before it asks anything of Ray."""
    with (
        mock.patch("raytrainer.cluster.tune.tuner.RayTuner._start"),
        mock.patch("raytrainer.cluster.tune.tuner.nodes", **{"all_resources.return_value": [{"CPU": 8}]}),
        mock.patch("ray.init", side_effect=InterruptedError),
        mock.patch("raytrainer.cluster.tune.tuner._this_node", side_effect=InterruptedError),
        contextlib.redirect_stderr(io.StringIO()) as said,
        pytest.raises(InterruptedError),
    ):
        swept(values | {"run.workers": 1})
    return re.search(r"training (\d+) at a time", said.getvalue())[1]


def written_to(values):
    with contextlib.chdir(HOME):
        return raytrainer.train(text_config(None, values)).dir


RATES = {"log_uniform": [1e-3, 0.1]}
LAST_IS_SECOND = {
    "tune": {
        "space": {"optim.lr": {"grid": [0.005, 0.08, 0.058]}},
        "trials": 3,
        "checks": 3,
        "baseline": False,
    }
}
CLASSIC = {"model.style": "classic"}
WARM = {"init.model": EARLIER, "train.steps": 5}
MIXED = {"data.path": None, "data.mix": {STORY: 1, LINES: 9}}
SAMPLING = {"sample.count": 1, "sample.temperature": 1}
ADAPTIVE = {"clip": {"mode": "adaptive", "window": 9}}
PANIC = ADAPTIVE | {"panic.enabled": True}
GROKFAST = {"grokfast": {"enabled": True, "ratio": 0.1, "validations": 1, "ramp_steps": 1}, "eval.every": 1}
RUINED = {"optim.lr": 30, "train.steps": 4, "rollback": {"patience": 1, "lr_factor": 1e-4, "limit": 1}}
KEEPING = {"checkpoint": {"every": 1, "keep": 1}, "rollback.patience": 1, "train.steps": 6}

CASES = [
    (written_to, {}, {"run.dir": str(HOME / "named")}),
    (
        requested,
        {},
        {"run": {"workers": 2, "device": "cpu", "gpus_per_worker": 0.5, "accelerator": "H100", "threads": 2}},
    ),
    (
        text,
        {},
        {
            "run": {"seed": 1},
            "data": {"path": LINES, "tokenizer": "char", "val_fraction": 0.2},
            "task": {"name": "wave"},
            "model": {"style": "classic", "layers": 2, "width": 16, "heads": 1, "context": 8, "dropout": 0.5},
            "train": {"steps": 4, "tokens": 64, "epochs": 0.05, "batch_size": 3, "precision": "bfloat16"},
            "optim": {"name": "adamw", "lr": 0.01, "weight_decay": 0.5, "betas": [0.1, 0.5], "momentum": 0.1},
            "eval": {"every": 1, "tiers": [[9, 1]], "windows": 3, "train_windows": 2},
            "checkpoint": {"every": 1, "minutes": 1e-9, "milestone": 1},
            "log": {"every": 2, "layer_norms": True},
            "init": {"model": EARLIER},
            "sample": {"count": 1},
        },
    ),
    (
        text,
        {},
        {
            "model": {"kv_heads": 1, "head_size": 8, "positions": "learned", "rope_base": 2, "norm": "layer"},
            "optim": {"embedding_lr_scale": 1, "other_lr_scale": 0.5},
            "train": {"max_minutes": 1e-9},
        },
    ),
    (text, {}, {"model": {"norm_eps": 1, "qk_norm": False, "bias": True, "mlp": "gelu", "mlp_ratio": 2}}),
    (text, {}, {"model": {"tied": True, "start": "gpt2", "token_shift": False, "ngram_rows": 64}}),
    (text, CLASSIC, {"model.pad_vocab": True}),
    (text, {"model.ngram_rows": 64}, {"model.ngram_length": 2}),
    (text, {"model": {"layers": None, "width": None, "heads": None}}, {"model.size": 1}),
    (text, {"optim.weight_decay": 0.5}, {"optim.decay_on": "everything"}),
    (text, MIXED, {"data.mix": {STORY: 3, LINES: 1}, "eval.weighted": False}),
    (text, {"data.path": None, "data.random": 5000}, {"data.random": 9000}),
    (text, {"data.tokenizer": "bpe", "data.vocab_size": 260}, {"data.vocab_size": 280}),
    (text, {"data.path": RECORDS}, {"data.column": "loud"}),
    (text, {"data.path": OTHER, "data.encoding": "cp1252"}, {"data.encoding": "cp437"}),
    (text, {"data.path": LINES, "model.context": 64}, {"data.within_documents": True}),
    (text, {"task.name": "wave"}, {"wave": {"fan_in": 2, "drop": 0.9}}),
    (text, WARM, {"init": {"embeddings": False, "positions": False, "optimizer": True, "step": True}}),
    (fails, WARM | {"model.layers": 2}, {"init.strict": False}),
    (text, {"schedule.warmup_steps": 2}, {"eval.every_in_warmup": 1}),
    (text, KEEPING, {"checkpoint.keep": 5}),
    (text, KEEPING | {"eval.every": 2}, {"checkpoint.every_eval": True}),
    (text, KEEPING | {"train.batch_size": 100}, {"checkpoint.every_epoch": True}),
    (
        text,
        {"eval.every": 1, "optim.lr": 1e-9, "checkpoint.keep": 1, "train.steps": 8},
        {"checkpoint.best_train": True},
    ),
    (
        text,
        SAMPLING,
        {"sample": {"every": 1, "prompt": "A", "max_tokens": 3, "temperature": 0, "top_k": 1, "top_p": 0.01}},
    ),
    (text, SAMPLING, {"sample.min_p": 1}),
    (text, SAMPLING | {"sample.top_k": 1}, {"sample.top_k_start": 200}),
    (text, SAMPLING | {"sample": {"top_k": 1, "top_k_start": 200}}, {"sample.top_k_tokens": 1}),
    (text, GROKFAST, {"grokfast": {"alpha": 0.1, "gain": 5, "ramp_steps": 2}}),
    (text, RUINED, {"rollback": {"lr_factor": 2e-4, "pass_over": 1}}),
    (fails, RUINED, {"rollback.limit": 0}),
    (passes, {}, {"train.micro_batch_size": 1}),
    (told_to_ray, {}, {"run.ray_logs": True}),
    (trials_at_once, {}, {"tune.concurrent": 1}),
    (energy, {}, {"log.watts": 100}),
    (music, {}, {"music": {"softmax": "full", "codebook_start": False, "curriculum": True}}),
    (music, {"music.curriculum": True}, {"music.last_chunk_share": 0}),
    (music, {"sample": {"count": 1, "seconds": 0.1}}, {"sample.seconds": 0.2}),
    (fine, {}, {"data": {"coarse": "2x9", "fine": "3x11"}}),
    (fine, {"data.path": str(HOME / "short")}, {"data.frame_ratio": 3}),
    (fine, {}, {"fine": {"frames": 3, "delay": 1, "last_weight": 1, "keep_every": 2, "blank_last": 1}}),
    (fine, {}, {"fine": {"drop_codebooks": 1, "corrupt": 0.5, "coarse_as_fine": True}}),
    (fine, {"sample.count": 1}, {"fine.hop": 4}),
    (scheduled, {}, {"schedule": {"kind": "cosine", "warmup_steps": 9, "warmup_share": 0.3, "start": 0.5}}),
    (scheduled, {}, {"schedule": {"end": 0.5, "decay_share": 0.1, "decay_end_step": 50}}),
    (judged, {}, {"clip": {"mode": "off", "norm": 2}}),
    (judged, {}, {"rollback": {"enabled": False, "patience": 2, "loss_ratio": 2, "window": 8}}),
    (judged, {}, {"grokfast.enabled": True}),
    (
        judged,
        ADAPTIVE,
        {"clip": {"percentile": 90, "window": 6, "min": 0.5, "max": 0.2}, "panic.enabled": True},
    ),
    (judged, ADAPTIVE, {"clip.after_warmup_share": 2}),
    (judged, PANIC, {"panic": {"growth": 2, "lr_factor": 0.5, "reset_share": 0.1}}),
    (judged, {"skip.window": 20}, {"skip.spikes": True}),
    (judged, {"skip": {"spikes": True, "window": 20}}, {"skip": {"sigmas": 1, "window": 60}}),
    (judged, {"grokfast.enabled": True}, {"grokfast": {"ratio": 2, "validations": 9, "after_warmups": 4}}),
    (
        swept,
        {},
        {
            "tune": {
                "space": {"optim.weight_decay": RATES},
                "trials": 1,
                "runs": 1,
                "minutes": 1e-9,
                "checks": 3,
            }
        },
    ),
    (swept, {}, {"tune": {"search": "grid", "metric": "val/bits_per_byte", "baseline": False}}),
    (swept, {"tune": {"search": "grid", "trials": 3}}, {"tune.grid_points": 2}),
    (swept, LAST_IS_SECOND | {"tune.reduction": 9}, {"tune.asha": True}),
    (swept, LAST_IS_SECOND | {"tune.asha": True, "tune.reduction": 9}, {"tune.reduction": 2}),
]

# These act only on Ray, on several processes, on a GPU, on a service, or on memory and time.
SHOWN_ELSEWHERE = {
    "cluster/test_chaos.py": ["run.hang_seconds"],
    "cluster/test_tuner.py": ["run.max_restarts"],
    "experiments/test_own_task.py": ["task.options"],
    "gpu/test_cuda.py": ["train.liger"],
    "training/listeners/test_hub_push.py": ["hub.repo", "hub.format", "hub.private", "hub.wait_minutes"],
    "training/test_memory.py": ["train.sharding", "train.shard_group", "train.activation_checkpointing"],
    "training/test_step.py": ["train.compile", "train.profile"],
    "training/test_wandb_log.py": [
        "wandb.enabled",
        "wandb.project",
        "wandb.entity",
        "wandb.name",
        "wandb.group",
    ],
}
EACH_KEY = {
    key: (watch, start, value) for watch, start, changes in CASES for key, value in flatten(changes).items()
}


@functools.cache
def at_the_start(watch, start):
    return watch(json.loads(start))


def test_every_key_has_a_case():
    elsewhere = [key for keys in SHOWN_ELSEWHERE.values() for key in keys]
    assert sorted([*EACH_KEY, *elsewhere]) == sorted(key_types())
    for file, keys in SHOWN_ELSEWHERE.items():
        tests = (ROOT / "tests" / file).read_text()
        assert [key for key in keys if key not in tests and f"--{key.split('.')[1]}" not in tests] == []


@pytest.mark.parametrize("key", EACH_KEY)
def test_the_key_changes_something(key):
    watch, start, value = EACH_KEY[key]
    assert watch(flatten(start) | {key: value}) != at_the_start(watch, json.dumps(start))


@pytest.mark.parametrize("watch", dict.fromkeys(watch for watch, _, _ in CASES))
def test_a_key_that_does_nothing_would_be_caught(watch):
    assert watch({"wandb.project": "idle, while W&B is off"}) == at_the_start(watch, "{}")
