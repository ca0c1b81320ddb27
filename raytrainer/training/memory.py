"""How much memory a worker needs, worked out from the shapes alone, and what to do when it runs out."""

import contextlib
import math
import re
import socket
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from raytrainer.config import Config
from raytrainer.config.defaults import micro_batch_size
from raytrainer.distributed.world import World
from raytrainer.errors import RunFailed
from raytrainer.model.architecture import Architecture
from raytrainer.model.cuda_loss import CHUNK_BYTES
from raytrainer.model.kernels import LONGEST_PLAIN_ATTENTION
from raytrainer.model.loss import CHUNK_LOGITS
from raytrainer.model.tensors import PIECE_VALUES
from raytrainer.model.transformer import Transformer
from raytrainer.optim.muon import TURN_VALUES

_SAYS_OUT_OF_MEMORY = re.compile(
    "out of memory|can't allocate memory|not enough memory|ALLOC_FAILED|std::bad_alloc", re.IGNORECASE
)
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
_ESTIMATE_MARGIN = 1.25
_MUON_COPIES = 5  # the direction, its stack, the iterate, and two products


@dataclass(frozen=True)
class Placement:
    """How a run is spread, and over what."""

    device: str
    dtype: torch.dtype
    workers: int
    shards: int


def estimate(config: Config, model: Transformer, placement: Placement) -> dict[str, int]:
    """Bytes of rank 0's device at its fullest, by what they hold. `model` may be empty."""
    sizes = {name: weight.numel() for name, weight in model.named_parameters() if weight.requires_grad}
    matrices = sum(p.numel() for p in model.blocks.parameters() if p.ndim == 2 and p.requires_grad)
    frozen = sum(p.numel() * p.itemsize for p in model.parameters() if not p.requires_grad)
    total, muon = sum(sizes.values()), matrices if config.optim.name == "muon" else 0
    tables = sum(module.weight.numel() for module in model.modules() if isinstance(module, nn.Embedding))
    stateless = tables if config.optim.embedding_optimizer == "adagrad" else 0  # one value a row
    slots = 2 * (total - stateless) - muon + (total if config.grokfast.enabled else 0)
    state = {"weights": total, "gradients": total, "optimizer": slots}
    parts = {"frozen weights": frozen // placement.shards}
    parts |= {name: 4 * values // placement.shards for name, values in state.items()}

    windows = micro_batch_size(config, placement.workers)
    tokens = windows * model.arch.context
    kept, passing = _activations(config, model.arch, placement)
    in_a_pass = {
        "activations": tokens * kept,
        "temporaries": max(tokens * passing, _loss(model, tokens, placement)),
        "working copies": _working_copies(config, model, placement),
    }
    turn = min(muon // placement.shards, max(TURN_VALUES[placement.device], *sizes.values()))
    parts |= max(in_a_pass, {"Muon's work": 4 * _MUON_COPIES * turn}, key=lambda part: sum(part.values()))
    if placement.device == "cpu":  # on a GPU that is the host's memory
        stored = parts["weights"] + parts["optimizer"]
        parts["a checkpoint being written"] = stored + 2 * min(parts["optimizer"], 4 * PIECE_VALUES)
    return {name: size for name, size in parts.items() if size}


def _activations(config: Config, arch: Architecture, placement: Placement) -> tuple[int, int]:
    """Bytes a token, if not compiled: those kept for the backward pass, and those that a block adds in it."""
    size, width = placement.dtype.itemsize, arch.width
    queries, keys = arch.heads * arch.head_size, arch.kv_heads * arch.head_size
    before_each_half = (4 + size + 8 * arch.token_shift + bool(arch.dropout)) * width
    normed_and_turned = (4 if placement.device == "cuda" else 8) * arch.qk_norm + size * (
        arch.positions == "rotary"
    )
    attention = (2 * size + normed_and_turned) * (queries + keys)
    if config.task.name == "dpo":  # it attends over rows of twice the length, with the prompt in each answer
        attention += 2 * size * (queries + keys)
    if arch.attention_softcap:  # the scores' tanh and softmax in float32, and in half precision a copy
        attention += (8 + size % 4) * arch.heads * arch.context
    elif (placement.device, placement.dtype) == (
        "cpu",
        torch.bfloat16,
    ) and arch.context <= LONGEST_PLAIN_ATTENTION:
        attention += size * arch.heads * arch.context
    mlp = (
        size * arch.mlp_width * {"geglu": 4, "swiglu": 3 if placement.device == "cpu" else 4}.get(arch.mlp, 2)
    )
    post_norms = 8 * width * (arch.norm_position != "pre")
    block = 2 * before_each_half + attention + mlp + post_norms
    ends = 3 * 4 * width
    if config.train.activation_checkpointing:
        again = len(range(0, arch.layers, config.train.recompute_every or 1))
        return ends + 4 * width * again + block * (arch.layers - again), block + mlp // 2
    return ends + block * arch.layers, mlp // 2


def _loss(model: Transformer, tokens: int, placement: Placement) -> int:
    """One chunk of logits, their softmax, and the head's gradient or, if it is frozen, a cast of it."""
    head = sum(weight.numel() for weight in model.head.parameters())
    logits, size = tokens * head // model.arch.width, placement.dtype.itemsize
    beside = sum(
        p.numel() * (4 if p.requires_grad else placement.dtype.itemsize * (p.dtype != placement.dtype))
        for p in model.head.parameters()
    )
    if placement.device == "cuda":  # the gradient overwrites the logits, in chunks of equal size
        cast = size * _trained(model.head) * (size < 4)
        return logits * size // math.ceil(logits * size / CHUNK_BYTES) + beside + cast
    return min(logits, CHUNK_LOGITS[placement.device]) * (8 + size) + beside


def _working_copies(config: Config, model: Transformer, placement: Placement) -> int:
    """Weights in half precision, or put together from their shards, and gradients that are not yet sent."""
    size = placement.dtype.itemsize
    blocks = [sum(weight.numel() for weight in block.parameters()) for block in model.blocks]
    ends = sum(weight.numel() for weight in model.parameters()) - sum(blocks)
    if placement.shards == 1:
        return 0 if size == 4 else size * _trained(model.blocks)
    whole = sum(blocks) if config.train.sharding == "gradients" else sum(sorted(blocks)[-2:])
    trained_ends = _trained(model) - _trained(model.blocks)
    unsent = max(trained_ends, *map(_trained, model.blocks))
    return size * whole + 4 * (ends + trained_ends) + 4 * max(ends, *blocks) + 8 * unsent


def _trained(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters() if weight.requires_grad)


def require_room(config: Config, model: Transformer, placement: Placement, world: World) -> None:
    """All workers must call it. A system that runs out kills without a word, so a CPU is checked first."""
    if placement.device != "cpu":
        return
    neighbours = world.all_gather(socket.gethostname()).count(socket.gethostname())
    parts = estimate(config, model, placement)
    saving = parts.pop("a checkpoint being written")
    needed, present = sum(parts.values()) * neighbours + saving, machine_memory()
    if needed > _ESTIMATE_MARGIN * present:
        sizes = f"about {needed / 1e9:,.1f} GB on a machine that has {present / 1e9:,.1f} GB"
        raise RunFailed(f"the run would run out of memory: it needs {sizes}; {remedies(config, world.size)}")


def machine_memory() -> int:
    import psutil  # not needed on a GPU host

    present = psutil.virtual_memory().total
    with contextlib.suppress(OSError, ValueError):  # no container, or no limit
        present = min(present, int(_CONTAINER_LIMIT.read_text()))
    return present + psutil.swap_memory().total


def is_out_of_memory(error: BaseException) -> bool:
    """Only CUDA's allocator has an exception of its own."""
    named = isinstance(error, RuntimeError) and _SAYS_OUT_OF_MEMORY.search(str(error))
    return bool(named) or isinstance(error, torch.OutOfMemoryError | MemoryError)


def remedies(config: Config, workers: int) -> str:
    """The keys that still have memory to give. None of them changes what the run learns."""
    train = config.train
    windows = micro_batch_size(config, workers)
    sharded = train.sharding == "full"
    keys = {
        f"lower train.micro_batch_size (now {windows})": windows > 1,
        "set train.activation_checkpointing": not train.activation_checkpointing,
        "lower train.recompute_every": (train.recompute_every or 1) > 1,
        "set train.sharding full": workers > 1 and not sharded,
        "spread it over more devices with run.workers and train.sharding full": workers == 1 or sharded,
    }
    advice = ", or ".join(key for key, helps in keys.items() if helps)
    return f"{advice}; else lower model.width, model.layers or model.context (train --dry-run estimates)"
