"""Every key has the effect that it promises. A new key fails here until it has a case.

A case gives a value for the key, a way to watch the product (from watches.py), and what must follow: a
quantity that rises, falls, or becomes a stated value. So a key that is ignored, or wired backwards, fails.
"""

import ast
import functools
import json
import math
import operator
from typing import Any, NamedTuple

import pytest
import torch

from raytrainer.config.schema import flatten, key_types
from raytrainer.model.io import StoredModel
from raytrainer.model.loss import IGNORE
from raytrainer.storage import Folder
from tests.config.watches import (
    EARLIER,
    HOME,
    LINES,
    OTHER,
    QUIZ,
    RATES,
    RECORDS,
    STORY,
    benchmark,
    called,
    dpo,
    dpo_diverges,
    energy,
    exported,
    fails,
    fine,
    grokfast,
    guarded,
    inputs,
    music,
    music_run,
    planned,
    refused_by,
    requested,
    run,
    sampled,
    scheduled,
    shards,
    stepped,
    swept,
    told_to_ray,
    trials_at_once,
    written_to,
)
from tests.conftest import ROOT


class Case(NamedTuple):
    value: Any
    watch: Any
    quantity: Any
    holds: Any
    """Of the quantity without the value and with it."""
    start: dict


def rises(value, watch, quantity=lambda seen: seen, start=None):
    return Case(value, watch, quantity, operator.lt, start or {})


def falls(value, watch, quantity=lambda seen: seen, start=None):
    return Case(value, watch, quantity, operator.gt, start or {})


def becomes(value, watch, quantity, expected, start=None):
    return Case(value, watch, quantity, lambda before, after: before != expected == after, start or {})


def makes_true(value, watch, quantity=lambda seen: seen, start=None):
    return becomes(value, watch, lambda seen: bool(quantity(seen)), True, start)


def text_of(seen):
    return seen.tokenizer.decode(seen.examples["tokens"].ravel().tolist())


def is_inherited(name):
    def quantity(seen):
        source = StoredModel.read(Folder.at(EARLIER) / "checkpoints" / "step-00000003")
        return name in seen.model.weights() and seen.model.weights()[name].equal(source.weights[name])

    return quantity


def starts_from_seed_1(seen):
    (model := seen.task.build_model()).initialize(1)
    return model.embed.tokens.weight.equal(seen.model.embed.tokens.weight)


def turns(seen):
    """The sine of the angle by which each pair of channels turns from one position to the next."""
    return seen.model.rotaries[0].sin[1].chunk(2)[1]


def slowest_turn(seen):
    return turns(seen).min()


def reach(seen):
    """How many positions a change of the first token moves."""
    ids = seen.batch["inputs"][:1]
    moved = seen.model.hidden({"inputs": ids ^ (torch.arange(16) == 0)}) != seen.model.hidden({"inputs": ids})
    return moved.any(-1).sum()


def unevenness(seen):
    """How much the order of the earlier tokens matters to the last, as it cannot under even attention."""
    ids = seen.batch["inputs"]
    shuffled = torch.cat([ids[:, :-1].flip(1), ids[:, -1:]], dim=1)
    return (seen.model.hidden({"inputs": ids}) - seen.model.hidden({"inputs": shuffled}))[:, -1].norm()


def mlp_reads_the_embedding(seen):
    read = []
    seen.block.mlp_norm.register_forward_pre_hook(lambda _, inputs: read.extend(inputs))
    seen.model.hidden(seen.batch)
    return read[0].equal(seen.model.embed.tokens(seen.batch["inputs"]))


def scored(seen):
    return (seen.batch["targets"] != IGNORE).sum().item()


def blanked(seen):
    """The coarse codes that the model is not shown."""
    layout = seen.task.layout
    return (layout.coarse.codes(seen.batch["inputs"][:, : layout.keys.frames].numpy()) < 0).sum()


def corrupted(seen):
    layout = seen.task.layout
    return (layout.coarse.codes(seen.batch["inputs"][:, :4].numpy()) != seen.examples["coarse"]).sum()


def variety(text):
    return len(set(text))


def argument(name):
    return lambda call: call and call.kwargs[name]


def pruned(trials):
    return sum(trial.state == "pruned" for trial in trials)


