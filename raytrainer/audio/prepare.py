"""Encodes a library of tracks into shards, by default as one flat stream of a codec's tokens."""

import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import torch

from raytrainer.audio.codecs.named import DEFAULT_CODEC, TARGET_LUFS, choose_codec
from raytrainer.audio.tags import describe_tags, read_tags
from raytrainer.audio.tracks import (
    DAMAGED,
    OUT_OF_RANGE,
    SILENT,
    TOO_SHORT,
    Library,
    Track,
    UnusableTrack,
    excerpts,
)
from raytrainer.config.data import DataConfig
from raytrainer.data.corpus import SPLITS, Corpus
from raytrainer.data.files import InputFile
from raytrainer.data.prepare.base import (
    CompletionMarkers,
    Preparation,
    describe_skipped,
    fingerprint_of,
    name_some,
)
from raytrainer.data.prepare.mapper import Mapper, PrefersGpu, with_progress
from raytrainer.data.shards import Shard, write_documents
from raytrainer.errors import UserError
from raytrainer.storage import Folder
from raytrainer.tokenizers.base import Tokenizer
from raytrainer.tokenizers.codec import Codec

log = logging.getLogger(__name__)

# A small library still makes tasks for several cores, and a large one does not make countless files.
_SHARDS_WANTED, _LEAST_SHARD_S, _MOST_SHARD_S = 256, 180, 36_000

NOTES = "skipped.txt"
"""The file of a prepared folder that lists what was skipped or mended."""


TrackEncoder = Callable[[Track], tuple[dict[str, np.ndarray], float]]
"""A track's tokens by stream, and its length in seconds."""


@dataclass(frozen=True)
class _ShardPlan:
    split: str
    name: str
    tracks: list[Track]


class TrackPreparation(Preparation):
    """The base of preparations that encode audio files, whatever streams they make of each track."""

    def __init__(self, files: Sequence[InputFile], where: str, config: DataConfig) -> None:
        self._library, self.val_fraction = Library(files, where, config.reader_version), config.val_fraction
        self._target_lufs = TARGET_LUFS if config.normalize_loudness and config.reader_version != 1 else None
        self.fingerprint = fingerprint_of("audio", self._library.digests, config.val_fraction)
        self._tags: dict[Path, list[str]] = {}
        self._tag_source = config.tags
        if config.tags:
            tracks = {track.path: track.digest for side in self._sides.values() for track in side}
            suffixes = {path.suffix.lower() for path in tracks}  # no other file need be downloaded
            names = {
                file.path: str(file) for file in files if file.suffix in suffixes and file.path in tracks
            }
            self._tags = read_tags(config.tags, names, config.encoding)
            tagged = sorted((tracks[path], tags) for path, tags in self._tags.items())
            self.fingerprint = fingerprint_of(self.fingerprint, tagged)

    def tags(self) -> list[str]:
        tracks = self._sides["train"] if self._tags else ()
        return sorted({tag for track in tracks for tag in self._tags[track.path]})

    def most_training_tokens(self) -> int:
        return sys.maxsize  # a short track is padded to a window, so none is too little

    @cached_property
    def _sides(self) -> dict[str, list[Track]]:
        return self._library.split(self.val_fraction)

    def _training_clips(self, sample_rate: int) -> Iterator[np.ndarray]:
        tracks = self._sides["train"]
        paths, first = [track.path for track in tracks], tracks[0]
        return excerpts(
            paths, sample_rate, until_s=first.stop_s, target_lufs=self._target_lufs, raw=first.raw
        )

    def _new_recipe(self, settings: str) -> str:
        """The recipe of a codec that is still to be fitted."""
        return settings if self._target_lufs is None else f"{settings}{self._target_lufs:g}lufs"

    def _check_loudness(self, codec: Codec | None) -> None:
        if codec and codec.target_lufs is not None and self._target_lufs is None:
            log.warning(
                f"tracks are brought to {codec.target_lufs:g} LUFS all the same, as this codec's were"
            )

    def _write_tracks(
        self, folder: Folder, mapper: Mapper, encoder: TrackEncoder, on_gpu: bool, codec: str
    ) -> Corpus:
        """`codec` describes the tokenizer."""
        plans = [plan for split in SPLITS for plan in _plan_shards(split, self._sides[split])]
        markers = CompletionMarkers(folder)
        if left := [(number, plans[number]) for number in markers.missing(len(plans))]:
            encode = partial(_encode_shard, encoder, markers)
            done = mapper(PrefersGpu(encode) if on_gpu else encode, left)
            list(with_progress(done, [len(plan.tracks) for _, plan in left], "tracks encoded"))
        shards: dict[str, list[Shard]] = {split: [] for split in SPLITS}
        seconds: dict[str, dict[Track, float]] = {split: {} for split in SPLITS}
        mended: list[Path] = []
        for number, plan in enumerate(plans):
            marker = markers.read(number)
            shards[plan.split] += [Shard(**marker["shard"])] if marker["shard"] else []
            for track, outcome in zip(plan.tracks, marker["tracks"], strict=True):
                if "skipped" in outcome:
                    self._library.skip(track.path, *outcome["skipped"])
                    continue
                seconds[plan.split][track] = outcome["seconds"]
                if outcome["repairs"] and track.path not in mended:
                    mended.append(track.path)
                    self._library.note(track.path, f"mended: {'; '.join(outcome['repairs'])}")
        summary = {"codec": codec} | _summarize(seconds) | self._report_files(folder, mended)
        more = {}
        if self._tags:
            tags = {split: [self._tags[track.path] for track in side] for split, side in seconds.items()}
            more, summary = {"tags": {"from": self._tag_source, **tags}}, summary | describe_tags(**tags)
        return Corpus.commit(folder, self.fingerprint, self.recipe, self.tokenizer(), shards, summary, **more)

    def _parting(self) -> object:
        return "markers with repairs"  # the first release's markers cannot be read

    def _report_files(self, folder: Folder, mended: Sequence[Path]) -> dict[str, str]:
        """Warn of audio that is left out, list every file in `NOTES`, and return the summary's lines."""
        library = self._library
        for reason in (DAMAGED, TOO_SHORT, SILENT, OUT_OF_RANGE):
            for path in library.skipped.get(reason, ()):
                log.warning("%s is %s, and was skipped", path, reason)
        summary = describe_skipped(library.skipped) | ({"mended": name_some(mended)} if mended else {})
        if library.notes:
            folder.write(NOTES, library.notes_file())
            summary["each file, with the reason"] = f"in {NOTES}, beside the tokens"
        return summary


