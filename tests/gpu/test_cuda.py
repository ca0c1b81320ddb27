"""What only a CUDA device can show. None of it needs Ray."""

import warnings
from importlib.util import find_spec

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import raytrainer
from raytrainer.distributed.world import World
from tests.support import json_lines, series
from tests.training.support import on_nccl, spec_of, started, traced, train_in

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]


def losses(config):
    return series(raytrainer.train(config).dir)


@pytest.mark.parametrize(
    "keys",
    [{"precision": "float32"}, {"precision": "bfloat16"}, {"precision": "float16"}, {"compile": True}],
    ids=str,
)
def test_cuda_follows_the_cpu_with_dropout_on(tiny, keys):
    on_cpu = losses(tiny({"run.device": "cpu", "model.dropout": 0.1}))
    on_gpu = losses(tiny({"run.device": "cuda", "model.dropout": 0.1, "train": keys}, "gpu"))
    assert on_gpu == pytest.approx(on_cpu, rel=0.03)


@pytest.mark.skipif(not find_spec("liger_kernel"), reason="Liger is not installed")
@pytest.mark.parametrize("mlp", ["geglu", "swiglu"])
def test_ligers_kernels_follow_the_plain_ones(tiny, mlp, capsys):
    with_liger = losses(tiny({"model.mlp": mlp}))
    assert "Liger)" in capsys.readouterr().err
    assert with_liger == pytest.approx(
        losses(tiny({"model.mlp": mlp, "train.liger": False}, "plain")), rel=0.02
    )


@pytest.mark.skipif(not find_spec("pynvml"), reason="nvidia-ml-py is not installed")
def test_energy_is_measured_and_a_checkpoint_moves_to_the_cpu(tiny):
    run = raytrainer.train(tiny({"train.steps": 300})).dir
    assert json_lines(run)[-1]["energy/kwh"] > 0
    assert raytrainer.resume(run, {"run.device": "cpu", "train.steps": 302}).state == "finished"


@pytest.mark.parametrize("style", ["modern", "classic"])
def test_a_step_waits_for_the_gpu_once_and_attends_with_the_flash_kernel(tiny, style):
    keys = {"model.style": style, "train": {"liger": False, "micro_batch_size": 2, "precision": "bfloat16"}}
    steps = started(spec_of(tiny(keys)), World(torch.device("cuda")))
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION), warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        next(steps)
        torch.cuda.set_sync_debug_mode("warn")
        said.clear()
        try:
            next(steps)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert len([warning for warning in said if "called a synchronizing" in str(warning.message)]) == 1


def test_a_profile_shows_kernels_and_batches_that_come_from_pinned_memory(tiny):
    spans = traced(raytrainer.train(tiny({"train.profile": True})).dir)
    assert any(span.get("cat") == "kernel" for span in spans)
    assert any("Pinned -> Device" in span["name"] for span in spans)


def test_running_out_of_memory_names_the_keys(tiny):
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(2e8 / torch.cuda.get_device_properties(0).total_memory)
    try:
        with pytest.raises(raytrainer.RunFailed, match=r"ran out of memory; lower train\.micro_batch_size"):
            raytrainer.train(tiny({"model": {"layers": 8, "width": 1024}}))
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
@pytest.mark.parametrize(
    ("keys", "tolerance"),
    [({"precision": "float32"}, 5e-3), ({"compile": True, "activation_checkpointing": True}, 0.05)],
    ids=str,
)
def test_sharded_gpus_follow_ddp(tiny, keys, tolerance):
    runs = []
    for sharding in ("none", "full", "gradients"):
        spec = spec_of(tiny({"train": keys | {"sharding": sharding}, "sample.count": 1}, sharding))
        assert on_nccl(train_in, 2, spec) == [0, 0]
        runs.append(series(spec.folder.path))
    assert runs[1:] == [pytest.approx(runs[0], abs=tolerance)] * 2
