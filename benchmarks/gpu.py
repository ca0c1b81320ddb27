"""Measures training and decoding on one GPU, and whether a resume repeats the bits. It needs no Ray.

    python benchmarks/gpu.py [--models gpt2 music] [--micro-batch-size N] [--eager]
    python benchmarks/gpu.py --tiny --eager    # on any machine, to show that the command works

Each row is a process of its own that trains on random tokens, so nothing is downloaded. The processes
compile side by side, and are then timed one at a time. Ours is the trainer's whole step, with its data
reading and guards. The peer is transformers' GPT-2 with as many weights in each block, torch's attention,
the same precision, batch and micro-batch, clipping and fused AdamW.
"""

import argparse
import contextlib
import dataclasses
import io
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from commands import metrics

import raytrainer
from raytrainer.config import Config
from raytrainer.config.defaults import micro_batch_size
from raytrainer.distributed.world import World
from raytrainer.generation.engine import Engine
from raytrainer.generation.model import Model
from raytrainer.generation.request import GenerationRequest
from raytrainer.generation.sampling import Sampler
from raytrainer.model import devices
from raytrainer.model.io import StoredModel
from raytrainer.storage import Folder
from raytrainer.tasks.base import Prompt
from raytrainer.training import memory
from raytrainer.training.callbacks.base import Callback
from raytrainer.training.messages import LocalChannel
from raytrainer.training.planning import plan_new
from raytrainer.training.spec import TrainSpec
from raytrainer.training.trainer import Trainer

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
SPAWN = multiprocessing.get_context("spawn")
PARTS = ["training", "decoding", "resume"]
FAILED = "FAILED"
MEAN_DOCUMENT = 400
BYTES_A_PROCESS = 5e9  # of the GPU's memory

TEXT = {"data.tokenizer": "bpe", "data.vocab_size": 50257}  # with random data, a stand-in of GPT-2's size
LLAMA = {
    "model": {"context": 2048, "kv_heads": 4, "positions": "rotary", "norm": "rms", "bias": False}
    | {"mlp": "swiglu", "mlp_ratio": 3},
    "train.batch_size": 256,
    "data.within_documents": True,
}
MODELS = {
    "gpt2": ("gpt2", TEXT),
    "modern-124m": ("modern-124m", TEXT),
    "packed-llama": ("gpt2", TEXT | LLAMA),
    "music": ("music", {"data.tokenizer": "snac_44khz", "music.codebook_start": False}),
}
MODES = {
    "eager": {"train.compile": False},
    "eager, no Liger": {"train.compile": False, "train.liger": False},
    "compiled": {"train.compile": True},
    "compiled, deterministic": {"train.compile": True, "train.deterministic": True},
    "transformers, eager": {"train.compile": False},
    "transformers, compiled": {"train.compile": True},
}
ROWS = {
    "gpt2": [mode for mode in MODES if "Liger" not in mode],  # it has nothing that Liger computes
    "modern-124m": ["eager", "eager, no Liger", "compiled"],
    "packed-llama": ["eager", "eager, no Liger", "compiled"],
    "music": ["eager", "compiled"],
}
TINY = {
    "model": {"layers": 1, "width": 32, "heads": 2, "kv_heads": None, "context": 48},
    "train": {"batch_size": 4, "micro_batch_size": 2},
    "data.random": 10_000,
}


@dataclasses.dataclass
class Turns:
    """Lets the processes warm up together, and then gives each the GPU alone."""

    all_warm: Any
    timing: Any
    has_waited: bool = False

    def wait(self) -> None:
        if not self.has_waited:
            self.has_waited = True
            self.all_warm.wait()

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        self.wait()
        with self.timing:
            try:
                yield
            finally:
                torch.cuda.empty_cache()


def spec_of(config: Config) -> TrainSpec:
    return plan_new(config, Folder.at(config.run.dir)).spec()


def our_step(spec: TrainSpec) -> Callable[[], object]:
    if spec.config.data.within_documents:  # random tokens have no documents, so cut some
        collate = spec.task.batch

        def with_documents(*arguments: Any) -> dict[str, torch.Tensor]:
            batch = collate(*arguments)
            return batch | {"documents": (batch["inputs"] % MEAN_DOCUMENT == 0).cumsum(1)}

        spec.task.batch = with_documents
    trainer = Trainer(spec, World(DEVICE), LocalChannel())
    trainer.model.initialize(0)
    return lambda: trainer.train_step(trainer.batches.take(trainer.state))


