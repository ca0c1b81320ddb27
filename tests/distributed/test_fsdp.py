"""FSDP in real gloo processes. Splitting a model must change nothing but the memory that it takes."""

import dataclasses
import errno
import os
import signal

import pytest
import torch

import raytrainer
from raytrainer.model.io import StoredModel
from raytrainer.storage.checkpoints import checkpoint_names
from raytrainer.training import checkpoint
from tests.music import tiny_music
from tests.pairs import tiny_fine, write_folders
from tests.support import assert_same_run, events, last_weights, series
from tests.training.support import EVERY_GUARD, on_gloo, spec_of, train_here, train_in, train_on_gloo

FULL = {"train.sharding": "full"}


def train_each(world, *jobs):
    for spec in jobs:
        train_in(world, spec)


def assert_follows(spec, reference, keys=("train/loss", "val/loss", "optim/grad_norm"), tolerance=1e-3):
    for key in keys:
        expected = series(reference.folder.path, key)
        assert expected
        assert series(spec.folder.path, key) == pytest.approx(expected, abs=tolerance), key


def samples(spec):
    folder = spec.folder / "samples"
    return {name: folder.read(name) for name in folder.names()}


@pytest.mark.slow
@pytest.mark.parametrize(("optimizer", "style"), [("muon", "modern"), ("adamw", "classic")])
def test_two_sharded_workers_follow_ddp(tiny, optimizer, style):
    keys = {
        "model": {"style": style, "layers": 2, "dropout": 0.1},
        "optim": {"name": optimizer, "weight_decay": 0.1},
        "log.layer_norms": True,
        "sample": {"count": 2, "every": 4, "max_tokens": 6},
        # The workers have 2 and 3 windows, so 1 and 2 passes; in validation 1 and 2 as well.
        "train": {"batch_size": 5, "micro_batch_size": 2},
        "eval": {"windows": 5, "every": 3},
    }
    ways = {
        "none": {},
        "full": {"train.activation_checkpointing": True},
        "gradients": {},
    }
    ddp, *sharded = (spec_of(tiny(keys | more | {"train.sharding": way}, way)) for way, more in ways.items())
    assert on_gloo(train_each, 2, ddp, *sharded) == [0, 0]
    for spec in sharded:
        assert "sharding over 2" in events(spec.folder.path, "start")[0]["text"]
        assert_follows(spec, ddp)
        assert_follows(spec, ddp, ["grad_norm/embed", "grad_norm/blocks.1"])
        torch.testing.assert_close(
            last_weights(spec.folder.path), last_weights(ddp.folder.path), atol=1e-3, rtol=0
        )
        assert len(samples(spec)) == 6
        assert samples(spec) == samples(ddp)


@pytest.mark.slow
def test_sharding_leaves_the_automatic_precision_as_it_is(tiny):
    keys = {"model.width": 128, "model.heads": 4, "eval.windows": 2}
    ddp, sharded = spec_of(tiny(keys)), spec_of(tiny(keys | FULL, "sharded"))
    assert on_gloo(train_each, 2, ddp, sharded) == [0, 0]
    assert_follows(sharded, ddp, ["train/loss", "val/loss"])


@pytest.mark.slow
def test_a_checkpoint_moves_between_all_ways_and_numbers_of_workers(tiny):
    keys = {"train.batch_size": 7, "train.micro_batch_size": 1, "eval.windows": 2, "sample.count": 1}
    keys |= {"train.steps": 12, "sample.every": 7, "sample.max_tokens": 4}
    unbroken, moved = spec_of(tiny(keys)), spec_of(tiny(keys, "moved"))
    train_here(unbroken)

    def segment(workers, stop_at, **train):
        spec = dataclasses.replace(moved, config=moved.config.with_values({"train": train}))
        assert train_on_gloo(spec, workers, stop_at=stop_at) == [0] * workers

    train_here(moved, stop_at=2)
    segment(3, 5, sharding="full")
    segment(4, 8, sharding="hybrid", shard_group=2)
    segment(2, 10)
    train_here(moved)
    assert [event["step"] for event in events(moved.folder.path, "resume")] == [2, 5, 8, 10]
    assert "4 x cpu (float32, hybrid sharding over 2)" in events(moved.folder.path, "resume")[1]["text"]
    assert_follows(moved, unbroken)
    assert samples(moved) == samples(unbroken)


def test_a_group_size_belongs_to_hybrid_sharding_alone(tiny):
    hybrid = tiny({"train": {"sharding": "hybrid", "shard_group": 3}})
    assert [hybrid.train.shards(workers, on_a_node=8) for workers in (2, 6, 7, 8)] == [2, 3, 7, 4]
    assert hybrid.with_values({"train.sharding": "none"}).train.shard_group is None
    with pytest.raises(raytrainer.UserError, match=r"train\.shard_group .* hybrid"):
        tiny(FULL | {"train.shard_group": 2})


@pytest.mark.slow
def test_every_guard_acts_as_in_one_process_and_a_kill_changes_no_bit(tiny):
    keys = EVERY_GUARD | FULL | {"train.steps": 56, "eval.windows": 4}
    alone, unbroken, killed = (spec_of(tiny(keys, name)) for name in ("alone", "unbroken", "killed"))
    train_here(alone)
    assert train_on_gloo(unbroken, 2) == [0, 0]
    assert train_on_gloo(killed, 2, die_at=44)[0] == -signal.SIGKILL
    assert train_on_gloo(killed, 2) == [0, 0]
    assert_same_run(unbroken.folder.path, killed.folder.path)
    for kind in ("skip", "rollback", "grokfast"):
        ours, expected = (
            [event["step"] for event in events(spec.folder.path, kind)] for spec in (unbroken, alone)
        )
        assert ours == expected != []
    assert_follows(unbroken, alone, ["val/loss"], tolerance=0.02)


