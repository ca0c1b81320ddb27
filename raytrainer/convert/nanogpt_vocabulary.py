"""Works out the tokenizer of a nanoGPT file, which holds none, and matches the file's rows to its ids."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from raytrainer.config import Config
from raytrainer.convert.weights import VOCABULARY_TABLES
from raytrainer.data.mixture import open_data
from raytrainer.data.prepare.token_formats import GPT2, read_meta
from raytrainer.errors import UserError
from raytrainer.model.architecture import Architecture
from raytrainer.model.transformer import Transformer
from raytrainer.storage import Folder
from raytrainer.storage.formats import DATA
from raytrainer.tokenizers.base import Tokenizer
from raytrainer.tokenizers.subword import SubwordTokenizer
from raytrainer.tokenizers.text import ByteTokenizer, CharTokenizer

_GPT2_ROWS = (50257, 50304)
_TABLES = ("transformer.wte.weight", "lm_head.weight")


@dataclass(frozen=True)
class Vocabulary:
    """The tokenizer of a nanoGPT file, and which of the file's embedding rows belongs to each id."""

    tokenizer: Tokenizer
    rows: Sequence[int]
    """The file's row for each id in turn. Ids beyond these, such as our end of text, have none."""

    def fit(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """`tensors` with one row an id. A new id gets the mean row."""
        fitted = dict(tensors)
        for name in tensors.keys() & _TABLES:
            table = tensors[name].float()
            new = table.mean(0, keepdim=True).expand(self.tokenizer.vocab_size - len(self.rows), -1)
            fitted[name] = torch.cat([table[list(self.rows)], new])
        return fitted

    @torch.no_grad()
    def make_new_ids_rare(self, arch: Architecture, weights: Mapping[str, Tensor]) -> None:
        """Give them the row of the least likely token, or an end of text would cut samples short."""
        known = len(self.rows)
        if known in (0, arch.vocab_size):
            return
        model = Transformer(arch)
        model.load_weights(weights)
        probe = torch.linspace(0, known - 1, min(arch.context, 64)).long()[None]
        rarest = model.logits({"inputs": probe})[0, :, :known].softmax(-1).mean(0).argmin()
        for name in weights.keys() & VOCABULARY_TABLES:
            weights[name][known:] = weights[name][rarest]


def find_vocabulary(path: Path, rows: int, notes: Mapping[str, Any], hint: Config) -> Vocabulary:
    for characters in _characters(path, notes):
        if _holds(rows, len(characters)):
            tokenizer = CharTokenizer(characters)
            return Vocabulary(tokenizer, [characters[letter] for letter in tokenizer.characters])
    hinted = _hinted(hint)
    if hinted is not None:
        # nanoGPT's characters and bytes have no end of text, which is our last id.
        sizes = [hinted.vocab_size - 1] if isinstance(hinted, ByteTokenizer | CharTokenizer) else []
        for size in (*sizes, hinted.vocab_size):
            if _holds(rows, size):
                return Vocabulary(hinted, range(size))
    if not hint.init.embeddings:  # the rows will be left out, so any tokenizer will do
        return Vocabulary(hinted or ByteTokenizer(), ())
    if rows in _GPT2_ROWS:
        return Vocabulary(SubwordTokenizer.fetch(GPT2), range(_GPT2_ROWS[0]))
    if hinted is not None:
        raise UserError(
            f"its {rows} tokens are not the {hinted.vocab_size} of the given tokenizer; name its own with "
            "--data.tokenizer, or put its meta.pkl beside it"
        )
    raise UserError(
        f"it does not say which tokenizer its {rows} tokens come from; put its meta.pkl beside it, "
        "give --data.tokenizer X to train, or convert it with: "
        f"raytrainer export {path} --out DIR --data.tokenizer X"
    )


def _holds(rows: int, size: int) -> bool:
    return rows in (size, -(-size // 64) * 64)


def _characters(path: Path, notes: Mapping[str, Any]) -> Iterator[dict[str, int]]:
    """From a `meta.pkl` beside the file, or where nanoGPT keeps that of the data set it names."""
    places = [path.parent]
    if re.fullmatch(r"\w[\w.-]*", dataset := str(notes.get("dataset", ""))):
        places.append(path.parent.parent / "data" / dataset)
    return filter(None, (read_meta(Folder.at(place)) for place in places))


def _hinted(hint: Config) -> Tokenizer | None:
    data = hint.data
    if data.path is not None and (data.tokenizer is not None or DATA.is_in(Folder.at(data.path))):
        return open_data(data).tokenizer()
    if data.tokenizer in ("char", "bpe"):
        raise UserError(f"data.tokenizer {data.tokenizer} is made from data; give that too, as --data.path")
    if data.tokenizer is None:
        return None
    return ByteTokenizer() if data.tokenizer == "byte" else SubwordTokenizer.fetch(data.tokenizer)
