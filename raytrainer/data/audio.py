"""Prepares audio files."""

import logging
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np
import torch

from raytrainer.config.sections import DataConfig
from raytrainer.data.corpus import SPLITS, Corpus
from raytrainer.data.files import Found
from raytrainer.data.preparation import (
    Mapper,
    PrefersGpu,
    Preparation,
    describe_skipped,
    fingerprint_of,
    name_some,
    with_progress,
)
from raytrainer.data.shards import Shard, write_shard
from raytrainer.data.tracks import DAMAGED, TOO_SHORT, Library, Track, Unusable
from raytrainer.errors import UserError
from raytrainer.storage import Folder
from raytrainer.tokenizers.audio.choice import DEFAULT_CODEC, choose_codec
from raytrainer.tokenizers.audio.codec import Codec
from raytrainer.tokenizers.audio.excerpts import excerpts
from raytrainer.tokenizers.base import Tokenizer

log = logging.getLogger(__name__)

# A small library still makes tasks for several cores, and a large one does not make countless files.
_SHARDS_WANTED, _LEAST_SHARD_S, _MOST_SHARD_S = 256, 180, 36_000


@dataclass(frozen=True)
class _ShardPlan:
    split: str
    name: str
    tracks: list[Track]


@dataclass
class _Encoded:
    shard: Shard | None = None
    groups: dict[Track, int] = field(default_factory=dict)
    skipped: dict[Track, str] = field(default_factory=dict)


class AudioPreparation(Preparation):
    def __init__(
        self, files: Sequence[Found], where: str, config: DataConfig, given: Tokenizer | None
    ) -> None:
        """`given` is the codec of a model that the data must suit; it overrides the config's."""
        if given is not None and not isinstance(given, Codec):
            raise UserError(f"{where} is audio, which the model's {given.kind} tokenizer cannot read")
        self._library, self._fraction = Library(files, where), config.val_fraction
        self._codec = given or choose_codec(config.tokenizer or DEFAULT_CODEC)
        if isinstance(self._codec, Codec):
            whole = self._codec.with_weights()  # stored with the data, unless a model needs it by name
            self._codec = given or whole
        self.recipe = self._codec.fingerprint() if isinstance(self._codec, Codec) else self._codec.kind
        self.fingerprint = fingerprint_of("audio", self._library.digests, config.val_fraction)

    def most_training_tokens(self) -> int:
        return sys.maxsize  # a short track is padded to a window, so none is too little

    def tokenizer_class(self) -> type[Tokenizer]:
        return type(self._codec) if isinstance(self._codec, Codec) else self._codec

    def tokenizer(self) -> Codec:
        if not isinstance(self._codec, Codec):
            tracks = self._sides["train"]
            print(f"fitting the {self._codec.kind} codec to the training tracks", file=sys.stderr)
            clips = partial(excerpts, [track.path for track in tracks], until_s=tracks[0].stop_s)
            self._codec = self._codec.for_recordings(clips)
        return self._codec

    @cached_property
    def _sides(self) -> dict[str, list[Track]]:
        return self._library.split(self._fraction)

    def _write(self, folder: Folder, mapper: Mapper) -> Corpus:
        codec = self.tokenizer()
        plans = [plan for split in SPLITS for plan in _plan_shards(split, self._sides[split])]
        encode = partial(_encode, codec, folder)
        results = mapper(PrefersGpu(encode) if codec.gains_from_gpu else encode, plans)
        shards: dict[str, list[Shard]] = {split: [] for split in SPLITS}
        groups: dict[str, dict[Track, int]] = {split: {} for split in SPLITS}
        counted = with_progress(results, [len(plan.tracks) for plan in plans], "tracks encoded")
        for plan, encoded in zip(plans, counted, strict=True):
            shards[plan.split] += filter(None, [encoded.shard])
            groups[plan.split] |= encoded.groups
            for track, reason in encoded.skipped.items():
                self._library.skip(track.path, reason)
        for reason in (DAMAGED, TOO_SHORT):
            for path in self._library.skipped.get(reason, ()):
                log.warning("%s is %s, and was skipped", path, reason)
        summary = _summarize(codec, groups) | describe_skipped(self._library.skipped)
        return Corpus.commit(folder, self.fingerprint, self.recipe, codec, shards, summary)


def _plan_shards(split: str, tracks: Sequence[Track]) -> Iterator[_ShardPlan]:
    enough = np.clip(sum(track.seconds for track in tracks) / _SHARDS_WANTED, _LEAST_SHARD_S, _MOST_SHARD_S)
    taken: list[Track] = []
    number, seconds = 0, 0.0
    for track in tracks:
        taken.append(track)
        seconds += track.seconds
        if seconds >= enough or track is tracks[-1]:
            yield _ShardPlan(split, f"{split}-{number:05d}", taken)
            taken, number, seconds = [], number + 1, 0


def _encode(codec: Codec, folder: Folder, plan: _ShardPlan) -> _Encoded:
    codec.to("cuda" if torch.cuda.is_available() else "cpu")  # Ray shows a task only the GPU it asked for
    encoded, streams = _Encoded(), []
    for track in plan.tracks:
        try:
            codes = codec.encode(track.sound(codec.sample_rate))
        except Unusable as reason:
            encoded.skipped[track] = str(reason)
        else:
            encoded.groups[track] = len(codes)
            streams.append(codec.layout.flatten(codes))
    if streams:
        starts = np.cumsum([0, *map(len, streams[:-1])]).tolist()
        encoded.shard = write_shard(
            folder, plan.name, {"tokens": np.concatenate(streams)}, {"tokens": starts}
        )
    return encoded


def _summarize(codec: Codec, groups: dict[str, dict[Track, int]]) -> dict[str, str]:
    tracks = {track.path: track for side in groups.values() for track in side}
    minutes = {split: sum(side.values()) / codec.groups_per_second / 60 for split, side in groups.items()}
    held = name_some([track.path for track in groups["val"]])
    summary = {
        "codec": codec.describe(),
        "tracks": f"{len(tracks):,} ({sum(minutes.values()):,.1f} minutes)",
        "held out": f"{'the end of ' if len(tracks) == 1 else ''}{held} ({minutes['val']:,.1f} minutes)",
    }
    if mixed := sum(track.channels > 1 for track in tracks.values()):
        summary["mixed to mono"] = f"{mixed:,} of the tracks"
    return summary
