"""Ways to watch the product under some config values. None of them sees the config itself, or a clock."""

import contextlib
import io
import json
import math
import random
import re
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import raytrainer
from raytrainer.api.dry_run import dry_run
from raytrainer.cluster.resources import size_request
from raytrainer.convert.hf import read_hf, write_hf
from raytrainer.data.rng import KeyedRNG
from raytrainer.evaluation.benchmarks.prompts import encode_benchmarks
from raytrainer.model.io import StoredModel
from raytrainer.model.transformer import Block
from raytrainer.optim.schedule import Schedule
from raytrainer.storage import Folder
from raytrainer.training.guards import Guards
from tests.evaluation.support import chat_task, sum_items, write_items
from tests.music import tiny_music
from tests.pairs import made_up_tracks, tiny_fine, write_folders
from tests.preferences import furnish, tiny_dpo
from tests.support import TINY, json_lines, made_up_text
from tests.training.support import new_trainer, spec_of

_HOME = tempfile.TemporaryDirectory(prefix="raytrainer-keys-")
HOME = Path(_HOME.name)
STORY, OTHER, LINES, RECORDS, PAIRS, EARLIER = (
    str(HOME / name)
    for name in ("story.txt", "other.txt", "lines.jsonl", "records.jsonl", "pairs", "earlier")
)
QUIZ = str(HOME / "quiz.jsonl")
RATES = {"log_uniform": [1e-3, 0.1]}
SMALL = {"train.steps": 3, "train.batch_size": 2, "eval.windows": 2, "sample.max_tokens": 6}