QKV, EMBEDDING, HEAD = "blocks.0.attention.qkv.weight", "embed.tokens.weight", "head.out.weight"
LAST_IS_SECOND = {
    "tune": {
        "space": {"optim.lr": {"grid": [0.005, 0.08, 0.058]}},
        "trials": 3,
        "checks": 3,
        "baseline": False,
    }
}
ATTENDING = {"model.start": "gpt2", "model.token_shift": False}
LLAMA3 = {"model": {"rope_scaling": "llama3", "rope_factor": 2, "rope_context": 8}}
CLASSIC = {"model.style": "classic"}
WARM = {"init.model": EARLIER, "train.steps": 5}
LORA, ADAPTER = WARM | {"lora.rank": 2}, "blocks.0.attention.qkv"
SPLIT_PAIRS = {"data.path": str(HOME / "splits")}
MIXED = {"data.path": None, "data.mix": {STORY: 1, LINES: 9}}
NARROW = {"sample.top_k": 1, "sample.temperature": 9}
HOT = {"sample.temperature": 9}
WANDB, wandb_init = {"wandb.enabled": True}, called("wandb.init")
open_repository = refused_by("raytrainer.training.trackers.hub.open_repository")
ADAPTIVE = {"clip": {"mode": "adaptive", "window": 9}}
PANIC = ADAPTIVE | {"panic.enabled": True}
GROKFAST = {"grokfast": {"enabled": True, "ramp_steps": 1}}
RUINED = {"optim.lr": 30, "train.steps": 4, "rollback": {"patience": 1, "lr_factor": 1e-4, "limit": 1}}
KEEPING = {"checkpoint": {"every": 1, "keep": 1}, "rollback.patience": 1, "train.steps": 6}

QUIZZED = {"eval.benchmarks": [QUIZ], "eval.benchmark_max_tokens": 1}