@pytest.mark.slow
def test_every_task_starts_trains_and_samples_alike(tiny, tmp_path):
    keys = FULL | {
        "train.steps": 3,
        "eval.windows": 3,
        "sample": {"count": 1, "seconds": 0.1, "max_tokens": 4},
    }
    codes = write_folders(tmp_path / "codes")

    def jobs(name):
        configs = [
            tiny(keys | {"task.name": "wave"}, f"wave-{name}"),
            tiny_music(tmp_path / f"music-{name}", keys | {"music.codebook_start": True}),
            tiny_fine(codes, tmp_path / f"fine-{name}", keys),
        ]
        return [spec_of(config) for config in configs]

    alone, sharded = jobs("alone"), jobs("sharded")
    assert on_gloo(train_each, 2, *sharded) == [0, 0]
    for spec, reference in zip(sharded, alone, strict=True):
        train_here(reference)
        assert_follows(spec, reference)
        assert samples(spec).keys() == samples(reference).keys() != set()
    assert_follows(sharded[0], alone[0], ["wave/mix"])


@pytest.mark.slow
def test_half_precision_follows_float32(tiny):
    keys = {"model.style": "classic", "train.steps": 4, "sample": {"count": 1, "max_tokens": 4}}
    full = spec_of(tiny(keys))
    halves = [
        spec_of(tiny(keys | FULL | {"train.precision": name}, name)) for name in ("bfloat16", "float16")
    ]
    train_here(full)
    assert on_gloo(train_each, 2, *halves) == [0, 0]
    for half in halves:
        assert series(half.folder.path) != series(full.folder.path)
        assert_follows(half, full, tolerance=0.05)
        assert samples(half)


@pytest.mark.slow
def test_warm_starts_cross_between_sharded_and_whole(tiny, tmp_path):
    source = raytrainer.train(tiny({"model.style": "classic"}, "source")).dir
    init = {"model": source, "optimizer": True, "step": True}
    keys = FULL | {"init": init, "train.steps": 14, "model": {"context": 12, "pad_vocab": True}}
    alone, sharded = spec_of(tiny(keys, "alone")), spec_of(tiny(keys, "sharded"))
    raytrainer.export(source, tmp_path / "hf", format="hf")
    imported = spec_of(tiny(FULL | {"init.model": str(tmp_path / "hf"), "train.steps": 1}, "imported"))
    train_here(alone)
    assert on_gloo(train_each, 3, sharded, imported) == [0] * 3
    assert_follows(sharded, alone)
    assert series(imported.folder.path, "val/loss")[0] == pytest.approx(series(source, "val/loss")[-1])

    last = [spec.folder / "checkpoints" / "step-00000014" for spec in (alone, sharded)]
    assert "weights-3.safetensors" in last[1].names()
    again = [
        raytrainer.train(tiny({"init.model": str(start), "model.context": 12}, f"again-{number}")).dir
        for number, start in enumerate(last)
    ]
    assert series(again[1]) == pytest.approx(series(again[0]), abs=1e-3)


def _train_with(world, spec, environment):
    os.environ.update(environment)
    train_in(world, spec)


@pytest.mark.slow
def test_workers_save_to_an_object_store_and_others_go_on_from_it(tiny, s3):
    keys = FULL | {"train.steps": 4, "eval.windows": 3}
    alone, spec = spec_of(tiny(keys)), spec_of(tiny(keys | {"run.dir": s3}))
    train_here(alone)
    for workers, pause_at in ((2, 2), (3, None)):
        segment = dataclasses.replace(spec, pause_at=pause_at)
        assert on_gloo(_train_with, workers, segment, dict(os.environ)) == [0] * workers
    stored = StoredModel.read(spec.folder / "checkpoints" / "step-00000004")
    assert b'"resume"' in spec.folder.read("events.jsonl")
    torch.testing.assert_close(stored.weights, last_weights(alone.folder.path), atol=1e-3, rtol=0)


def _fill_disk_of_second(world, spec):
    def refuse(folder, file, tensors):
        if folder.name != "step-00000000":
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(folder, file, tensors)

    write = checkpoint.write_tensors
    if world.rank == 1:
        checkpoint.write_tensors = refuse
    with pytest.raises(raytrainer.RunFailed, match="No space left"):
        train_in(world, spec)


@pytest.mark.slow
def test_a_checkpoint_counts_only_if_every_worker_wrote_its_files(tiny):
    spec = spec_of(tiny(FULL | {"train.steps": 2}))
    assert on_gloo(_fill_disk_of_second, 2, spec) == [0, 0]
    assert checkpoint_names(spec.folder) == ["step-00000000"]
    assert StoredModel.read(spec.folder / "checkpoints" / "step-00000000", optimizer=True).optimizer


def _fail_within_a_sample(world, spec):
    from raytrainer.generation.kv_cache import KVCacheContext

    KVCacheContext.attend = None
    train_in(world, spec)


@pytest.mark.slow
def test_a_sample_that_fails_inside_a_block_leaves_the_run_as_it_was(tiny):
    keys = {"train.steps": 4, "model.layers": 2}
    alone, spec = (
        spec_of(tiny(keys)),
        spec_of(tiny(keys | FULL | {"sample": {"count": 1, "every": 2}}, "sharded")),
    )
    train_here(alone)
    assert on_gloo(_fail_within_a_sample, 2, spec) == [0, 0]
    assert [event["step"] for event in events(spec.folder.path, "sample_failed")] == [2, 4]
    assert_follows(spec, alone)
