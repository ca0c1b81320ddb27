"""Runs the GPU tests, then measures the 124M and music presets beside transformers. It needs no Ray.

    python benchmarks/gpu.py [--presets gpt2 music] [--micro-batch-size N] [--no-tests]
    python benchmarks/gpu.py --tiny    # on any machine, to show that the command works

Each row is a process of its own that trains on random tokens, so nothing is downloaded. The peer is
transformers' GPT-2 with as many weights in each block, flash attention, the same precision, batch and
micro-batch, clipping and fused AdamW. Ours is a whole run, with its data reading and guards.
"""

import argparse
import multiprocessing
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from commands import metrics

import raytrainer
from raytrainer.api.dry_run import dry_run
from raytrainer.config import Config
from raytrainer.model import devices
from raytrainer.storage import Folder
from raytrainer.training import memory
from raytrainer.training.planning import plan_new

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
WARM_UP_STEPS = 3
TEXT = {"data": {"tokenizer": "bpe", "vocab_size": 50257}}  # with random data, a stand-in of GPT-2's size
MUSIC = {"data.tokenizer": "snac_44khz", "music.codebook_start": False}
PRESETS = {"gpt2": TEXT, "modern-124m": TEXT, "music": MUSIC}
TINY = {
    "model": {"layers": 1, "width": 32, "heads": 2, "context": 48},
    "train": {"batch_size": 4, "micro_batch_size": 2},
    "data.random": 10_000,
}


def ours(config: Config, compiled: bool) -> list[float]:
    """Tokens/s of each step."""
    with tempfile.TemporaryDirectory() as scratch:
        raytrainer.train(config.with_values({"run.dir": scratch, "train.compile": compiled}))
        return [line["speed/tokens_per_s"] for line in metrics(Path(scratch))[1:]]


def theirs(config: Config, compiled: bool) -> list[float]:
    from transformers import GPT2Config, GPT2LMHeadModel

    arch, plan = plan_new(config, Folder.at("unused")).task.architecture, dry_run(config)
    sizes = {"n_layer": arch.layers, "n_embd": arch.width, "n_head": arch.heads, "n_positions": arch.context}
    inner = arch.mlp_width * 3 // 2 if arch.mlp in ("geglu", "swiglu") else arch.mlp_width
    plain = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "bos_token_id": 0, "eos_token_id": 0}
    fast = {"activation_function": "gelu_pytorch_tanh", "attn_implementation": "sdpa", "use_cache": False}
    model = GPT2LMHeadModel(GPT2Config(vocab_size=arch.vocab_rows, n_inner=inner, **sizes, **plain, **fast))
    model.to(DEVICE).train()
    optimizer = torch.optim.AdamW(model.parameters(), config.optim.lr, fused=True)
    forward = torch.compile(model, dynamic=False) if compiled else model
    dtype, speeds = devices.pick_precision("auto", DEVICE), []
    scaler = torch.amp.GradScaler(DEVICE.type, enabled=dtype == torch.float16)
    for _ in range(plan.steps):
        began = time.perf_counter()
        batch = torch.randint(arch.vocab_size, (config.train.batch_size, arch.context), device=DEVICE)
        for ids in batch.split(plan.micro_batch_size):
            with devices.autocast(DEVICE, dtype):
                loss = forward(input_ids=ids, labels=ids).loss * len(ids) / len(batch)
            scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        loss.item()  # waits for the device
        speeds.append(plan.step_tokens / (time.perf_counter() - began))
    return speeds


def measure(trainer, config: Config, compiled: bool) -> tuple[list[float], int] | None:
    """The speeds and the peak memory, unless that was too much."""
    try:
        speeds = trainer(config, compiled)[WARM_UP_STEPS:]
    except (raytrainer.RunFailed, RuntimeError) as error:
        if not (memory.is_out_of_memory(error) or "out of memory" in str(error)):
            raise
        return None
    if DEVICE.type == "cuda":
        return speeds, torch.cuda.max_memory_allocated()
    return speeds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )


def rows_of(preset: str, config: Config, modes: list[bool]) -> list[str]:
    plan, rows = dry_run(config), []
    peak = devices.peak_flops(DEVICE, devices.pick_precision("auto", DEVICE))
    trainers = {"raytrainer": ours} | ({"transformers": theirs} if config.model.style == "classic" else {})
    for name, trainer in trainers.items():
        for compiled in modes:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                found = process.submit(measure, trainer, config, compiled).result()
            cells = ["out of memory", "", "", ""]
            if found:
                speeds, size = found
                speed, estimate = statistics.median(speeds), sum(plan.memory.values())
                cells = [
                    f"{speed:,.0f} ({min(speeds):,.0f} to {max(speeds):,.0f})",
                    f"{speed * plan.flops / plan.tokens / peak:.1%}",
                    f"{size / 1e9:.2f} GB",
                    f"{estimate / 1e9:.2f} GB" if trainer is ours and not compiled else "",
                ]
            rows.append(
                " | ".join(["", preset, f"{name}, {'compiled' if compiled else 'eager'}", *cells, ""]).strip()
            )
            print(rows[-1], file=sys.stderr)
    return rows


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--presets", nargs="+", choices=list(PRESETS), default=list(PRESETS))
    parser.add_argument("--steps", type=int, default=10, help="timed steps")
    parser.add_argument("--micro-batch-size", type=int)
    parser.add_argument("--eager", action="store_true", help="leave out the compiled rows")
    parser.add_argument("--no-tests", action="store_true")
    parser.add_argument("--tiny", action="store_true", help="models so small that the figures mean nothing")
    args = parser.parse_args()
    if DEVICE.type != "cuda" and not args.tiny:
        parser.error("there is no CUDA device; --tiny runs on the CPU")

    tests = [sys.executable, "-m", "pytest", "-q", "-rs", "tests/gpu"]
    failed = 0 if args.no_tests else subprocess.run(tests, cwd=Path(__file__).parent.parent).returncode
    keys = {
        "run": {"workers": 0, "device": DEVICE.type},
        "train": {"steps": WARM_UP_STEPS + args.steps, "micro_batch_size": args.micro_batch_size},
        "data.random": 10**7,
        "eval.windows": 2,
        "log.every": 1,
        "sample.count": 0,
    }
    rows = []
    for preset in args.presets:
        config = raytrainer.load_config(preset, PRESETS[preset] | keys).with_values(TINY if args.tiny else {})
        rows += rows_of(preset, config, [False] if args.eager else [False, True])
    print(
        f"\n{torch.cuda.get_device_name() if DEVICE.type == 'cuda' else 'CPU'}, torch {torch.__version__}\n"
    )
    print("| preset | trainer | tokens/s: median (range) | MFU | peak memory | estimate |")
    print("|---|---|---|---|---|---|", *rows, sep="\n")
    if failed:
        print("\nThe GPU tests FAILED; see above.")
    return failed


if __name__ == "__main__":
    sys.exit(main())
