"""Training on CUDA. None of it needs Ray."""

import json
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

import raytrainer
from raytrainer.distributed.world import World
from raytrainer.training.callbacks.base import Callback
from tests.gpu.support import NEEDS_CUDA, kernels_of, real, waits_of
from tests.pairs import tiny_fine, write_folders
from tests.support import TINY, assert_same_run, json_lines, series
from tests.training.support import on_nccl, spec_of, started, traced, train_in

pytestmark = NEEDS_CUDA

RANDOM_MUSIC = {"data": {"tokenizer": "snac_44khz", "random": 10_000}, "music.codebook_start": False}
LLAMA = {"width": 64, "heads": 4, "kv_heads": 2, "mlp": "swiglu", "qk_norm": False, "token_shift": False}


def losses(config):
    return series(raytrainer.train(config).dir)


@pytest.mark.parametrize(
    "keys",
    [{"precision": "float32"}, {"precision": "bfloat16"}, {"precision": "float16"}, real({"compile": True})],
    ids=str,
)
def test_cuda_follows_the_cpu_with_dropout_on(tiny, keys):
    on_cpu = losses(tiny({"run.device": "cpu", "model.dropout": 0.1}))
    on_gpu = losses(tiny({"run.device": "cuda", "model.dropout": 0.1, "train": keys}, "gpu"))
    assert on_gpu == pytest.approx(on_cpu, rel=0.03)


@pytest.mark.skipif(not find_spec("liger_kernel"), reason="Liger is not installed")
@pytest.mark.parametrize("mlp", ["geglu", "swiglu"])
@pytest.mark.real_gpu
def test_ligers_kernels_follow_the_plain_ones(tiny, mlp, capsys):
    with_liger = losses(tiny({"model.mlp": mlp}))
    assert "Liger)" in capsys.readouterr().err
    assert with_liger == pytest.approx(
        losses(tiny({"model.mlp": mlp, "train.liger": False}, "plain")), rel=0.02
    )


@pytest.mark.skipif(not find_spec("pynvml"), reason="nvidia-ml-py is not installed")
@pytest.mark.real_gpu
def test_energy_is_measured_and_a_checkpoint_moves_to_the_cpu(tiny):
    run = raytrainer.train(tiny({"train.steps": 300})).dir
    assert json_lines(run)[-1]["energy/kwh"] > 0
    assert raytrainer.resume(run, {"run.device": "cpu", "train.steps": 302}).state == "finished"


@pytest.fixture
def config_of(tiny, text_file, tmp_path):
    """Makes the config of each kind of run."""
    documents = tmp_path / "documents.jsonl"
    lines = text_file.read_text().splitlines()
    documents.write_text("".join(json.dumps({"text": line * (1 + len(line) % 3)}) + "\n" for line in lines))
    packed = {"data": {"path": str(documents), "within_documents": True}, "model": LLAMA | {"context": 256}}

    def make(kind, keys, name="run"):
        if kind.startswith("music"):
            own = TINY | RANDOM_MUSIC | {"run.dir": str(tmp_path / name), "music.softmax": kind[6:]}
            return raytrainer.load_config("music", own).with_values(
                {"schedule.warmup_steps": 2, "model.context": 48} | keys
            )
        if kind == "fine":
            codes = tmp_path / "codes"
            return tiny_fine(codes if codes.exists() else write_folders(codes), tmp_path / name, keys)
        if kind == "lora":
            base = tmp_path / "base"
            raytrainer.train(tiny(packed | {"run.device": "cpu"}, base.name))
            return tiny(packed | {"init.model": str(base), "lora.rank": 4}, name).with_values(keys)
        kinds = {"wave": {"task.name": "wave"}, "packed": packed}
        return tiny(kinds.get(kind, {"model.style": kind}), name).with_values(keys)

    return make


KINDS = ["modern", "classic", "packed", "lora", "wave", "fine", "music-full", "music-level"]


@pytest.mark.parametrize("kind", KINDS)
def test_every_task_follows_the_cpu_and_eval_repeats_its_validation(config_of, kind):
    on_cpu = raytrainer.train(config_of(kind, {"run.device": "cpu"}, "cpu")).dir
    on_gpu = raytrainer.train(config_of(kind, {"run.device": "cuda"})).dir
    for key in ("train/loss", "val/loss"):
        assert series(on_gpu, key) == pytest.approx(series(on_cpu, key), rel=0.03)
    assert raytrainer.evaluate(on_gpu)["val/loss"] == pytest.approx(
        min(series(on_gpu, "val/loss")), rel=1e-3 if kind == "lora" else 1e-6
    )


@pytest.mark.parametrize("caps", [{}, {"attention_softcap": 1, "logit_softcap": 5}], ids=str)
def test_sliding_windows_and_soft_caps_follow_the_cpu_on_packed_documents(config_of, caps):
    model = {"layers": 2, "sliding_window": 8, "global_layers": [1], "attention_scale": 0.5, **caps}
    on_cpu = losses(config_of("packed", {"model": model, "run.device": "cpu"}, "cpu"))
    assert losses(config_of("packed", {"model": model, "run.device": "cuda"})) == pytest.approx(
        on_cpu, rel=0.03
    )


@pytest.mark.parametrize("kind", KINDS)
def test_a_step_waits_for_the_gpu_once_and_attends_with_a_fused_kernel(config_of, kind):
    config = config_of(kind, {"train.micro_batch_size": 2, "train.precision": "bfloat16"})
    steps = started(spec_of(config), World(torch.device("cuda")))
    next(steps)
    searches = 3 * (kind == "lora")  # a frozen head looks for the scored positions of each micro-batch
    assert len(waits := waits_of(lambda: next(steps))) == 1 + searches, waits
    assert any("flash" in name or "sdpa" in name for name in kernels_of(lambda: next(steps)))


@pytest.mark.parametrize("kind", ["packed", "lora"])
@pytest.mark.real_gpu
def test_packed_documents_compile_once_and_follow_eager(config_of, kind):
    keys = {"train": {"compile": True, "micro_batch_size": 2, "activation_checkpointing": kind == "lora"}}
    torch._dynamo.reset()
    with torch._dynamo.config.patch(error_on_recompile=True):
        compiled = losses(config_of(kind, keys))
    assert compiled == pytest.approx(losses(config_of(kind, {}, "eager")), rel=0.02)


class StopAtFour(Callback):
    def on_step(self, trainer, metrics):
        if trainer.step == 4:
            trainer.stop()


@pytest.mark.parametrize("kind", ["modern", "packed", "fine", "music-level"])
@pytest.mark.real_gpu
def test_a_deterministic_run_resumes_bit_for_bit(config_of, kind):
    keys = {"train.deterministic": True} | ({} if kind == "fine" else {"model.context": 1024})
    broken = config_of(kind, keys)
    assert raytrainer.train(broken, callbacks=[StopAtFour()]).state == "stopped"
    assert_same_run(raytrainer.train(broken).dir, raytrainer.train(config_of(kind, keys, "whole")).dir)


def test_a_run_writes_its_samples(tiny):
    run = raytrainer.train(tiny({"sample.count": 2})).dir
    assert len(list(Path(run).glob("samples/*.txt"))) == 2


@pytest.mark.real_gpu
def test_a_profile_shows_kernels_and_batches_that_come_from_pinned_memory(tiny):
    spans = traced(raytrainer.train(tiny({"train.profile": True})).dir)
    assert any(span.get("cat") == "kernel" for span in spans)
    assert any("Pinned -> Device" in span["name"] for span in spans)


@pytest.mark.real_gpu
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
