"""Which keys may change when a run goes on."""

from collections.abc import Collection

from raytrainer.config.data import RELEASE_VALUES, SOURCE_KEYS
from raytrainer.config.schema import LENGTH_KEYS, Config, require_key, section_types
from raytrainer.errors import UserError

_FREE = (
    "run.",
    "log.",
    "sample.",
    "wandb.",
    "tensorboard.",
    "mlflow.",
    "hub.",
    "tune.",
    "data.max_bad_records",
    "eval.patience",
    "eval.prompts",
    "eval.benchmarks",
    "fine.hop",
    "refine.strength",
    "train.micro_batch_size",
    "train.sharding",
    "train.shard_group",
    "train.activation_checkpointing",
    "train.recompute_every",
    "train.deterministic",
    "train.max_minutes",
    "train.profile",
)
_FIXED = (
    "model.",
    "task.",
    "music.softmax",
    "music.codebook_start",
    "music.tags",
    "delayed.code_width",
    "delayed.match",
    "wave.fan_in",
    "fine.frames",
    "fine.delay",
    "fine.coarse_as_fine",
    "refine.code_width",
    "init.",
    "lora.rank",
    "lora.alpha",
    "lora.targets",
    "optim.name",
    "optim.options",
    "optim.embedding_optimizer",
    "data.tokenizer",
    "data.vocab_size",
    "data.chat_template",
    "data.coarse",
    "data.fine",
    "data.frame_ratio",
)
# By the data's content, and by the number of steps.
_JUDGED_ELSEWHERE = (*SOURCE_KEYS, "data.val_path", "data.val_fraction", "data.tags", *LENGTH_KEYS)


def is_free(key: str) -> bool:
    """Whether the key leaves the run the same function of its data."""
    return key.startswith(_FREE) and key != "run.seed"


def is_fixed(key: str) -> bool:
    """Whether a run's checkpoints hold the key to the value that it began with."""
    return key.startswith(_FIXED) and key != "model.dropout"


def inherit(config: Config, stored: Config) -> Config:
    """`config`, with the keys that it leaves unset as the stored run resolved them."""
    inherited = ("model.", "optim.", "data.tokenizer", "music.tags", "schedule.warmup_steps", *RELEASE_VALUES)
    inherited += ("train.sampled_softmax",)
    was = stored.flat()
    unset = [key for key, value in config.flat().items() if value is None and key.startswith(inherited)]
    # Its own values too, or an inherited model.size would replace them.
    own = {
        key: value for key, value in config.flat().items() if key.startswith(("model.", "train.batch_size"))
    }
    return config.with_values(own | {key: was[key] for key in unset})


def allows(allowed: Collection[str], key: str) -> bool:
    return key in allowed or key.split(".")[0] in allowed


def refuse_changes(config: Config, stored: Config, allowed: Collection[str]) -> None:
    """`allowed` holds keys or whole sections."""
    for name in set(allowed) - set(section_types()):
        require_key(name)
    was, now = stored.flat(), config.flat()
    changed = [
        key for key in now if now[key] != was[key] and not is_free(key) and key not in _JUDGED_ELSEWHERE
    ]

    def listed(keys: list[str]) -> str:
        return ", ".join(f"{key} (was {was[key]}, now {now[key]})" for key in keys)

    if fixed := [key for key in changed if is_fixed(key)]:
        raise UserError(f"a run cannot change {listed(fixed)}; start a new one with raytrainer train --fresh")
    if refused := [key for key in changed if not allows(allowed, key)]:
        raise change_refused(listed(refused), ",".join(refused))


def change_refused(what: str, keys: str) -> UserError:
    return UserError(
        f"this would change {what}; add --allow-change {keys} to do so, or use raytrainer train --fresh"
    )
