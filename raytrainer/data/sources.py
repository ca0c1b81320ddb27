"""What a `data.path` stands for: a corpus that is ready, or raw files and the plan to prepare them."""

import os
from collections.abc import Sequence

from raytrainer.config.sections import DataConfig
from raytrainer.data.corpus import Corpus
from raytrainer.data.files import find_files, standard_library
from raytrainer.data.preparation import Preparation
from raytrainer.data.text import TextPreparation
from raytrainer.errors import UserError
from raytrainer.storage import Folder
from raytrainer.storage.formats import DATA
from raytrainer.tokenizers.base import Tokenizer


def plan_preparation(
    inputs: Sequence[str | os.PathLike[str]], config: DataConfig, tokenizer: Tokenizer | None = None
) -> Preparation:
    return TextPreparation(find_files(inputs), ", ".join(map(str, inputs)), config, tokenizer)


def open_data(config: DataConfig, tokenizer: Tokenizer | None = None) -> Corpus | Preparation:
    """`tokenizer` is that of a model which the data must suit. Raw files prepared before are a Corpus."""
    plan: Preparation
    if config.path is None:
        plan = TextPreparation(standard_library(), "Python's standard library", config, tokenizer)
    elif DATA.is_in(folder := Folder.at(config.path)):
        corpus = Corpus.open(folder)
        _check_tokenizer(corpus, config.tokenizer, tokenizer)
        return corpus
    elif any(name.endswith(".documents.parquet") for name in folder.names()):
        raise UserError(f"{folder} was not prepared to the end; repeat its raytrainer prepare command")
    else:
        plan = plan_preparation([config.path], config, tokenizer)
    if cached := plan.existing(plan.cache):
        return cached
    plan.cache.require_writable("RAYTRAINER_CACHE")
    return plan


def _check_tokenizer(corpus: Corpus, named: str | None, required: Tokenizer | None) -> None:
    entry = corpus.manifest["tokenizer"]
    if required is not None:
        if required.fingerprint() != entry["fingerprint"]:
            raise UserError(
                f"{corpus.folder} was prepared with another tokenizer than the model's; "
                "give the raw files instead"
            )
    elif named is not None and entry["kind"] != (named if named in ("byte", "char") else "subword"):
        raise UserError(
            f"{corpus.folder} was prepared with a {entry['kind']} tokenizer, but data.tokenizer is {named}; "
            "set it to null, or give the raw files"
        )