CASES = {
    "run.dir": becomes(str(HOME / "named"), written_to, str, str(HOME / "named")),
    "run.seed": makes_true(1, planned, starts_from_seed_1),
    "run.workers": becomes(2, requested, lambda it: it.workers, 2),
    "run.device": becomes("cpu", requested, lambda it: it.gpus, 0),
    "run.gpus_per_worker": becomes(0.5, requested, lambda it: it.gpus, 0.5),
    "run.accelerator": becomes("H100", requested, lambda it: it.accelerator, "H100"),
    "run.threads": becomes(2, requested, lambda it: it.threads, 2),
    "run.ray_logs": makes_true(True, told_to_ray),
    "data.path": makes_true(LINES, planned, lambda it: it.tokenizer.end_of_text in it.examples["tokens"][:4]),
    "data.mix": rises(
        {STORY: 3, LINES: 1}, planned, lambda it: it.spec.corpus.sources["story"].weight, MIXED
    ),
    "data.random": becomes(9000, planned, lambda it: it.tokens["train"], 9000, {"data.random": 5000}),
    "data.tokenizer": becomes("char", planned, lambda it: it.tokenizer.kind, "char"),
    "data.vocab_size": rises(
        280, planned, lambda it: it.tokenizer.vocab_size, {"data": {"tokenizer": "bpe", "vocab_size": 260}}
    ),
    "data.val_path": rises(LINES, planned, lambda it: it.tokens["train"]),
    "data.special_tokens": falls(
        True, planned, lambda it: it.tokens["train"], {"data.path": str(HOME / "spelled.txt")}
    ),
    "data.packing": falls(False, planned, lambda it: "documents" in it.batch, SPLIT_PAIRS),
    "data.reader_version": falls(1, planned, lambda it: it.tokens["val"], SPLIT_PAIRS),
    "data.val_fraction": rises(0.2, planned, lambda it: it.tokens["val"]),
    "data.column": makes_true("loud", planned, lambda it: "THE" in text_of(it), {"data.path": RECORDS}),
    "data.max_bad_records": falls(1, fails, start={"data.path": str(HOME / "spoiled.jsonl")}),
    "data.encoding": makes_true(
        "cp437", planned, lambda it: "cafΘ" in text_of(it), {"data": {"path": OTHER, "encoding": "cp1252"}}
    ),
    "data.within_documents": makes_true(
        True, planned, lambda it: "documents" in it.batch, {"data.path": LINES}
    ),
    "data.coarse": becomes("2x9", fine, lambda it: it.tokenizer.coarse.size, 9),
    "data.fine": becomes("3x11", fine, lambda it: it.tokenizer.fine.size, 11),
    "data.frame_ratio": becomes(
        3, fine, lambda it: it.tokenizer.ratio, 3, {"data.path": str(HOME / "short")}
    ),
    "task.name": makes_true("wave", planned, lambda it: "previous" in it.batch),
    "music.softmax": becomes("full", music, lambda it: it.model.head.restricted, False),
    "music.codebook_start": falls(False, music, lambda it: it.model.embed.tokens.weight.norm()),
    "music.curriculum": falls(True, music, scored),
    "music.last_chunk_share": rises(0, music, scored, {"music.curriculum": True}),
    "music.tags": becomes(["b", "A"], music, lambda it: list(it.task.tags), ["a", "b"]),
    "fine.frames": becomes(3, fine, lambda it: it.examples["coarse"].shape[1], 3),
    "fine.delay": becomes(1, fine, lambda it: it.batch["targets"].shape[1], 8 + 2),
    "fine.last_weight": rises(1, fine, lambda it: it.model.head.loss_weights[-1]),
    "fine.keep_every": rises(2, fine, blanked),
    "fine.blank_last": rises(1, fine, blanked),
    "fine.drop_codebooks": rises(1, fine, blanked),
    "fine.corrupt": rises(0.5, fine, corrupted),
    "fine.coarse_as_fine": becomes(True, fine, lambda it: it.batch["targets"].shape[2], 2),
    "fine.hop": falls(4, fine, lambda it: it.task.prompt(it.examples["coarse"].reshape(-1, 2)).walk.windows),
    "wave.fan_in": rises(2, planned, lambda it: len(it.model.tree), {"task.name": "wave"}),
    "wave.drop": rises(0.9, planned, lambda it: (it.batch["previous"] < 0).sum(), {"task.name": "wave"}),
    "model.style": makes_true("classic", planned, lambda it: "positions.weight" in it.model.weights()),
    "model.size": becomes(2, planned, lambda it: len(it.model.norm.weight), 64),
    "model.layers": becomes(2, planned, lambda it: len(it.model.blocks), 2),
    "model.width": becomes(16, planned, lambda it: len(it.model.norm.weight), 16),
    "model.heads": becomes(1, planned, lambda it: len(it.block.attention.q_norm.weight), 32),
    "model.context": becomes(8, planned, lambda it: it.batch["inputs"].shape[1], 8),
    "model.dropout": makes_true(
        0.5,
        stepped,
        lambda it: (
            not it.module.model.hidden(it.batches[0]).equal(
                it.module.model.hidden({"inputs": it.batches[0]["inputs"]})
            )
        ),
    ),
    "model.kv_heads": becomes(1, planned, lambda it: len(it.model.weights()[QKV]), 32 + 16 + 16),
    "model.head_size": becomes(8, planned, lambda it: len(it.model.weights()[QKV]), 3 * 16),
    "model.positions": makes_true("learned", planned, lambda it: "positions.weight" in it.model.weights()),
    "model.rope_base": rises(
        2,
        planned,
        lambda it: sum(buffer[1].abs().sum() for name, buffer in it.model.named_buffers() if "sin" in name),
    ),
    "model.norm": makes_true("layer", planned, lambda it: it.model.norm(torch.rand(32)).mean().abs() < 1e-4),
    "model.rope_fraction": becomes(0.5, planned, lambda it: 2 * len(turns(it)), 8),
    "model.rope_scaling": rises("none", planned, slowest_turn, LLAMA3),
    "model.rope_factor": falls(8, planned, slowest_turn, LLAMA3),
    "model.rope_context": rises(10**6, planned, slowest_turn, LLAMA3),
    "model.rope_ramp": rises([1e-5, 2e-5], planned, slowest_turn, LLAMA3),
    "model.nope_layers": falls([0], planned, lambda it: len(it.model.rotaries)),
    "model.sliding_window": becomes(3, planned, reach, 3, ATTENDING),
    "model.global_layers": becomes([0], planned, reach, 16, ATTENDING | {"model.sliding_window": 3}),
    "model.sliding_rope_base": rises(2, planned, slowest_turn, {"model.sliding_window": 3}),
    "model.attention_scale": falls(1e-6, planned, unevenness, ATTENDING),
    "model.attention_softcap": falls(1e-6, planned, unevenness, ATTENDING),
    "model.logit_softcap": falls(0.01, planned, lambda it: it.model.logits(it.batch).max(), ATTENDING),
    "model.norm_position": rises("both", planned, lambda it: it.model.residual(it.batch).norm(), ATTENDING),
    "model.zero_centered_norm": becomes(True, planned, lambda it: it.model.norm.weight.sum(), 0),
    "model.qk_norm_across_heads": becomes(
        True, planned, lambda it: len(it.block.attention.q_norm.weight), 32
    ),
    "model.parallel_block": makes_true(True, planned, mlp_reads_the_embedding, ATTENDING),
    "model.scale_embeddings": rises(True, planned, lambda it: it.model.residual(it.batch).norm()),
    "model.dtype": becomes("float16", exported, lambda it: it.dtype, "float16"),
    "model.family": becomes("raytrainer", exported, lambda it: it.family, "raytrainer", CLASSIC),
    "model.norm_eps": falls(1, planned, lambda it: it.model.norm(torch.ones(32)).sum()),
    "model.qk_norm": makes_true(
        False, planned, lambda it: not any("q_norm" in name for name in it.model.weights())
    ),
    "model.bias": makes_true(True, planned, lambda it: "blocks.0.attention.qkv.bias" in it.model.weights()),
    "model.mlp": becomes("swiglu", planned, lambda it: len(it.block.mlp.up.weight), 2 * 4 * 32),
    "model.mlp_ratio": becomes(2, planned, lambda it: len(it.block.mlp.up.weight), 2 * 32),
    "model.tied": makes_true(
        True, planned, lambda it: it.model.head.out.weight is it.model.embed.tokens.weight
    ),
    "model.start": rises("gpt2", planned, lambda it: it.model.weights()[HEAD].norm()),
    "model.token_shift": makes_true(
        False, planned, lambda it: not any("shift" in name for name in it.model.weights())
    ),
    "model.ngram_rows": becomes(
        64, planned, lambda it: len(it.model.weights().get("embed.ngrams.weight", ())), 64
    ),
    "model.ngram_length": falls(
        2, stepped, lambda it: it.module.model.embed.ngrams.weight.any(1).sum(), {"model.ngram_rows": 4096}
    ),
    "model.value_embeddings": makes_true(1, planned, lambda it: "embed.values.weight" in it.model.weights()),
    "model.pad_vocab": becomes(True, planned, lambda it: len(it.model.weights()[HEAD]), 320),
    "init.model": makes_true(EARLIER, planned, is_inherited(QKV)),
    "init.strict": falls(False, fails, start=WARM | {"model.layers": 2}),
    "init.embeddings": falls(False, planned, is_inherited(EMBEDDING), WARM),
    "init.positions": falls(False, planned, is_inherited("positions.weight"), WARM),
    "init.optimizer": becomes(True, planned, lambda it: it.optimizer.state[f"{QKV}/step"].item(), 3, WARM),
    "dpo.beta": rises(0.5, dpo, lambda it: it.last["val/reward_margin"]),
    "dpo.label_smoothing": rises(0.4, dpo, lambda it: it.last["val/loss"]),
    "dpo.sft_weight": falls(10, dpo, lambda it: it.last["val/chosen_nll"]),
    "dpo.max_nll_rise": makes_true(0.01, dpo_diverges, start={"dpo.max_nll_rise": 100}),
    "lora.rank": rises(3, planned, lambda it: len(it.model.weights()[f"{ADAPTER}.lora_a"]), LORA),
    "lora.alpha": rises(40, run, lambda it: it.last["optim/grad_norm"], LORA),
    "lora.dropout": rises(0.9, run, lambda it: it.last["optim/grad_norm"], LORA),
    "lora.targets": becomes(["q"], planned, lambda it: len(it.optimizer.parameters), 2, LORA),
    "lora.base_precision": becomes("bfloat16", planned, lambda it: it.model.weights()[QKV].itemsize, 2, LORA),
    "init.step": becomes(True, planned, lambda it: it.step, 3, WARM),
    "train.steps": becomes(4, run, lambda it: it.last["step"], 4),
    "train.tokens": becomes(64, run, lambda it: it.last["data/tokens"], 64),
    "train.epochs": makes_true(0.05, run, lambda it: 0.05 <= it.last["data/epoch"] < 0.06),
    "train.batch_size": becomes(3, stepped, lambda it: len(it.batches[0]["inputs"]), 3),
    "train.micro_batch_size": becomes(1, stepped, lambda it: len(it.batches), 2),
    "train.sharding": becomes("full", shards, int, 4),
    "train.shard_group": becomes(2, shards, int, 2, {"train.sharding": "hybrid"}),
    "train.activation_checkpointing": becomes(True, stepped, lambda it: it.block_calls, 4),
    "train.recompute_every": becomes(
        2, stepped, lambda it: it.block_calls, 10, {"train.activation_checkpointing": True, "model.layers": 3}
    ),
    "train.deterministic": makes_true(True, stepped, lambda it: it.was_deterministic),
    "train.precision": becomes("bfloat16", stepped, lambda it: it.module.dtype, torch.bfloat16),
    "train.sampled_softmax": makes_true(4, refused_by("raytrainer.model.transformer.sampled_head_loss")),
    "train.compile": makes_true(True, refused_by("torch.compile")),
    "train.liger": becomes(
        False, refused_by("raytrainer.training.train_module.use_liger"), lambda call: call.args[0], False
    ),
    "train.max_minutes": becomes(1e-9, run, lambda it: it.status.state, "stopped"),
    "train.profile": makes_true(True, run, lambda it: "profiles" in it.names),
    "optim.name": makes_true(
        "adamw", stepped, lambda it: f"{QKV}/exp_avg" in it.state, {"optim.name": "muon"}
    ),
    "optim.options": falls({"eps": 1}, stepped, lambda it: it.moved[QKV], {"optim.name": "Adam"}),
    "optim.lr": rises(0.01, stepped, lambda it: it.moved[QKV]),
    "optim.embedding_optimizer": makes_true(
        "adagrad",
        stepped,
        lambda it: f"{EMBEDDING}/sum" in it.state,
        {"optim.name": "muon", "model.tied": False},
    ),
    "optim.embedding_lr_scale": becomes(0, stepped, lambda it: it.moved[EMBEDDING], 0),
    "optim.other_lr_scale": becomes(0, stepped, lambda it: it.moved[HEAD], 0),
    "optim.weight_decay": falls(50, stepped, lambda it: it.size[QKV]),
    "optim.decay_on": falls(
        "everything", stepped, lambda it: it.size["norm.weight"], {"optim.weight_decay": 50}
    ),
    "optim.betas": rises([0.1, 0.5], stepped, lambda it: it.state[f"{QKV}/exp_avg_sq"]),
    "optim.momentum": rises(0.1, stepped, lambda it: it.state[f"{QKV}/momentum"], {"optim.name": "muon"}),
    "schedule.kind": falls("cosine", scheduled, lambda rates: rates[30]),
    "schedule.warmup_steps": becomes(9, scheduled, lambda rates: rates.index(1), 9),
    "schedule.warmup_share": becomes(0.3, scheduled, lambda rates: rates.index(1), 30),
    "schedule.start": becomes(0.5, scheduled, lambda rates: rates[0], 0.5),
    "schedule.end": makes_true(0.5, scheduled, lambda rates: 0.5 < rates[-1] < 0.51),
    "schedule.decay_share": becomes(0.1, scheduled, lambda rates: rates.count(1), 89),
    "schedule.decay_end_step": becomes(50, scheduled, lambda rates: rates.index(rates[-1]), 50),
    "clip.mode": becomes("off", guarded, lambda it: set(it.clips), {None}),
    "clip.norm": becomes(2, guarded, lambda it: set(it.clips), {2}),
    "clip.percentile": rises(90, guarded, lambda it: it.clips[40], ADAPTIVE),
    "clip.window": rises(3, guarded, lambda it: it.clips[85], ADAPTIVE),
    "clip.min": becomes(0.5, guarded, lambda it: min(it.clips), 0.5, ADAPTIVE),
    "clip.max": becomes(0.2, guarded, lambda it: max(it.clips), 0.2, ADAPTIVE),
    "clip.after_warmup_share": becomes(2, guarded, lambda it: it.clips[:50].count(0.85), 40, ADAPTIVE),
    "panic.enabled": rises(True, guarded, lambda it: it.state.panics, ADAPTIVE),
    "panic.growth": falls(2, guarded, lambda it: it.state.panics, PANIC),
    "panic.lr_factor": falls(0.5, guarded, lambda it: it.state.lr_scale, PANIC),
    "panic.reset_share": rises(0.1, guarded, lambda it: it.state.optimizer_resets, PANIC),
    "grokfast.enabled": falls(True, guarded, lambda it: it.grokfast_at),
    "grokfast.alpha": falls(0.1, grokfast, lambda norms: norms[1], GROKFAST),
    "grokfast.gain": becomes(5, grokfast, lambda norms: norms[0], 6, GROKFAST),
    "grokfast.ramp_steps": falls(2, grokfast, lambda norms: norms[0], GROKFAST),
    "grokfast.ratio": becomes(2, guarded, lambda it: it.grokfast_at, math.inf, GROKFAST),
    "grokfast.validations": becomes(9, guarded, lambda it: it.grokfast_at, 80, GROKFAST),
    "grokfast.after_warmups": becomes(3, guarded, lambda it: it.grokfast_at, 60, GROKFAST),
    "skip.spikes": rises(True, guarded, lambda it: it.state.skips, {"skip.window": 20}),
    "skip.sigmas": rises(1, guarded, lambda it: it.state.skips, {"skip": {"spikes": True, "window": 20}}),
    "skip.window": becomes(
        128, guarded, lambda it: it.state.skips, 0, {"skip": {"spikes": True, "window": 20}}
    ),
    "rollback.enabled": becomes(False, guarded, lambda it: it.diverged_at, math.inf),
    "rollback.patience": falls(2, guarded, lambda it: it.diverged_at),
    "rollback.loss_ratio": rises(2, guarded, lambda it: it.diverged_at),
    "rollback.window": rises(8, guarded, lambda it: it.diverged_at),
    "rollback.lr_factor": becomes(2e-4, run, lambda it: it.last["guard/lr_scale"], 2e-4, RUINED),
    "rollback.pass_over": falls(1, run, lambda it: it.last["data/epoch"], RUINED),
    "rollback.limit": makes_true(0, fails, start=RUINED),
    "eval.every": becomes(2, run, lambda it: it.validated, [0, 2, 3]),
    "eval.every_in_warmup": becomes(1, run, lambda it: it.validated, [0, 1, 3], {"schedule.warmup_steps": 1}),
    "eval.tiers": becomes([[9, 2]], run, lambda it: it.validated, [0, 2, 3]),
    "eval.windows": becomes(
        3,
        refused_by("raytrainer.model.transformer.Transformer.forward"),
        lambda call: len(call.args[0]["inputs"]),
        3,
    ),
    "eval.train_windows": makes_true(2, run, lambda it: "train_eval/loss" in it.last),
    "eval.patience": becomes(2, run, lambda it: it.last["step"], 2, {"eval.every": 1, "optim.lr": 1e-30}),
    "eval.benchmarks": makes_true(
        [QUIZ], run, lambda it: "bench/quiz/accuracy" in it.last, {"eval.benchmark_max_tokens": 1}
    ),
    "eval.benchmark_every": becomes(2, run, lambda it: it.validated, [0, 2, 3], QUIZZED),
    "eval.benchmark_limit": becomes(1, benchmark, lambda it: len(it.items), 1),
    "eval.benchmark_shots": rises(1, benchmark, lambda it: len(it.sequences[0][0].ids)),
    "eval.benchmark_chat": makes_true(True, benchmark, lambda it: it.sequences[0][0].ids[0] == ord("<")),
    "eval.benchmark_max_tokens": becomes(
        2, refused_by("raytrainer.tasks.text.TextTask.prompt"), lambda call: call.args[1], 2, QUIZZED
    ),
    "eval.weighted": makes_true(
        False,
        run,
        lambda it: (
            2 * it.last["val/loss"] == pytest.approx(it.last["val/story/loss"] + it.last["val/lines/loss"])
        ),
        MIXED,
    ),
    "checkpoint.every": makes_true(2, run, lambda it: 2 in it.saved),
    "checkpoint.minutes": makes_true(1e-9, run, lambda it: 2 in it.saved),
    "checkpoint.keep": rises(5, run, lambda it: len(it.saved), KEEPING),
    "checkpoint.best_train": rises(
        True,
        run,
        lambda it: len(it.saved),
        {"eval.every": 1, "optim.lr": 1e-9, "checkpoint.keep": 1, "train.steps": 8},
    ),
    "checkpoint.every_eval": makes_true(
        True, run, lambda it: {2, 4} <= set(it.saved), KEEPING | {"eval.every": 2}
    ),
    "checkpoint.every_epoch": makes_true(
        True, run, lambda it: 3 in it.saved, KEEPING | {"train.batch_size": 100}
    ),
    "checkpoint.milestone": makes_true(2, run, lambda it: {2, 4} <= set(it.saved), KEEPING),
    "log.every": becomes(2, run, lambda it: it.logged, [0, 2, 3]),
    "log.layer_norms": makes_true(True, run, lambda it: "grad_norm/blocks.0" in it.last),
    "log.watts": falls(100, energy, start={"log.watts": 200}),
    "sample.every": becomes(1, run, lambda it: len(it.samples), 3, {"sample.count": 1}),
    "sample.count": becomes(2, run, lambda it: len(it.samples), 2),
    "sample.prompt": makes_true("Once", sampled, lambda text: text.startswith("Once")),
    "sample.max_tokens": falls(3, sampled, len),
    "sample.seconds": rises(
        0.2, music_run, lambda it: len(it.samples[-1]), {"sample": {"count": 1, "seconds": 0.1}}
    ),
    "sample.temperature": falls(0, sampled, variety, HOT),
    "sample.top_k": falls(1, sampled, variety, HOT),
    "sample.top_p": falls(0.01, sampled, variety, HOT),
    "sample.min_p": falls(1, sampled, variety, HOT),
    "sample.top_k_start": rises(200, sampled, variety, NARROW),
    "sample.top_k_tokens": falls(1, sampled, variety, NARROW | {"sample.top_k_start": 200}),
    "wandb.enabled": makes_true(True, wandb_init),
    "wandb.project": becomes("p", wandb_init, argument("project"), "p", WANDB),
    "wandb.entity": becomes("e", wandb_init, argument("entity"), "e", WANDB),
    "wandb.name": becomes("n", wandb_init, argument("name"), "n", WANDB),
    "wandb.group": becomes("g", wandb_init, argument("group"), "g", WANDB),
    "tensorboard.enabled": makes_true(True, run, lambda it: "tensorboard" in it.names),
    "hub.repo": becomes("a/b", open_repository, lambda call: call and call.args[0], "a/b"),
    "hub.private": becomes(False, open_repository, lambda call: call.args[1], False, {"hub.repo": "a/b"}),
    "tune.space": becomes(
        {"optim.weight_decay": RATES}, swept, lambda trials: list(trials[0].values), ["optim.weight_decay"]
    ),
    "tune.search": makes_true(
        "grid", swept, lambda trials: any(trial.values["optim.lr"] == pytest.approx(1e-3) for trial in trials)
    ),
    "tune.trials": becomes(1, swept, len, 1),
    "tune.runs": becomes(1, swept, len, 1),
    "tune.minutes": becomes(1e-9, swept, len, 0),
    "tune.concurrent": becomes(1, trials_at_once, int, 1),
    "tune.metric": rises("val/perplexity", swept, lambda trials: trials[0].loss),
    "tune.baseline": falls(False, swept, lambda trials: sum(trial.baseline for trial in trials)),
    "tune.checks": becomes(3, swept, lambda trials: len(trials[0].losses), 3),
    "tune.grid_points": becomes(
        2, swept, len, 2, {"tune": {"search": "grid", "trials": 3, "baseline": False}}
    ),
    "tune.asha": rises(True, swept, pruned, LAST_IS_SECOND | {"tune.reduction": 9}),
    "tune.reduction": falls(2, swept, pruned, LAST_IS_SECOND | {"tune.asha": True, "tune.reduction": 9}),
}

