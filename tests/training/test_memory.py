"""What a run says that it will take, what it takes, and how it ends when that is too much."""

import dataclasses
import re
import sys
import weakref
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import raytrainer
from raytrainer.api.dry_run import dry_run
from raytrainer.distributed.world import World
from raytrainer.model import tensors
from raytrainer.storage.checkpoints import checkpoint_name
from raytrainer.tasks.text import TextTask
from raytrainer.training.checkpoint import Checkpointer
from raytrainer.training.messages import LocalChannel
from raytrainer.training.run_dir import RunState
from raytrainer.training.state import TrainerState
from raytrainer.training.train_module import TrainModule
from tests.cluster.support import config_file
from tests.support import events, json_lines, last_weights
from tests.training.support import on_gloo, spec_of, started

SEVEN_BILLION = {"model": {"layers": 34, "width": 4096, "context": 2048}, "train.batch_size": 64}


class Allocations(TorchDispatchMode):
    """The most bytes that the tensors made inside have held at once."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = {}, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        for storage in (leaf.untyped_storage() for leaf in tree_leaves(result) if torch.is_tensor(leaf)):
            if id(storage) not in self.live:
                self.live[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.live.pop, id(storage))
        self.peak = max(self.peak, sum(self.live.values()))
        return result


def peak_of_a_step(config):
    spec = spec_of(config)
    with Allocations() as allocations:
        next(started(spec, World(torch.device("cpu"))))
    return allocations.peak


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"model.style": "classic", "train.precision": "bfloat16"},
        {"model.mlp": "swiglu", "train.activation_checkpointing": True},
        {"model.context": 2},
    ],
    ids=str,
)
def test_the_estimate_is_near_what_a_step_allocates(tiny, keys):
    sizes = {"model": {"layers": 4, "width": 64, "context": 64}, "train.batch_size": 16}
    config = tiny(sizes | {"train.micro_batch_size": 8, "train.precision": "float32"}).with_values(keys)
    parts = dry_run(config).memory
    del parts["a checkpoint being written"]
    assert sum(parts.values()) == pytest.approx(peak_of_a_step(config), rel=0.25)


@pytest.mark.slow
def test_activation_checkpointing_saves_memory_and_changes_no_weight(tiny):
    keys = {"model": {"layers": 4, "context": 64, "dropout": 0.1}, "train.steps": 2}
    plain, again = tiny(keys), tiny(keys | {"train.activation_checkpointing": True}, "again")
    assert peak_of_a_step(again) < 0.6 * peak_of_a_step(plain)
    torch.testing.assert_close(*(last_weights(raytrainer.train(config).dir) for config in (plain, again)))


def _growth(work):
    """By how many bytes the resident size rose at most."""

    def status(field):
        return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    Path("/proc/self/clear_refs").write_text("5")  # starts the peak anew
    before, result = status("VmRSS"), work()
    return status("VmHWM") - before, result


def _start_save_and_load(world, first, warm):
    tensors.PIECE_VALUES = 2**18  # as small beside this model as the real one is beside a large model

    def start(spec):
        run = TrainModule(spec, world)
        run.initialize()
        return run

    def save():
        checkpoints.save(name, 0, {"progress": TrainerState().state_dict()})
        checkpoints.wait()

    run = start(first)  # not measured, as it also loads code: a warm start does all that this one does
    checkpoints, name = Checkpointer(first, run, LocalChannel()), checkpoint_name(0, 0)
    saving, loading = _growth(save)[0], _growth(lambda: checkpoints.load(name))[0]
    warming, _ = _growth(lambda: start(warm))
    weights = 4 * sum(weight.numel() for weight in run.model.parameters())
    # A quarter of the weights and of Muon's momentum is half the weights: no room is left for all of them.
    assert max(saving, loading, warming) < weights, (saving, loading, warming, weights)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_no_worker_holds_the_whole_model_to_start_save_load_or_warm_start(tiny):
    first = spec_of(tiny({"model": {"layers": 6, "width": 384}, "train.sharding": "full"}))
    first.folder.write("metrics.jsonl", b"")
    RunState(str(first.corpus.folder), first.corpus.fingerprint, steps=1).write(first.folder)
    warm = first.config.with_values({"init.model": f"{first.folder}/checkpoints/step-00000000"})
    assert on_gloo(_start_save_and_load, 4, first, dataclasses.replace(first, config=warm)) == [0] * 4


def run_dry(config, capsys, *words):
    assert raytrainer.main(["train", config_file(config), "--dry-run", *words]) == 0
    assert not Path(config.run.dir).exists()
    return dict(re.split(r"\s{2,}", line.strip()) for line in capsys.readouterr().out.splitlines())


@pytest.mark.slow
@pytest.mark.parametrize("length", [{"train.epochs": 0.02}, {"train.tokens": 700}], ids=str)
def test_a_dry_run_foretells_the_run(tiny, capsys, length):
    said = run_dry(tiny(length), capsys)
    run = raytrainer.train(tiny(length)).dir
    last = json_lines(run)[-1]
    assert f"training {said['parameters']} parameters" in events(run, "start")[0]["text"]
    assert said["steps"] == f"{last['step']} of 96 tokens"
    assert said["tokens"].startswith(f"{last['data/tokens']} (")


def test_a_dry_run_plans_a_model_for_gpus_that_are_not_here(tiny, capsys):
    def weights(*words):
        config = tiny(SEVEN_BILLION | {"run": {"workers": 16, "device": "cuda"}})
        return run_dry(config, capsys, *words)["weights"]

    assert weights() == "27.4 GB"
    assert weights("--train.sharding", "full") == "1.7 GB"
    assert weights("--train.sharding", "hybrid", "--train.shard_group", "3") == "6.8 GB"  # groups of 4


def test_a_model_far_too_large_for_the_machine_is_refused_before_it_is_filled(tiny, monkeypatch):
    monkeypatch.setattr("raytrainer.training.memory.machine_memory", lambda: 10**8)
    with pytest.raises(
        raytrainer.RunFailed, match=r"needs about 0\.\d GB .* 0\.1 GB; .*train\.sharding full"
    ):
        raytrainer.train(tiny({"model": {"layers": 4, "width": 512}}))


@pytest.mark.parametrize("allocate", [lambda: torch.empty(2**60, dtype=torch.uint8), lambda: bytes(2**60)])
def test_running_out_of_memory_names_the_keys_that_are_left(tiny, monkeypatch, capsys, allocate):
    monkeypatch.setattr(TextTask, "measure", lambda *_: allocate())
    assert raytrainer.main(["train", config_file(tiny({"train.activation_checkpointing": True}))]) == 1
    said = capsys.readouterr().err.splitlines()[-1]
    assert said.startswith(
        "error: the run ran out of memory; lower train.micro_batch_size (now 6), or spread"
    )
