"""What the data keys stand for: a corpus that is ready, or the plan to prepare one."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from pkgutil import resolve_name
from typing import Any

from raytrainer.config.data import DataConfig
from raytrainer.data.corpus import Corpus
from raytrainer.data.files import UNFINISHED, VIDEO_SUFFIXES, InputFile, audio_suffixes, standard_library
from raytrainer.data.hub import find_inputs
from raytrainer.data.prepare.base import Preparation
from raytrainer.data.prepare.mapper import Mapper
from raytrainer.data.prepare.random_tokens import RandomTokens
from raytrainer.data.prepare.text import TextPreparation
from raytrainer.data.prepare.token_files import CopiedTokenFiles, TokenFiles
from raytrainer.data.prepare.token_formats import is_token_file, split_of
from raytrainer.data.readers.formats import seems_text
from raytrainer.errors import UserError
from raytrainer.storage import Folder
from raytrainer.storage.formats import DATA
from raytrainer.storage.hub import is_dataset
from raytrainer.tokenizers.base import Tokenizer
from raytrainer.tokenizers.registry import PAIRED, codec_named, names_codec
from raytrainer.tokenizers.text import TextTokenizer

_TEXT_KINDS = ("byte", "char", "subword")
# Named, not imported: audio builds on this package, and text should never wait for an audio library.
_AUDIO = {
    "find pairs": "raytrainer.audio.coarse_to_fine.arrays:find_tracks",
    "paired arrays": "raytrainer.audio.coarse_to_fine.arrays:ArrayPreparation",
    "paired audio": "raytrainer.audio.coarse_to_fine.prepare:PairedAudioPreparation",
    "music": "raytrainer.audio.prepare:AudioPreparation",
}


def plan_preparation(
    inputs: Sequence[str | os.PathLike[str]],
    config: DataConfig,
    tokenizer: Tokenizer | None = None,
    in_place: bool = False,
    mapper: Mapper = map,
) -> Preparation:
    """With `in_place`, files of tokens are listed and not copied. `mapper` runs the first pass."""
    files, where = find_inputs(inputs), ", ".join(map(str, inputs))
    paired = (tokenizer.kind if tokenizer else config.tokenizer) == PAIRED
    may_be_pairs = (paired or any(file.suffix == ".npy" for file in files)) and not any(
        map(is_dataset, inputs)
    )
    tracks = may_be_pairs and resolve_name(_AUDIO["find pairs"])(inputs, expected=paired)
    content = "paired streams" if tracks or paired else _content(files, config, tokenizer)
    if config.val_path and content != "text":
        raise UserError(f"data.val_path is for text, and {where} holds {content}; set it to null")
    if config.tags and content != "audio":
        raise UserError(f"data.tags is for music, and {where} holds {content}; set it to null")
    if tracks:
        return resolve_name(_AUDIO["paired arrays"])(tracks, config, tokenizer)
    if paired:
        return resolve_name(_AUDIO["paired audio"])(files, where, config, tokenizer)
    match content:
        case "audio":
            return resolve_name(_AUDIO["music"])(files, where, config, tokenizer)
        case "tokens":
            return (TokenFiles if in_place else CopiedTokenFiles)(files, where, config, tokenizer)
    return TextPreparation(files, where, config, tokenizer, mapper)


def open_source(
    config: DataConfig, tokenizer: Tokenizer | None = None, mapper: Mapper = map
) -> Corpus | Preparation:
    """Open one source of data. Raw files that were prepared before are a Corpus."""
    plan: Preparation
    if config.random:
        plan = RandomTokens(config, tokenizer)
    elif config.path is None:
        if config.tokenizer == PAIRED:
            raise UserError("there is no built-in paired data; give audio or .npy streams as --data.path")
        plan = TextPreparation(standard_library(), "Python's standard library", config, tokenizer)
    elif is_dataset(config.path):
        plan = plan_preparation([config.path], config, tokenizer, in_place=True, mapper=mapper)
    elif DATA.is_in(folder := Folder.at(config.path)):
        if config.val_path:
            raise UserError(
                f"{folder} is prepared, so it has its split; "
                "set data.val_path to null, or prepare the data again with --val-path"
            )
        corpus = Corpus.open(folder)
        if config.tags and config.tags != corpus.manifest.get("tags", {}).get("from"):
            raise UserError(
                f"{folder} is prepared, so its tags are settled; "
                "set data.tags to null, or prepare the data again with --tags"
            )
        _check_tokenizer(corpus, config.tokenizer, tokenizer)
        return corpus
    elif any(name == UNFINISHED or name.endswith(".documents.parquet") for name in folder.names()):
        raise UserError(f"{folder} was not prepared to the end; repeat its raytrainer prepare command")
    else:
        plan = plan_preparation([config.path], config, tokenizer, in_place=True, mapper=mapper)
    return use_cache(plan)


def use_cache(plan: Preparation) -> Corpus | Preparation:
    """The corpus that an earlier command made from `plan`, or else `plan`."""
    if cached := plan.existing(plan.cache):
        plan.check_split(cached)
        return plan.current(cached)
    plan.cache.require_writable("RAYTRAINER_CACHE")
    return plan


def is_prepared(path: str | None) -> bool:
    return path is not None and not is_dataset(path) and DATA.is_in(Folder.at(path))


def holds_token_files(config: DataConfig) -> bool:
    return config.path is not None and _content(find_inputs([config.path]), config, None) == "tokens"


def is_gone(path: str) -> bool:
    """Whether nothing is there, and no file matches it as a glob."""

    def exists() -> bool:
        return not is_dataset(path) and Folder.at(path).exists()

    try:
        return not (exists() or find_inputs([path]))
    except UserError:
        return not exists()  # which raises again if the store is what failed


def _content(files: Sequence[InputFile], config: DataConfig, given: Tokenizer | None) -> str:
    """Text, audio or tokens: whichever has the most bytes, unless the tokenizer can only mean one side."""
    named = config.tokenizer
    kinds = {
        file: "tokens" if is_token_file(file) else "audio"
        for file in files
        if is_token_file(file) or file.suffix in audio_suffixes(config.reader_version)
    }
    if not kinds:
        return "audio" if names_codec(named) else "text"
    sizes: Counter[str] = Counter()
    texts = [file for file in files if file not in kinds and seems_text(file)]
    # One video is larger than any number of notes, so videos must outnumber them.
    videos = [file for file in kinds if file.suffix in VIDEO_SUFFIXES]
    ignored = set(videos) if len(videos) <= len(texts) else set()
    for file, kind in (kinds | dict.fromkeys(texts, "text")).items():
        sizes[kind] += 0 if file in ignored else file.size
    # Shards often lie beside the text that they were made from, which is a few times their size.
    is_split = any(kind == "tokens" and split_of(str(file)) == "val" for file, kind in kinds.items())
    if is_split and 4 * sizes["tokens"] >= max(sizes["text"], 4 * sizes["audio"]):
        return "tokens"
    if sizes["text"] and not any(file.suffix == ".npy" for file in kinds):
        del sizes["tokens"]  # a stray .bin file, such as training_args.bin
    if sizes["text"] and (isinstance(given, TextTokenizer) or named in ("byte", "char", "bpe")):
        return "text"
    if given is not None or names_codec(named):
        del sizes["text"]
    return sizes.most_common(1)[0][0]


def _check_tokenizer(corpus: Corpus, named: str | None, required: Tokenizer | None) -> None:
    entry = corpus.manifest["tokenizer"]
    if required is not None:
        if required.fingerprint() != entry["fingerprint"]:
            raise UserError(
                f"{corpus.folder} was prepared with another tokenizer than the model's; "
                "give the raw files instead"
            )
    elif named is not None and not _is_named(entry, named):
        kind = entry.get("alias", entry["kind"])
        raise UserError(
            f"{corpus.folder} was prepared with a {kind} tokenizer, but data.tokenizer is {named}; "
            "set it to null, or give the raw files"
        )


def _is_named(entry: Mapping[str, Any], named: str) -> bool:
    """Whether a user's name could stand for the stored tokenizer."""
    if PAIRED in (entry["kind"], named):
        return entry["kind"] == named
    if entry["kind"] in _TEXT_KINDS:
        kind = named if named in ("byte", "char") else "subword"
        return entry["kind"] == kind and not names_codec(named)
    if named in (entry["kind"], entry.get("alias")):
        return True
    codec = codec_named(named, entry.get("target_lufs"))
    if not isinstance(codec, Tokenizer):
        return False
    return (codec.with_weights() if entry["kind"] == "snac" else codec).fingerprint() == entry["fingerprint"]
