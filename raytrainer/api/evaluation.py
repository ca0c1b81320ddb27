"""Evaluates a stored model."""

import contextlib
import dataclasses
import os

import torch

from raytrainer.config import Config
from raytrainer.config.data import SOURCE_KEYS
from raytrainer.convert.loading import read_model
from raytrainer.data.corpus import BRANCH, SPLITS, Corpus
from raytrainer.data.mixture import open_data
from raytrainer.data.sources import is_prepared
from raytrainer.distributed.world import World
from raytrainer.errors import UserError
from raytrainer.evaluation.loss import Evaluator, evaluate_corpus
from raytrainer.evaluation.reference import add_scored
from raytrainer.model import devices
from raytrainer.model.devices import choose_device
from raytrainer.storage import Folder
from raytrainer.storage.hub import absolute_location
from raytrainer.tasks import make_task
from raytrainer.tasks.preference import PreferenceTask
from raytrainer.training.callbacks.reference import reference_weights
from raytrainer.training.callbacks.samples import measure_generation
from raytrainer.training.run_dir import RunState


def evaluate(
    model: str | os.PathLike[str],
    data: str | os.PathLike[str] | None = None,
    *,
    windows: int | None = None,
    prompts: int | None = None,
    device: str = "auto",
    precision: str = "auto",
) -> dict[str, float]:
    """The model's `val/*` metrics, under the keys of metrics.jsonl.

    On its own data, a prepared folder or token files, the validation split is scored; other files whole.
    `windows` caps their number, 0 for no cap; on its own data the default is the run's `eval.windows`.
    Of music, `prompts` held-out continuations are measured as `music/*`, and the real ones as `music_real/*`.
    The precision auto scores as validation did on this kind of GPU; bfloat16 converts the weights.
    """
    stored = read_model(model)
    config = stored.config.with_values({"eval.windows": windows or None, "train.precision": precision})
    world = World(choose_device(device))
    dtype = devices.pick_precision(precision, world.device)
    if precision == "auto":
        dtype = devices.inference_precision(stored.config, world.device)
    if data is None and not any(config.flat()[key] for key in (*SOURCE_KEYS, "run.dir")):
        raise UserError(f"{model} has no data of its own; name some with --data")
    own = _own_corpus(model, stored.config)
    wanted = config.data
    if data is not None and absolute_location(data) != wanted.path:
        wanted = config.with_values({"data.path": absolute_location(data), "data.val_path": None}).data
    if own and own.manifest["tokenizer"]["fingerprint"] != stored.tokenizer.fingerprint():
        own = None  # another run has taken that folder since
    if data is None and own:
        corpus = own
    else:
        source = open_data(wanted, stored.tokenizer)
        corpus = source if isinstance(source, Corpus) else source.build(source.cache)
    is_own = corpus.fingerprint == own.fingerprint if own else wanted == config.data
    is_split = is_own or corpus.is_in_place or is_prepared(wanted.path)
    if is_own and windows is None:
        config = dataclasses.replace(config, eval=stored.config.eval)

    if prompts is not None:
        config = config.with_values({"eval.prompts": prompts})
    if config.task.name == "dpo" and not corpus.heaviest.has_stream(BRANCH):
        config = config.with_values({"task.name": "text"})
    task = make_task(config, stored.tokenizer)
    splits = ["val"] if is_split else SPLITS
    for name, part in corpus.parts().items():
        if not any(len(task.windows(part, split, training=False)) for split in splits):
            raise UserError(f"{wanted.path or name} is too short to score")
    network = task.build_model()
    network.load_weights(stored.weights)
    network.requires_grad_(False)  # or autocast would keep a second copy of each matrix
    if precision == "bfloat16":
        network, dtype = network.bfloat16(), torch.float32  # the weights set the arithmetic, so no autocast
    evaluator = Evaluator(task, network.to(world.device), world, dtype)
    if isinstance(task, PreferenceTask):
        network.load_weights(reference_weights(stored))
        add_scored(evaluator, corpus, dict.fromkeys(splits, config.eval.windows))
        network.load_weights(stored.weights)
    scores = {"step": stored.step, **evaluate_corpus(evaluator, "val", corpus, splits, config.eval.windows)}
    return scores | measure_generation(task, network.eval(), corpus)


def _own_corpus(model: str | os.PathLike[str], config: Config) -> Corpus | None:
    """The very tokens that the model's run had, whatever has become of the raw files."""
    for place in filter(None, (model, config.run.dir)):
        with contextlib.suppress(UserError):  # it may be no run, and token files may have moved since
            if (state := RunState.find(Folder.at(place))) and state.data_folder:
                return Corpus.open(Folder.at(state.data_folder))
    return None
