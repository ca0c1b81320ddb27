"""Training on CUDA. None of it needs Ray."""

import json
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

import raytrainer
from raytrainer.api.dry_run import dry_run
from raytrainer.distributed.world import World
from raytrainer.training.callbacks.base import Callback
from tests.gpu.support import IS_SIMULATED, NEEDS_CUDA, kernels_of, real, waits_of
from tests.music import tiny_delayed
from tests.pairs import nested_tracks, tiny_fine, tiny_refine, write_folders
from tests.preferences import made_up_pairs, tiny_dpo, write_base, write_records
from tests.support import TINY, assert_same_run, json_lines, series
from tests.training.support import new_trainer, on_nccl, spec_of, started, traced, train_in

pytestmark = NEEDS_CUDA

RANDOM_MUSIC = {"data": {"tokenizer": "snac_44khz", "random": 10_000}, "music.codebook_start": False}
SHORT = {"train.steps": 3, "eval.windows": 4}
LLAMA = {"width": 64, "heads": 4, "kv_heads": 2, "mlp": "swiglu", "qk_norm": False, "token_shift": False}
SUBWORD = {
    "model": {"ngram_rows": 64, "ngram_length": 2, "value_embeddings": 1},
    "optim.embedding_optimizer": "adagrad",
}


@pytest.fixture
def tiny(tiny):
    return lambda values=None, name="run": tiny(SHORT, name).with_values(values or {})


def losses(config):
    return series(raytrainer.train(config).dir)


@pytest.mark.parametrize(
    "keys",
    [
        real({"precision": "float32"}),
        {"precision": "bfloat16"},
        {"precision": "float16"},
        real({"compile": True}),
    ],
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
    """Makes the config of each kind of run. One that tunes takes any `model` keys for its base."""
    documents = tmp_path / "documents.jsonl"
    lines = text_file.read_text().splitlines()
    documents.write_text("".join(json.dumps({"text": line * (1 + len(line) % 3)}) + "\n" for line in lines))
    packed = {"data": {"path": str(documents), "within_documents": True}, "model": LLAMA | {"context": 64}}

    def make(kind, keys, name="run"):
        if kind.startswith("music"):
            own = TINY | SHORT | RANDOM_MUSIC | {"run.dir": str(tmp_path / name), "music.softmax": kind[6:]}
            return raytrainer.load_config("music", own).with_values(
                {"schedule.warmup_steps": 2, "model.context": 48} | keys
            )
        if kind == "delayed":
            return tiny_delayed(tmp_path / name, SHORT | {"music.tags": ["a"]} | keys)
        if kind == "fine":
            codes = tmp_path / "codes"
            return tiny_fine(codes if codes.exists() else write_folders(codes), tmp_path / name, SHORT | keys)
        if kind == "refine":
            codes = tmp_path / "codes"
            return tiny_refine(
                codes if codes.exists() else write_folders(codes, nested_tracks()),
                tmp_path / name,
                SHORT | keys,
            )
        if kind in ("lora", "dpo"):
            if not (tmp_path / "base").exists():
                write_base(tmp_path / "base", **keys.get("model", {}))
            records = [
                pair if kind == "dpo" else {"prompt": pair["prompt"], "completion": pair["chosen"]}
                for pair in made_up_pairs(120)
            ]
            own = {"task.name": "dpo" if kind == "dpo" else "text", "lora.rank": 4, "train.batch_size": 6}
            write_records(tmp_path / "pairs.jsonl", records)
            return tiny_dpo(tmp_path, tmp_path / name, SHORT | own).with_values(keys)
        kinds = {"wave": {"task.name": "wave"}, "packed": packed, "subword": SUBWORD}
        return tiny(kinds.get(kind, {"model.style": kind}), name).with_values(keys)

    return make


MOST_LAUNCHES = {
    "modern": 420,
    "subword": 520,
    "classic": 220,
    "packed": 400,
    "lora": 700,
    "dpo": 1150,
    "wave": 520,
    "fine": 460,
    "refine": 750,
    "delayed": 950,
    "music-full": 260,
    "music-level": 400,
}
"""Of an eager step of two micro-batches, on the simulated device."""
KINDS = list(MOST_LAUNCHES)


@pytest.mark.parametrize("kind", KINDS)
def test_every_task_follows_the_cpu_and_eval_repeats_its_validation(config_of, kind):
    on_cpu = raytrainer.train(config_of(kind, {"run.device": "cpu"}, "cpu")).dir
    on_gpu = raytrainer.train(config_of(kind, {"run.device": "cuda"})).dir
    for key in ("train/loss", "val/loss"):
        assert series(on_gpu, key) == pytest.approx(series(on_cpu, key), rel=0.03)
    assert raytrainer.evaluate(on_gpu)["val/loss"] == pytest.approx(
        min(series(on_gpu, "val/loss")), rel=0.02 if kind in ("lora", "dpo") else 1e-6
    )


@pytest.mark.parametrize("caps", [{}, {"attention_softcap": 1, "logit_softcap": 5}], ids=str)
def test_sliding_windows_and_soft_caps_follow_the_cpu_on_packed_documents(config_of, caps):
    model = {"layers": 2, "sliding_window": 8, "global_layers": [1], "attention_scale": 0.5, **caps}
    on_cpu = losses(config_of("packed", {"model": model, "run.device": "cpu"}, "cpu"))
    assert losses(config_of("packed", {"model": model, "run.device": "cuda"})) == pytest.approx(
        on_cpu, rel=0.03
    )


@pytest.mark.parametrize("kind", KINDS)
def test_a_step_waits_for_the_gpu_once_and_launches_few_kernels(config_of, kind):
    config = config_of(kind, {"train.micro_batch_size": 3, "train.precision": "bfloat16"})
    if kind == "subword":  # the recipe sets it before the device is known
        config = config.with_values({"train.sampled_softmax": 4})
    steps = started(spec_of(config), World(torch.device("cuda")))
    next(steps)
    searches = 2 * (kind == "lora")  # a frozen head looks for the scored positions of each micro-batch
    assert len(waits := waits_of(lambda: next(steps))) == 1 + searches, waits
    kernels = kernels_of(lambda: next(steps))
    assert any("flash" in name or "sdpa" in name for name in kernels)
    assert not IS_SIMULATED or len(kernels) <= MOST_LAUNCHES[kind]


def saved_bytes(model, batch):
    """What a forward pass keeps for the backward pass."""
    storages = {}

    def keep(tensor):
        storage = getattr(tensor, "values_on_host", tensor).untyped_storage()
        storages[storage.data_ptr()] = storage
        return tensor

    with (
        torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor),
        torch.autocast("cuda", torch.bfloat16),
    ):
        model(batch)
    return sum(storage.nbytes() for storage in storages.values())


