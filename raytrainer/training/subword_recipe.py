"""The defaults of a new model on subword tokens, and the runs that they suit."""

import math
import sys
from typing import Any

from raytrainer.config import Config, resolve_defaults
from raytrainer.data.corpus import SCORED, Corpus
from raytrainer.data.mixture import Mixture
from raytrainer.data.prepare.base import Preparation
from raytrainer.data.prepare.text import TextPreparation
from raytrainer.tokenizers.base import Tokenizer
from raytrainer.training.spec import TrainSpec

_FEWEST_IDS = 2048  # a smaller vocabulary is more like bytes
_WIDEST, _LARGEST_STEP = 512, 2**14
_SOFTMAX_STRIDE, _VALUE_LAYERS = 4, 2
_MOST_BIGRAM_ROWS, _TOKENS_A_ROW = 2**16, 8
_HARMLESS_PASSES = 1.05
_BYTES_A_TOKEN = 4.5  # on the high side, so that raw text is not taken for more than it is


def subword_recipe(config: Config, data: Corpus | Preparation, tokenizer: Tokenizer) -> dict[str, Any]:
    """Values for the keys that a new run leaves null, if it is a small modern model on subwords.

    A run that goes on never comes here: it keeps the values that it began with.
    """
    if config.task.name != "text" or config.init.model:
        return {}
    plain = resolve_defaults(config)
    model, step_tokens = plain.model, plain.train.batch_size * plain.model.context
    is_modern = model.start == "zero" and not model.tied and plain.optim.name == "muon"
    is_small = (model.width or 0) <= _WIDEST and step_tokens <= _LARGEST_STEP
    has_subwords = tokenizer.kind == "subword" and tokenizer.vocab_size >= _FEWEST_IDS
    is_released = plain.data.reader_version == 1
    if not (is_modern and is_small and has_subwords) or is_released:
        return {}

    recipe: dict[str, Any] = {}
    if step_tokens <= 2 * tokenizer.vocab_size and not model.logit_softcap:  # else most ids are targets
        recipe["train.sampled_softmax"] = _SOFTMAX_STRIDE
    available, train = _training_tokens(data), plain.train
    tokens = train.tokens or (train.steps * step_tokens if train.steps else (train.epochs or 0) * available)
    if 0 < tokens <= available:  # on a second pass, large tables that learn fast recite the first
        if config.optim.embedding_lr_scale is None:  # a rate that was chosen is one for AdamW
            recipe["optim.embedding_optimizer"] = "adagrad"
        if model.token_shift:  # without it the model may be meant for llama.cpp, which has neither table
            recipe["model.value_embeddings"] = min(_VALUE_LAYERS, model.layers or 0)
            if config.model.ngram_rows is None:
                rows = 2 ** math.ceil(math.log2(max(1, tokens / _TOKENS_A_ROW)))
                recipe |= {"model.ngram_rows": min(rows, _MOST_BIGRAM_ROWS), "model.ngram_length": 2}
    chosen = config.flat()
    return {key: value for key, value in recipe.items() if chosen[key] is None}


def memorising_warning(spec: TrainSpec, windows: int) -> str | None:
    """For a run with n-grams of subwords that repeats its `windows`, as one that was made longer may."""
    config = spec.config
    passes = spec.schedule.steps * config.train.batch_size / windows
    is_pretraining = spec.task.tokenizer.kind == "subword" and not config.init.model
    if not (config.model.ngram_rows and is_pretraining and passes > _HARMLESS_PASSES):
        return None
    return (
        f"warning: the run reads its data {passes:.1f} times, and its n-gram table will memorise it; "
        "add data, or begin a run of this length anew with --model.ngram_rows 0"
    )


def _training_tokens(data: Corpus | Preparation) -> float:
    """How long a run can be without repeating its data. 0 for mixtures and chats, where that is not known."""
    if isinstance(data, Corpus):
        return 0 if data.sources or data.has_stream(SCORED) else data.token_count("train")
    most = data.most_training_tokens()
    if isinstance(data, Mixture) or most == sys.maxsize:
        return 0
    if isinstance(data, TextPreparation):  # it is not yet tokenized, and `most` is its bytes
        return most / _BYTES_A_TOKEN * (1 - data.val_fraction)
    return most