def their_step(spec: TrainSpec) -> Callable[[], object]:
    from transformers import GPT2Config, GPT2LMHeadModel

    config, arch = spec.config, spec.task.architecture
    sizes = {"n_layer": arch.layers, "n_embd": arch.width, "n_head": arch.heads, "n_positions": arch.context}
    plain = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "bos_token_id": 0, "eos_token_id": 0}
    fast = {"activation_function": "gelu_pytorch_tanh", "attn_implementation": "sdpa", "use_cache": False}
    shape = GPT2Config(vocab_size=arch.vocab_rows, n_inner=arch.mlp_width, **sizes, **plain, **fast)
    with DEVICE:
        model = GPT2LMHeadModel(shape).train()
    optimizer = torch.optim.AdamW(model.parameters(), config.optim.lr, fused=True)
    forward = torch.compile(model, dynamic=False) if config.train.compile else model
    dtype = devices.pick_precision("auto", DEVICE)
    scaler = torch.amp.GradScaler(DEVICE.type, enabled=dtype == torch.float16)

    def step() -> None:
        batch = torch.randint(arch.vocab_size, (config.train.batch_size, arch.context), device=DEVICE)
        for ids in batch.split(micro_batch_size(config)):
            with devices.autocast(DEVICE, dtype):
                loss = forward(input_ids=ids, labels=ids).loss * len(ids) / len(batch)
            scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    return step