@pytest.mark.parametrize("kind", KINDS)
def test_the_dry_run_knows_what_a_window_keeps_for_the_backward_pass(config_of, kind):
    keys = {
        "run.device": "cuda",
        "optim": {"name": "adamw", "embedding_optimizer": None},
        "train": {"micro_batch_size": 1, "liger": False, "precision": "bfloat16"},
    }
    config = config_of(kind, keys | {"model": {"layers": 4, "width": 128, "heads": 4}})
    saved = []
    for windows in (1, 2):
        spec = spec_of(config.with_values({"train.micro_batch_size": windows}))
        trainer = new_trainer(spec, World(torch.device("cuda")))
        saved.append(saved_bytes(trainer.model, trainer.batches.take(trainer.state)[0]))
    assert saved[1] - saved[0] == pytest.approx(dry_run(config).memory["activations"], rel=0.1)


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
    keys = {"train.deterministic": True, "train.steps": 10} | (
        {} if kind == "fine" else {"model.context": 1024}
    )
    broken = config_of(kind, keys)
    assert raytrainer.train(broken, callbacks=[StopAtFour()]).state == "stopped"
    assert_same_run(raytrainer.train(broken).dir, raytrainer.train(config_of(kind, keys, "whole")).dir)


def test_a_run_writes_its_samples(tiny):
    run = raytrainer.train(tiny({"sample.count": 2})).dir
    assert len(list(Path(run).glob("samples/*.txt"))) == 2


@pytest.mark.real_gpu
def test_a_profile_shows_kernels_and_batches_that_come_from_pinned_memory(tiny):
    spans = traced(raytrainer.train(tiny({"train.profile": True, "train.steps": 10})).dir)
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
