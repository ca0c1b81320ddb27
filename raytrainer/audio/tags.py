"""The tags of tracks."""

import re
import unicodedata
from collections.abc import Iterable

_SEPARATOR = re.compile(r"[,;|\n\0]")


def parse_tags(texts: str | Iterable[str]) -> list[str]:
    """The distinct tags in lists such as "Jazz, slow", sorted, without regard to case or spacing."""
    joined = unicodedata.normalize("NFKC", texts if isinstance(texts, str) else ",".join(texts))
    return sorted({" ".join(part.split()) for part in _SEPARATOR.split(joined.casefold())} - {""})