def seconds_of(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - began


def training(turns: Turns, model: str, mode: str, config: Config, steps: int) -> list[list[str]]:
    spec, is_ours = spec_of(config), "transformers" not in mode
    step = (our_step if is_ours else their_step)(spec)
    first = None
    if config.train.compile:
        with contextlib.suppress(torch.OutOfMemoryError):  # the others may hold the memory just now
            first = seconds_of(step)
        torch.cuda.empty_cache()
    with turns.alone():
        seconds_of(step)
        speeds = [spec.step_tokens / seconds_of(step) for _ in range(steps)]
    network, dtype = spec.task.build_model(), devices.pick_precision("auto", DEVICE)
    speed, size = statistics.median(speeds), torch.cuda.max_memory_allocated() if DEVICE.type == "cuda" else 0
    estimate = sum(memory.estimate(spec.config, network, memory.Placement(DEVICE.type, dtype, 1, 1)).values())
    cells = [
        f"{speed:,.0f} ({min(speeds):,.0f} to {max(speeds):,.0f})",
        f"{speed * network.flops_per_token() / devices.peak_flops(DEVICE, dtype):.1%}",
        f"{size / 1e9:.1f} GB",
        f"{estimate / 1e9:.1f} GB" if is_ours and not config.train.compile else "",
        f"{first:.0f} s" if first else "",
    ]
    return [[model, mode, *cells]]


def decoding(turns: Turns, model: str, mode: str, config: Config, tokens: int) -> list[list[str]]:
    """Tokens/s of whole calls, each with a new engine and so with the capture of its CUDA graphs."""
    task = spec_of(config).task
    network = task.build_model()
    network.initialize(0)
    transformer = Model(StoredModel(task.config, task.tokenizer, network.weights(), 0)).transformer

    def speed(sequences: int, sampler: Sampler, count: int = tokens) -> float:
        prompt = Prompt(list(range(20)), count)
        requests = [GenerationRequest(prompt, sampler, seed) for seed in range(sequences)]
        return sequences * count / seconds_of(lambda: Engine.for_requests(transformer, requests).run())

    samplers = {"temperature 1": Sampler(), "top-p 0.9": Sampler(top_p=0.9)}
    speed(1, Sampler(), 4), speed(16, Sampler(top_p=0.9), 4)
    with turns.alone():
        return [
            [model, name, *(f"{statistics.median(speed(n, how) for _ in range(3)):,.0f}" for n in (1, 16))]
            for name, how in samplers.items()
        ]


def measure(turns: Turns, work: Callable[..., list[list[str]]], model: str, mode: str, *rest: Any) -> Any:
    """The rows of `work`. One that fails says so, and holds up no other."""
    try:
        rows = work(turns, model, mode, *rest)
    except Exception as error:
        traceback.print_exc()
        rows = [[model, mode, "out of memory" if memory.is_out_of_memory(error) else FAILED]]
    turns.wait()
    print(*rows, sep="\n", file=sys.stderr)
    return rows


def measure_all(cases: list[tuple[Any, ...]]) -> list[list[list[str]]]:
    room = torch.cuda.get_device_properties(0).total_memory if DEVICE.type == "cuda" else 0
    together, found = max(1, int(room / BYTES_A_PROCESS)), []
    with SPAWN.Manager() as shared:
        for first in range(0, len(cases), together):
            group = cases[first : first + together]
            turns = Turns(shared.Barrier(len(group)), shared.Lock())
            with ProcessPoolExecutor(len(group), SPAWN) as processes:
                found += [done.result() for done in [processes.submit(measure, turns, *c) for c in group]]
    return found


class StopHalfway(Callback):
    def on_step(self, trainer: Trainer, metrics: Any) -> None:
        if trainer.step == trainer.config.train.steps // 2:
            trainer.stop()


def train_runs(compiler_cache: str, *runs: tuple[Config, list[Callback]]) -> None:
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = compiler_cache
    with contextlib.redirect_stderr(io.StringIO()), contextlib.redirect_stdout(io.StringIO()):
        for config, callbacks in runs:
            raytrainer.train(config, callbacks=callbacks)


def resume_difference(config: Config) -> str:
    """Compare an unbroken run with one that goes on in a new process, which also compiles anew."""
    with tempfile.TemporaryDirectory() as scratch:
        whole, broken = (config.with_values({"run.dir": f"{scratch}/{name}"}) for name in ("whole", "broken"))
        with ProcessPoolExecutor(1, SPAWN, max_tasks_per_child=1) as process:
            process.submit(train_runs, f"{scratch}/1", (whole, []), (broken, [StopHalfway()])).result()
            process.submit(train_runs, f"{scratch}/2", (broken, [])).result()
        keys = ("train/loss", "optim/grad_norm", "val/loss")
        one, other = (
            [line[key] for line in metrics(Path(run.run.dir)) for key in keys if key in line]
            for run in (whole, broken)
        )
    largest = max(abs(ours / theirs - 1) for ours, theirs in zip(one, other, strict=True))
    return f"differ by up to {largest:.0e} of their value" if largest else "the same bits"


def resumes(config: Config, eager_only: bool) -> list[list[str]]:
    short = {"model.layers": 2, "train": {"steps": 8, "batch_size": 4}, "schedule.warmup_steps": 1}
    modes = {
        f"{'compiled' if compiled else 'eager'}{', deterministic' * exact}": config.with_values(
            short | {"data.vocab_size": 4096, "train.compile": compiled, "train.deterministic": exact}
        )
        for compiled in (False, True)[: 2 - eager_only]
        for exact in (False, True)
    }
    with ThreadPoolExecutor(len(modes) if DEVICE.type == "cuda" else 1) as threads:
        return [list(row) for row in zip(modes, threads.map(resume_difference, modes.values()), strict=True)]


def show(titles: list[str], rows: list[list[str]]) -> None:
    print("", *(f"| {' | '.join(row)} |" for row in [titles, ["---"] * len(titles), *rows]), sep="\n")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=list(MODELS), default=list(MODELS))
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--steps", type=int, default=3, help="timed steps")
    parser.add_argument("--micro-batch-size", type=int)
    parser.add_argument("--eager", action="store_true", help="leave out the compiled rows")
    parser.add_argument("--tiny", action="store_true", help="models so small that the figures mean nothing")
    args = parser.parse_args()
    if DEVICE.type != "cuda" and not args.tiny:
        parser.error("there is no CUDA device; --tiny runs on the CPU")
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    scratch = tempfile.TemporaryDirectory()

    def config_of(model: str, mode: str) -> Config:
        keys = {
            "run": {"workers": 0, "device": DEVICE.type, "dir": scratch.name},
            "train": {"steps": args.steps + 2, "micro_batch_size": args.micro_batch_size},
            "data.random": 10**7,
            "eval.windows": 2,
            "log.every": 1,
            "sample.count": 0,
        }
        config = raytrainer.load_config(*MODELS[model]).with_values(keys | MODES[mode])
        return config.with_values(TINY if args.tiny else {})

    began, rows = time.monotonic(), [(model, mode) for model in args.models for mode in ROWS[model]]
    rows = [row for row in rows if "training" in args.parts and not (args.eager and "compiled" in row[1])]
    cases: list[tuple[Any, ...]] = [(training, *row, config_of(*row), args.steps) for row in rows]
    if "decoding" in args.parts:
        cases.append((decoding, "gpt2", "decoding", config_of("gpt2", "eager"), 8 if args.tiny else 256))
    found = measure_all(cases)
    print(f"\n{torch.cuda.get_device_name() if DEVICE.type == 'cuda' else 'CPU'}, torch {torch.__version__}")
    if rows:
        titles = ["model", "mode", "tokens/s: median (range)", "MFU", "peak memory", "estimate", "first step"]
        show(titles, [row for (row,) in found[: len(rows)]])
    if "decoding" in args.parts:
        show(["model", "sampler", "tokens/s, 1 sequence", "16 sequences"], found[-1])
    if "resume" in args.parts:
        show(
            ["a resumed run", "its losses and gradient norms"],
            resumes(config_of("gpt2", "eager"), args.eager),
        )
    print(f"\nThis took {time.monotonic() - began:.0f} s.")
    return int(any(FAILED in row for some in found for row in some))


if __name__ == "__main__":
    sys.exit(main())