# These need a real cluster or service. The test that is named must set the key in its own body.
SHOWN_ELSEWHERE = {
    "data.normalize_loudness": "audio/test_prepare.py::test_tracks_get_one_loudness_unless_told",
    "data.tags": "audio/test_tags.py::test_a_model_learns_the_tags_of_its_folders",
    "delayed.code_noise": "audio/test_delayed.py::test_noise_replaces_only_inputs_with_near_codes",
    "delayed.code_width": "audio/test_delayed.py::test_codes_start_as_the_codec_has_them",
    "delayed.match": "audio/test_delayed.py::test_generation_gives_the_model_what_training_does",
    "sample.match_guidance": "audio/test_delayed.py::test_match_guidance_makes_the_music_repeat",
    "eval.prompts": "audio/test_metrics.py::test_the_end_of_a_run_eval_and_the_report_give_the_measures",
    "music.tag_dropout": "audio/test_guidance.py::test_training_hides_tags_at_times",
    "refine.strength": "audio/coarse_to_fine/test_nested.py::test_strength_scales_what_is_added",
    "refine.code_width": "audio/coarse_to_fine/test_nested.py::"
    "test_codes_start_at_the_distances_that_the_codec_gives_them",
    "sample.fill_window": "audio/test_music.py::test_samples_can_fill_the_window",
    "sample.guidance": "audio/test_guidance.py::test_guidance_extrapolates_from_the_untagged_logits",
    "model.max_context": "api/test_chat_templates.py::test_a_rotary_model_keeps_its_own_length",
    "eval.best_metric": "evaluation/test_benchmarks.py::"
    "test_a_benchmark_is_logged_decides_the_best_checkpoint_and_leaves_training_alone",
    "data.chat_template": "api/test_chat_templates.py::"
    "test_the_template_of_a_file_or_another_model_is_trained_with_and_exported",
    "run.hang_seconds": "cluster/test_chaos.py::"
    "test_a_two_worker_run_with_every_guard_survives_kills_and_a_hang_bit_for_bit",
    "run.max_restarts": "cluster/test_jobs.py::test_a_job_outlasts_two_nodes_stops_cleanly_and_goes_on",
    "task.options": "experiments/test_own_task.py::test_the_example_trains_scores_and_samples",
    "hub.format": "training/trackers/test_hub.py::test_milestones_are_pushed_and_the_best_ends_on_top",
    "hub.wait_minutes": "training/trackers/test_hub.py::"
    "test_a_hanging_upload_holds_up_neither_training_nor_the_end",
    "mlflow.enabled": "training/trackers/test_mlflow.py::test_a_resumed_run_is_one_mlflow_run",
    "mlflow.tracking_uri": "training/trackers/test_mlflow.py::test_a_resumed_run_is_one_mlflow_run",
    "mlflow.experiment": "training/trackers/test_mlflow.py::test_a_resumed_run_is_one_mlflow_run",
}


