"""A training step of one classic GPT in raytrainer, transformers and litgpt.

    python benchmarks/step.py --threads 1

Needs the `bench` extra, and litgpt. Each contender has a process of its own, and they take their steps
in turns, so that a drift of the machine hits all alike. A step is the forward and backward pass, clipping
and fused AdamW. Ours goes through the real loop, with its data and guards.
"""

import argparse
import itertools
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from turns import Step, Timing, ratio, start_run, take_turns

LAYERS, HEADS, WIDTH, CONTEXT, VOCABULARY, BATCH = 6, 6, 384, 256, 50_304, 8
MATRIX_VALUES = 12 * LAYERS * WIDTH**2 + VOCABULARY * WIDTH
STEP_FLOPS = BATCH * CONTEXT * (6 * MATRIX_VALUES + 12 * LAYERS * WIDTH * CONTEXT)
PRODUCT_SIZE, PRODUCTS = 1024, 16


def ours(precision: str, compiled: bool, folder: Path) -> Step:
    import tokenizers

    words = [f"w{number}" for number in range(VOCABULARY - 1)]
    ids = {word: number for number, word in enumerate([*words, "<|endoftext|>"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(ids, unk_token=words[0]))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(["<|endoftext|>"])
    folder = Path(tempfile.mkdtemp(dir=folder))
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "words.txt").write_text(" ".join(words[at] for at in torch.randperm(len(words))))
    values = {
        "data": {"path": folder / "words.txt", "tokenizer": folder / "tokenizer.json"},
        "model": {"style": "classic", "layers": LAYERS, "heads": HEADS, "width": WIDTH, "context": CONTEXT},
        "train": {"steps": 1000, "batch_size": BATCH, "precision": precision, "compile": compiled},
        "optim": {"name": "adamw", "lr": 1e-4, "weight_decay": 0.01},
    }
    return start_run(None, values, folder)[1].__next__


def transformers(precision: str, compiled: bool, _: Path) -> Step:
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(
        vocab_size=VOCABULARY,
        n_positions=CONTEXT,
        n_embd=WIDTH,
        n_layer=LAYERS,
        n_head=HEADS,
        activation_function="gelu_pytorch_tanh",  # the same function as its default, in one kernel
        attn_implementation="sdpa",
        use_cache=False,
        **dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0),
    )
    model = GPT2LMHeadModel(config)
    return peer_step(model, lambda ids: model(ids[:, :-1], labels=ids[:, :-1]).loss, precision, compiled)


def litgpt(precision: str, compiled: bool, _: Path) -> Step:
    """It has no table of positions, so it gets none at all, and is otherwise the same model."""
    from litgpt import GPT, Config

    config = Config(
        block_size=CONTEXT,
        vocab_size=VOCABULARY,
        padded_vocab_size=VOCABULARY,
        n_layer=LAYERS,
        n_head=HEADS,
        n_embd=WIDTH,
        rotary_percentage=0.0,
        parallel_residual=False,
        gelu_approximate="tanh",
    )
    model = GPT(config)
    model.apply(model._init_weights)
    model.transformer.wte.weight = model.lm_head.weight

    def loss(ids: Tensor) -> Tensor:
        return F.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())

    return peer_step(model, loss, precision, compiled)


def peer_step(model: nn.Module, loss: Callable[[Tensor], Tensor], precision: str, compiled: bool) -> Step:
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-4, fused=True)
    loss = torch.compile(loss) if compiled else loss  # with the loss inside, so that it is fused too

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bfloat16"):
            value = loss(torch.randint(VOCABULARY, (BATCH, CONTEXT + 1)))
        value.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()

    return step


def products(precision: str) -> Step:
    matrix = torch.rand(PRODUCT_SIZE, PRODUCT_SIZE).to(getattr(torch, precision))
    result = torch.empty_like(matrix)
    return lambda: [len(torch.mm(matrix, matrix, out=result)) for _ in range(PRODUCTS)]


def print_table(timings: dict[str, Timing], precision: str) -> None:
    rate = PRODUCTS * 2 * PRODUCT_SIZE**3 / statistics.median(timings.pop("products").seconds)
    peers = [timing for name, timing in timings.items() if not name.startswith("ours")]
    fastest = min(peers or timings.values(), key=lambda timing: timing.median)
    print(f"| {precision} | tokens/s | against the fastest peer | peak memory, MB | of its memory ", end="")
    print(f"| of {rate / 1e9:.0f} GFLOP/s |\n|---|---|---|---|---|---|")
    for name, timing in timings.items():
        print(
            f"| {name} | {BATCH * CONTEXT / timing.median:.0f} | {ratio(fastest.seconds, timing.seconds)} "
            f"| {timing.peak_bytes / 1e6:.0f} | {timing.peak_bytes / fastest.peak_bytes:.0%} "
            f"| {STEP_FLOPS / timing.median / rate:.0%} |"
        )


def main() -> None:
    makers = {maker.__name__: maker for maker in (ours, transformers, litgpt)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--threads", type=int, default=1, help="the same for every contender")
    parser.add_argument("--precision", choices=["bfloat16", "float32"], default="bfloat16")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", nargs="+", choices=list(makers), default=list(makers))
    parser.add_argument("--modes", nargs="+", choices=["eager", "compiled"], default=["eager", "compiled"])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        contenders = {
            f"{name}, {mode}": (makers[name], args.precision, mode == "compiled", Path(scratch))
            for name, mode in itertools.product(args.only, args.modes)
        }
        timings = take_turns(
            {**contenders, "products": (products, args.precision)}, args.threads, args.rounds
        )
    print_table(timings, args.precision)


if __name__ == "__main__":
    main()
