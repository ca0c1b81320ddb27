"""Which parts of a preparation are done, so that one that was interrupted goes on where it stood."""

import sys
from dataclasses import dataclass
from typing import Any

from raytrainer.data.files import UNFINISHED
from raytrainer.storage import Folder


@dataclass(frozen=True)
class CompletionMarkers:
    """A task writes a part's receipt after its shards. They lie in the subfolder `UNFINISHED`."""

    folder: Folder

    def write(self, number: int, result: Any) -> None:
        (self.folder / UNFINISHED).write_json(f"{number}.json", result)

    def read(self, number: int) -> Any:
        return (self.folder / UNFINISHED).read_json(f"{number}.json")

    def missing(self, count: int) -> list[int]:
        """Of the parts numbered below `count`."""
        names = set((self.folder / UNFINISHED).names())
        missing = [number for number in range(count) if f"{number}.json" not in names]
        if len(missing) < count:
            print(f"resuming: {count - len(missing):,} of {count:,} parts are done", file=sys.stderr)
        return missing