@contextlib.contextmanager
def inputs():
    text = made_up_text(4000)
    Path(STORY).write_text(text)
    Path(OTHER).write_bytes(text.encode("cp1252"))
    Path(LINES).write_text("".join(json.dumps({"text": line}) + "\n" for line in text.splitlines()))
    records = ({"text": line, "loud": line.upper()} for line in text.splitlines())
    Path(RECORDS).write_text("".join(json.dumps(record) + "\n" for record in records))
    (HOME / "spelled.txt").write_text(text.replace("\n", "<|endoftext|>"))
    write_items(Path(QUIZ), sum_items(2))
    (HOME / "splits").mkdir()
    for name, count in {"train": 200, "validation": 100}.items():
        pairs = ({"prompt": f"{name[0]}{number}=", "completion": str(number)} for number in range(count))
        (HOME / "splits" / f"{name}.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    (HOME / "spoiled.jsonl").write_text(Path(LINES).read_text() + "{")
    write_folders(Path(PAIRS))
    furnish(HOME)
    write_folders(HOME / "short", made_up_tracks([2, 2, 2]))  # so short that two ratios fit
    with (
        mock.patch("raytrainer.training.callbacks.monitors.peak_flops", return_value=1e9),
        mock.patch("os.fsync"),
    ):
        raytrainer.train(text_config(EARLIER, {"model.style": "classic"}))
        yield


def text_config(run, values):
    return raytrainer.load_config(None, TINY | SMALL | {"data.path": STORY, "run.dir": run}).with_values(
        values
    )


def music_config(run, values):
    return tiny_music(run, SMALL).with_values(values)


def fine_config(run, values):
    return tiny_fine(PAIRS, run, SMALL).with_values(values)


def _scratch():
    return tempfile.mkdtemp(dir=HOME)


def run(values, make=text_config):
    """What a run leaves in its folder."""
    status = raytrainer.train(make(folder := Path(_scratch()), values))
    lines = json_lines(folder)
    return SimpleNamespace(
        status=status,
        last=lines[-1],
        logged=[line["step"] for line in lines],
        validated=[line["step"] for line in lines if "val/loss" in line],
        saved=sorted(int(path.name.split("-")[1]) for path in folder.glob("checkpoints/*")),
        samples=[path.read_bytes() for path in sorted(folder.glob("samples/*"))],
        names=[path.name for path in folder.iterdir()],
    )


def music_run(values):
    return run(values, music_config)


def dpo(values):
    return run(values, lambda folder, values: tiny_dpo(HOME, folder, {"train.steps": 2} | values))


def dpo_diverges(values):
    try:
        return not dpo({"rollback.limit": 0, "dpo.sft_weight": 0, "dpo.beta": 0.01, "optim.lr": 1} | values)
    except raytrainer.RunFailed:
        return True


def fails(values):
    try:
        return not run(values)
    except (raytrainer.UserError, raytrainer.RunFailed):
        return True


def planned(values, make=text_config):
    """A run before its first step: its data, its task, a large batch, and its model at the start."""
    trainer = new_trainer(spec := spec_of(make(_scratch(), values)))
    step, _ = trainer.module.initialize()
    dataset, stream = spec.task.training_dataset(spec.corpus), "coarse" if make is fine_config else "tokens"
    examples = dataset.read(torch.arange(64).numpy() % len(dataset))
    return SimpleNamespace(
        spec=spec,
        task=spec.task,
        tokenizer=spec.task.tokenizer,
        tokens={split: len(spec.corpus.stream(split, stream)) for split in ("train", "val")},
        examples=examples,
        batch=spec.task.batch(examples, KeyedRNG(0, 0, range(64))),
        model=trainer.model,
        block=trainer.model.blocks[0],
        optimizer=trainer.module.optimizer,
        step=step,
    )


def exported(values):
    """The architecture that is read back from an export for transformers."""
    seen, folder = planned(values), _scratch()
    write_hf(StoredModel(seen.spec.config, seen.tokenizer, seen.model.weights()), Folder.at(folder))
    return read_hf(Path(folder)).architecture


def music(values):
    return planned(values, music_config)


def fine(values):
    return planned(values, fine_config)


def stepped(values):
    """Two steps of a model whose every parameter has a gradient from the first."""
    trainer = new_trainer(spec_of(text_config(_scratch(), {"model.start": "gpt2"} | values)))
    before = {name: weight.clone() for name, weight in trainer.model.weights().items()}
    plain, modes = Block.forward, set()

    def watched(*inputs):
        modes.add(torch.are_deterministic_algorithms_enabled())
        return plain(*inputs)

    with mock.patch.object(Block, "forward", autospec=True, side_effect=watched) as forward:
        trainer = new_trainer(trainer.spec)
        for _ in range(2):
            batches = trainer.batches.take(trainer.state)
            report = trainer.train_step(batches)
    after, state = trainer.model.weights(), trainer.module.optimizer.state
    return SimpleNamespace(
        module=trainer.module,
        report=report,
        batches=batches,
        block_calls=forward.call_count,
        was_deterministic=modes == {True} and not torch.are_deterministic_algorithms_enabled(),
        moved={name: (after[name] - before[name]).norm().item() for name in after},
        size={name: weight.norm().item() for name, weight in after.items()},
        state={key: tensor.norm().item() for key, tensor in state.items()},
    )


def grokfast(values):
    """The norm of a steady gradient of norm 1, and then of none, one step after Grokfast has started."""
    module = new_trainer(spec_of(config := text_config(_scratch(), values))).module
    guards, norms = Guards(config, warmup=0, uniform_loss=9), []
    guards.state.grokfast.since = 0
    for size in (1.0, 0.0):
        module.model.norm.weight.grad = size * torch.eye(32)[0]
        norms.append(guards.check(1, 1.0, size, module.apply_grokfast).norm)
    return norms


def sampled(values):
    (sample,) = run({"sample.count": 1, "sample.max_tokens": 40} | values).samples
    return sample.decode()


def swept(values):
    keys = {"tune": {"trials": 2, "checks": 1, "search": "random", "space": {"optim.lr": RATES}}}
    return raytrainer.tune(text_config(_scratch(), keys).with_values(values)).trials


def guarded(values):
    """The guards' decisions on losses and norms that are noisy, then spike, then climb."""
    guards, draw = Guards(text_config(None, values), warmup=20, uniform_loss=9), random.Random(0)
    decisions = []
    for step in range(120):
        rise = 3 if step == 50 else math.exp(max(0, step - 70) / 40)
        loss, norm = 2 * rise * draw.gauss(1, 0.01), 0.3 * rise**2 * draw.gauss(1, 0.05)
        decisions.append(guards.check(step, loss, norm, amplify=lambda ramp: ramp))
        if step % 10 == 0:
            guards.starts_grokfast(step, 1.1 * loss)
    return SimpleNamespace(
        clips=[decision.clip for decision in decisions],
        diverged_at=next((step for step, decision in enumerate(decisions) if decision.diverged), math.inf),
        grokfast_at=math.inf if guards.state.grokfast.since is None else guards.state.grokfast.since,
        state=guards.state,
    )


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


def told_to_ray(values):
    with mock.patch("ray.init", side_effect=InterruptedError) as init, pytest.raises(InterruptedError):
        run(values | {"run.workers": 1})
    return init.call_args.kwargs["log_to_driver"]


def trials_at_once(values):
    """What a sweep on eight cores announces before it asks anything of Ray."""
    with (
        mock.patch("raytrainer.cluster.tune.tuner.RayTuner._start"),
        mock.patch("raytrainer.cluster.tune.tuner.nodes", **{"all_resources.return_value": [{"CPU": 8}]}),
        mock.patch("ray.init", side_effect=InterruptedError),
        mock.patch("raytrainer.cluster.ray_compat.autoscaler_limits", return_value=None),
        mock.patch("ray.remote", side_effect=InterruptedError),
        contextlib.redirect_stderr(io.StringIO()) as said,
        pytest.raises(InterruptedError),
    ):
        swept(values | {"run.workers": 1})
    return int(re.search(r"training (\d+) at a time", said.getvalue())[1])


def written_to(values):
    with contextlib.chdir(HOME):
        return raytrainer.train(text_config(None, values)).dir


def shards(values):
    return dry_run(
        text_config(_scratch(), {"run.workers": 4, "train.batch_size": 4} | values)
    ).placement.shards


def called(target):
    """The arguments of a run's first call of `target`, which then does nothing."""

    def watch(values):
        with mock.patch(target) as function:
            run(values)
        return function.call_args

    return watch


def benchmark(values):
    """The quiz, as a model with a chat template is asked it."""
    config = raytrainer.Config().with_values({"eval.benchmarks": [QUIZ]} | values)
    return encode_benchmarks(chat_task(), config.eval)[0]


def refused_by(target):
    """The arguments of a run's first call of `target`, at which the run ends."""

    def watch(values):
        with (
            mock.patch(target, side_effect=InterruptedError) as function,
            contextlib.suppress(InterruptedError),
        ):
            run(values)
        return function.call_args

    return watch
