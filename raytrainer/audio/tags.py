"""The tags of tracks: read from folder names, from the files' metadata, or from a CSV."""

import logging
import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath

from raytrainer.audio.io import probe
from raytrainer.config.data import built_in_tag_sources
from raytrainer.data.files import find_files
from raytrainer.data.readers.examples import plain_name
from raytrainer.data.readers.formats import readers
from raytrainer.data.readers.streams import BadRecord, encodings, sniff, standard_encoding
from raytrainer.errors import UserError

log = logging.getLogger(__name__)

MOST_TAGS = 10_000

_LISTED = 12
_FIELDS = ("genre", "mood", "style", "artist", "album_artist", "composer", "album")
_TAG_COLUMNS = tuple(name + end for name in ("tag", "label", "instrument", *_FIELDS) for end in ("", "s"))
_FILE_COLUMNS = ("file", "file_name", "filename", "path", "file_path", "filepath", "track", "audio")
_SEPARATOR = re.compile(r"[,;|\n\0]")


def parse_tags(texts: str | Iterable[str]) -> list[str]:
    """The distinct tags in lists such as "Jazz, slow", sorted, without regard to case or spacing."""
    joined = unicodedata.normalize("NFKC", texts if isinstance(texts, str) else ",".join(texts))
    return sorted({" ".join(part.split()) for part in _SEPARATOR.split(joined.casefold())} - {""})


def read_tags(sources: str, files: Mapping[Path, str], encoding: str | None) -> dict[Path, list[str]]:
    """The tags of each of `files`, which has their names by their local paths. `sources` is `data.tags`."""
    found: dict[Path, list[str]] = {path: [] for path in files}
    for source in built_in_tag_sources(sources) or [sources]:
        if source == "folders":
            given = _from_folders(files)
        elif source == "metadata":
            given = _from_metadata(files)
        else:
            given = _from_table(source, files, encoding)
        for path, text in given:
            found[path].append(text)
    tags = {path: parse_tags(texts) for path, texts in found.items()}
    if not (count := len(set().union(*tags.values()))):
        raise UserError(
            f"data.tags ({sources}) gives no track a tag; put the tracks in subfolders and give folders, "
            "or give metadata for genres, artists and albums, or a CSV with the columns file and tags"
        )
    if count > MOST_TAGS:
        raise UserError(f"data.tags gives {count:,} tags, and the most is {MOST_TAGS:,}; give fewer in a CSV")
    return tags


def describe_tags(train: list[list[str]], val: list[list[str]]) -> dict[str, str]:
    """Lines for the summary of prepared data, given the tags of each track of the two splits."""
    counts = Counter(tag for tags in train for tag in tags)
    lines = {
        "tags": some_of([f"{tag} ({count:,})" for tag, count in counts.most_common()]),
        "unused tags of held-out tracks": some_of(sorted(set().union(*val) - set(counts))),
        "tracks without tags": f"{bare:,}" if (bare := [*train, *val].count([])) else "",
    }
    return {name: text for name, text in lines.items() if text}


def some_of(tags: Sequence[str]) -> str:
    more = f" and {len(tags) - _LISTED:,} more" if len(tags) > _LISTED else ""
    return ", ".join(tags[:_LISTED]) + more


def _from_folders(files: Mapping[Path, str]) -> Iterator[tuple[Path, str]]:
    """Each folder on a file's way down from the one that holds all the files."""
    folders = {path: file.split("/")[:-1] for path, file in files.items()}
    shared = len(os.path.commonprefix(list(folders.values())))  # noqa: RUF071
    return ((path, _whole(name)) for path, names in folders.items() for name in names[shared:])


def _from_metadata(files: Iterable[Path]) -> Iterator[tuple[Path, str]]:
    for path in files:
        for key, text in probe(path).metadata.items():
            if (field := plain_name(key)) in _FIELDS:
                yield path, text if field in ("genre", "mood", "style") else _whole(text)


def _whole(name: str) -> str:
    """A name such as "Earth, Wind & Fire" is one tag."""
    return _SEPARATOR.sub(" ", unicodedata.normalize("NFKC", name))


def _from_table(name: str, files: Mapping[Path, str], encoding: str | None) -> Iterator[tuple[Path, str]]:
    """A row names a file by the end of its path, with or without the suffix."""
    by_end: dict[str, list[Path]] = defaultdict(list)
    for path, file in files.items():
        parts = _plain_path(file).split("/")
        ends = ["/".join(parts[start:]) for start in range(len(parts))]
        for end in {*ends, *(end.removesuffix(PurePosixPath(end).suffix) for end in ends)}:
            by_end[end].append(path)
    strays = []
    for where, cell, texts in _rows(name, encoding):
        match by_end.get(_plain_path(cell), []):
            case [path]:
                yield from ((path, text) for text in texts)
            case []:
                strays.append(f"{where}: {cell!r}")
            case several:
                raise UserError(f"{where}: {len(several)} files are called {cell!r}; give its folder too")
    if strays:
        log.warning(f"{len(strays):,} rows of tags name no track that is used; the first is {strays[0]}")


def _plain_path(text: str) -> str:
    return unicodedata.normalize("NFKC", text).strip().casefold().replace("\\", "/").removeprefix("./")


def _rows(name: str, encoding: str | None) -> Iterator[tuple[str, str, list[str]]]:
    """Where each row stands, its file, and its cells of tags."""
    try:
        (file,) = find_files([name])
    except (UserError, ValueError):
        raise UserError(f"data.tags is {name}, which is no file; give folders, metadata or a CSV") from None
    stream, head = sniff(file)
    decoding = encodings(file, head, standard_encoding(encoding))[-1]
    reader = next(readers(stream, "table", decoding, "file"))
    header = [column for column in reader.header if column]  # type: ignore[attr-defined]
    named = [column for known in _FILE_COLUMNS for column in header if plain_name(column) == known]
    tagged = [column for column in header if plain_name(column) in _TAG_COLUMNS]
    if not (named and tagged):
        raise UserError(f"{file} has the columns {header}; name one of them file and another tags")
    if len(set(tagged)) < len(tagged):
        raise UserError(f"{file} has two columns of one name; put a track's tags in one cell, as a;b")
    if unused := [column for column in header if column not in (named[0], *tagged)]:
        log.warning(f"{file}: the columns {unused} give no tags; to use one, name it tags, genre or mood")
    for row, line, _ in reader.records():
        if isinstance(row, BadRecord):
            raise row
        # A list as pandas writes it, such as ['jazz', 'slow'], loses its brackets and quotes.
        cells = [row.get(column, "").strip() for column in tagged]
        texts = [
            re.sub(r"""^\[['"]?|['"]?\]$|['"]?\s*,\s*['"]?""", ",", c) if c[:1] == "[" else c for c in cells
        ]
        yield reader.where(line), row.get(named[0], ""), texts
