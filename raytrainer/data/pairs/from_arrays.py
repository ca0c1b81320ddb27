"""Prepares paired code streams that the user's own codec made."""

import hashlib
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NoReturn

import numpy as np

from raytrainer.config.data import DataConfig
from raytrainer.data.corpus import SPLITS, Corpus
from raytrainer.data.pairs.arrays import PairedTrack
from raytrainer.data.pairs.streams import aligned, choose_stream, paired
from raytrainer.data.preparation import Mapper, Preparation, fingerprint_of, held_out
from raytrainer.data.shards import Shard, write_documents
from raytrainer.errors import UserError
from raytrainer.storage import Folder
from raytrainer.tokenizers.base import Tokenizer
from raytrainer.tokenizers.pair import Codebooks, CodePair

_SHARD_CODES = 2**24


@dataclass(frozen=True)
class _TrackPart:
    """Some coarse frames of a track that has been checked."""

    track: PairedTrack
    digest: str
    frames: range


class ArrayPreparation(Preparation):
    def __init__(self, tracks: Sequence[PairedTrack], config: DataConfig, given: Tokenizer | None) -> None:
        """`given` is the tokenizer of a model that the data must suit; it overrides the config's shapes."""
        pair = given or paired(
            _stream("coarse", config.coarse), _stream("fine", config.fine), config.frame_ratio
        )
        if not isinstance(pair, CodePair):
            raise UserError(f"the data is paired codes, which the model's {pair.kind} tokenizer cannot read")
        self._pair, self._tracks = pair, len(tracks)
        parts = [_checked(track, pair, fixed=given is not None) for track in tracks]
        self._parts = _split(parts, config.val_fraction)
        self.recipe = pair.fingerprint()
        self.fingerprint = fingerprint_of("paired", [part.digest for part in parts], config.val_fraction)

    def tokenizer(self) -> Tokenizer:
        return self._pair

    def most_training_tokens(self) -> int:
        return sys.maxsize  # a short track is padded to a window, so none is too little

    def _write(self, folder: Folder, mapper: Mapper) -> Corpus:
        plans = [
            (f"{split}-{number:05d}", parts)
            for split in SPLITS
            for number, parts in enumerate(self._by_shard(self._parts[split]))
        ]
        written = list(mapper(partial(_copy, folder, self._pair.ratio), plans))
        shards = {split: [shard for shard in written if shard.name.startswith(split)] for split in SPLITS}
        summary = {"tracks": f"{self._tracks:,}", "codec": self._pair.describe()}
        return Corpus.commit(folder, self.fingerprint, self.recipe, self._pair, shards, summary)

    def _by_shard(self, parts: Sequence[_TrackPart]) -> Iterator[list[_TrackPart]]:
        taken, size = [], 0
        for part in parts:
            taken.append(part)
            size += len(part.frames) * self._pair.ratio * self._pair.fine.books
            if size >= _SHARD_CODES or part is parts[-1]:
                yield taken
                taken, size = [], 0


def _stream(stream: str, name: str) -> Codebooks:
    def no_clips(sample_rate: int) -> NoReturn:
        raise UserError(
            f"the codec {name} is fitted on audio, so it did not make these arrays; "
            f"set data.{stream} to their CODEBOOKSxCODES"
        )

    chosen = choose_stream(stream, name)
    return chosen if isinstance(chosen, Codebooks) else Codebooks.of(chosen.for_recordings(no_clips))


def _checked(track: PairedTrack, pair: CodePair, fixed: bool) -> _TrackPart:
    def remedy(key: str) -> str:
        return "give codes of the model's own codec" if fixed else f"mend the track, or set data.{key}"

    coarse, fine = track.coarse.read(), track.fine.read()
    pair.coarse.check(
        coarse, f"the coarse stream of the track {track.name}", remedy("coarse to its CODEBOOKSxCODES")
    )
    pair.fine.check(fine, f"the fine stream of the track {track.name}", remedy("fine to its CODEBOOKSxCODES"))
    wanted, frames = len(coarse) * pair.ratio, min(len(coarse), len(fine) // pair.ratio)
    if abs(len(fine) - wanted) > pair.ratio or not frames:
        raise UserError(
            f"the track {track.name} has {len(coarse):,} coarse frames, which take {wanted:,} fine ones, "
            f"not {len(fine):,}; {remedy('frame_ratio')}"
        )
    digest = hashlib.sha256()
    for codes in (coarse, fine):
        digest.update(np.ascontiguousarray(codes, np.int32).data)
    return _TrackPart(track, digest.hexdigest(), range(frames))


def _split(parts: Sequence[_TrackPart], fraction: float) -> dict[str, list[_TrackPart]]:
    if len({part.digest for part in parts}) > 1:
        validating = held_out((part.digest for part in parts), fraction)
        return {
            "train": [part for part in parts if part.digest not in validating],
            "val": [part for part in parts if part.digest in validating],
        }
    only = parts[0]
    if len(only.frames) < 2:
        raise UserError(f"the only track, {only.track.name}, is one frame long; add data")
    cut = min(max(1, int(len(only.frames) * (1 - fraction))), len(only.frames) - 1)
    return {
        "train": [_TrackPart(only.track, only.digest, only.frames[:cut])],
        "val": [_TrackPart(only.track, only.digest, only.frames[cut:])],
    }


def _copy(folder: Folder, ratio: int, plan: tuple[str, list[_TrackPart]]) -> Shard:
    name, parts = plan
    tracks = []
    for part in parts:
        start, stop = part.frames.start, part.frames.stop
        coarse, fine = part.track.coarse.read(), part.track.fine.read()
        tracks.append(aligned(coarse[start:stop], fine[start * ratio :], ratio))
    return write_documents(folder, name, tracks)