def own_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"  # Ray shows a task only the GPU it asked for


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


def _encode_shard(
    encoder: TrackEncoder, markers: CompletionMarkers, numbered: tuple[int, _ShardPlan]
) -> None:
    """Encode one shard. Its marker gives each track's seconds and repairs, or why the track was skipped."""
    number, plan = numbered
    documents, outcomes = [], list[dict[str, object]]()
    for track in plan.tracks:
        try:
            streams, seconds = encoder(track)
        except UnusableTrack as fault:
            outcomes.append({"skipped": [fault.reason, fault.detail]})
        else:
            documents.append(streams)
            outcomes.append(
                {"seconds": seconds, "repairs": track.recording.repairs if track.recording else []}
            )
    shard = vars(write_documents(markers.folder, plan.name, documents)) if documents else None
    markers.write(number, {"shard": shard, "tracks": outcomes})


def _summarize(seconds: dict[str, dict[Track, float]]) -> dict[str, str]:
    tracks = {track.path: track for side in seconds.values() for track in side}
    minutes = {split: sum(side.values()) / 60 for split, side in seconds.items()}
    held = name_some([track.path for track in seconds["val"]])
    summary = {
        "tracks": f"{len(tracks):,} ({sum(minutes.values()):,.1f} minutes)",
        "held out": f"{'the end of ' if len(tracks) == 1 else ''}{held} ({minutes['val']:,.1f} minutes)",
    }
    if mixed := sum(track.channels > 1 for track in tracks.values()):
        summary["mixed to mono"] = f"{mixed:,} of the tracks"
    return summary


class AudioPreparation(TrackPreparation):
    """Encodes each track as one flat token stream, and fits the codec first if need be."""

    def __init__(
        self, files: Sequence[InputFile], where: str, config: DataConfig, given: Tokenizer | None
    ) -> None:
        """`given` is the codec of a model that the data must suit; it overrides the config's."""
        if given is not None and not isinstance(given, Codec):
            raise UserError(f"{where} is audio, which the model's {given.kind} tokenizer cannot read")
        super().__init__(files, where, config)
        self._codec = given or choose_codec(config.tokenizer or DEFAULT_CODEC, self._target_lufs)
        if isinstance(self._codec, Codec):
            whole = self._codec.with_weights()  # stored with the data, unless a model needs it by name
            self._codec = given or whole
            self._check_loudness(self._codec)
            self.recipe = self._codec.fingerprint()
        else:
            self.recipe = self._new_recipe(self._codec.kind)

    def tokenizer_class(self) -> type[Tokenizer]:
        return type(self._codec) if isinstance(self._codec, Codec) else self._codec

    def tokenizer(self) -> Codec:
        if not isinstance(self._codec, Codec):
            log.info(f"fitting the {self._codec.kind} codec to the training tracks")
            self._codec = self._codec.for_recordings(self._training_clips)
            self._codec.target_lufs = self._target_lufs
        return self._codec

    def _write(self, folder: Folder, mapper: Mapper) -> Corpus:
        codec = self.tokenizer()
        return self._write_tracks(
            folder, mapper, partial(_flat, codec), codec.gains_from_gpu, codec.describe()
        )


def _flat(codec: Codec, track: Track) -> tuple[dict[str, np.ndarray], float]:
    codes = codec.to(own_device()).encode(track.sound(codec.sample_rate, codec.target_lufs))
    return {"tokens": codec.layout.flatten(codes)}, len(codes) / codec.groups_per_second