@pytest.fixture(scope="module", autouse=True)
def files():
    with inputs():
        yield


@functools.cache
def without_the_key(watch, start):
    return watch(json.loads(start))


def literals(nodes):
    return [node.value for node in nodes if isinstance(node, ast.Constant)]


def test_every_key_has_a_case():
    assert sorted([*CASES, *SHOWN_ELSEWHERE]) == sorted(key_types())


@pytest.mark.parametrize("key", SHOWN_ELSEWHERE)
def test_the_named_test_sets_the_key(key):
    file, name = SHOWN_ELSEWHERE[key].split("::")
    (test,) = (
        node
        for node in ast.parse((ROOT / "tests" / file).read_text()).body
        if getattr(node, "name", "") == name
    )
    keys = [word for node in ast.walk(test) if isinstance(node, ast.Dict) for word in node.keys]
    flags = [word for node in ast.walk(test) if isinstance(node, ast.Call) for word in node.args]
    assert key in literals(keys) or f"--{key}" in literals(flags)


@pytest.mark.slow
@pytest.mark.parametrize("key", CASES)
def test_the_key_has_its_effect(key):
    value, watch, quantity, holds, start = CASES[key]
    before = quantity(without_the_key(watch, json.dumps(flatten(start))))
    after = quantity(watch(flatten(start) | {key: value}))
    assert holds(before, after), (before, after)
