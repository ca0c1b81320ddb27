"""The samples that a page shows: a few steps spread over the run, within a size."""

import base64
import re
from collections import defaultdict
from dataclasses import dataclass

from raytrainer.reporting.records import RunRecord
from raytrainer.reporting.thinning import spread
from raytrainer.training.run_folder import SAMPLES

_FILE = re.compile(r"step-(\d+)-([^/]+)\.(txt|wav|png)")
_MEDIA = {"wav": "audio/wav", "png": "image/png"}
_MOST_STEPS, _MOST_BYTES = 9, 24 * 2**20
# A young model writes control characters, which a browser would drop or hide.
_VISIBLE = {code: 0x2400 + code for code in range(32) if chr(code) not in "\n\t"}


@dataclass(frozen=True)
class GalleryItem:
    step: int
    name: str
    parts: dict[str, str]
    """By the file's ending: text as it is, and sound and pictures as data URIs."""


@dataclass(frozen=True)
class Gallery:
    samples: list[GalleryItem]
    left_out: int


def gallery(run: RunRecord, runs: int = 1) -> Gallery:
    """A run that shares the page with others shows only its last samples."""
    folder = run.folder / SAMPLES
    files: dict[tuple[int, str], dict[str, int]] = defaultdict(dict)
    for file, size in folder.walk():
        if (found := _FILE.fullmatch(file)) and int(found[1]) <= run.status.step:
            files[int(found[1]), found[2]][file] = size
    sizes = {sample: sum(parts.values()) for sample, parts in files.items()}
    chosen = _within(sizes, _MOST_STEPS if runs == 1 else 1, _MOST_BYTES // runs)
    samples = [
        GalleryItem(*sample, dict(_embedded(file, folder.read(file)) for file in files[sample]))
        for sample in chosen
    ]
    return Gallery(samples, len(files) - len(samples))


def _within(sizes: dict[tuple[int, str], int], most_steps: int, most_bytes: int) -> list[tuple[int, str]]:
    """Fewer steps until they fit, and then fewer of the last step's samples, down to one."""
    steps = sorted({step for step, _ in sizes})
    for count in range(most_steps, 0, -1):
        shown = {steps[at] for at in spread(len(steps), count)}
        chosen = sorted(sample for sample in sizes if sample[0] in shown)
        if sum(map(sizes.__getitem__, chosen)) <= most_bytes:
            break
    while len(chosen) > 1 and sum(map(sizes.__getitem__, chosen)) > most_bytes:
        chosen.pop()
    return chosen


def _embedded(file: str, content: bytes) -> tuple[str, str]:
    ending = file.rpartition(".")[2]
    if ending in _MEDIA:
        return ending, f"data:{_MEDIA[ending]};base64,{base64.b64encode(content).decode()}"
    return ending, content.decode(errors="replace").translate(_VISIBLE)
