"""Every text tokenizer as the files that transformers reads, and back."""

import json

import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from raytrainer.errors import UserError
from raytrainer.tokenizers.subword import END_OF_TEXT, SubwordTokenizer, byte_level_alphabet
from raytrainer.tokenizers.text import CHAT_TEMPLATE, SIDE_FILES, ByteTokenizer, CharTokenizer, TextTokenizer


def portable_files(tokenizer: TextTokenizer, context: int) -> dict[str, bytes]:
    subword = as_subword(tokenizer)
    end = subword.backend.id_to_token(subword.end_of_text)
    settings = {
        "pad_token": end,
        **{key: value for key, value in subword.settings.items() if key != "auto_map" and value is not None},
        "eos_token": end,
        "tokenizer_class": "PreTrainedTokenizerFast",  # any other may rebuild tokenizer.json its own way
        "model_input_names": ["input_ids", "attention_mask"],
        "model_max_length": context,
        "clean_up_tokenization_spaces": False,
    }
    if CHAT_TEMPLATE in subword.files():  # some readers know only this place, and it may hold an older one
        settings["chat_template"] = subword.chat_template
    return {**subword.files(), "tokenizer_config.json": json.dumps(settings, indent=1).encode()}


def as_subword(tokenizer: TextTokenizer) -> SubwordTokenizer:
    """Return a subword tokenizer with the same ids and chat template."""
    if isinstance(tokenizer, SubwordTokenizer):
        return tokenizer
    if isinstance(tokenizer, CharTokenizer):
        ids = {character: index for index, character in enumerate(tokenizer.characters)}
        backend = tokenizers.Tokenizer(models.WordLevel(ids))  # an unknown character is an error, as here
        backend.pre_tokenizer = pre_tokenizers.Split(tokenizers.Regex(r"[\s\S]"), "isolated")
        backend.decoder = decoders.Fuse()
    elif isinstance(tokenizer, ByteTokenizer):
        ids = {spelling: byte[0] for spelling, byte in byte_level_alphabet().items()}
        backend = tokenizers.Tokenizer(models.BPE(ids, merges=[]))
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.decoder = decoders.ByteLevel()
    else:
        raise UserError(
            f"a {tokenizer.kind} tokenizer has no form in transformers; use the raytrainer format"
        )
    backend.add_special_tokens([END_OF_TEXT])
    side_files = {name: content for name, content in tokenizer.files().items() if name in SIDE_FILES}
    settings = json.dumps({"eos_token": END_OF_TEXT}).encode()
    return SubwordTokenizer(
        {"tokenizer.json": backend.to_str().encode(), "tokenizer_config.json": settings, **side_files}
    )


def simplest(tokenizer: SubwordTokenizer) -> TextTokenizer:
    """The byte or char tokenizer that this one was made from, so that its prepared data still fits."""
    candidate: TextTokenizer = ByteTokenizer()
    if isinstance(tokenizer.backend.model, models.WordLevel):
        candidate = CharTokenizer("".join(tokenizer.backend.get_vocab().keys() - {END_OF_TEXT}))
    same = (
        candidate.vocab_size == tokenizer.vocab_size
        and as_subword(candidate).fingerprint() == tokenizer.fingerprint()
    )
    if not same or tokenizer.stop_ids != candidate.stop_ids:
        return tokenizer
    return candidate.with_chat_template(source) if (source := tokenizer.chat_template) else candidate
