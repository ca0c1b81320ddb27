"""Long series as few points."""

import numpy as np


def extremes(values: np.ndarray, stretches: int) -> np.ndarray:
    """The places of both ends, and of the lowest and highest value of each stretch, so no spike is lost."""
    if len(values) <= 2 * stretches:
        return np.arange(len(values))
    kept = [0, len(values) - 1]
    for part in _cut(len(values), stretches):
        kept += [part.start + int(values[part].argmin()), part.start + int(values[part].argmax())]
    return np.unique(kept)


def trend(values: np.ndarray, stretches: int) -> tuple[np.ndarray, np.ndarray]:
    """The middle place and the median of each stretch. Unlike a mean, no spike bends it."""
    parts = _cut(len(values), min(stretches, len(values)))
    places = np.array([(part.start + part.stop - 1) // 2 for part in parts], dtype=int)
    return places, np.array([np.median(values[part]) for part in parts])


def spread(count: int, most: int) -> list[int]:
    """At most `most` places among `count`, evenly apart, the last among them."""
    return sorted({round(place) for place in np.linspace(count - 1, 0, min(count, most))})


def _cut(length: int, stretches: int) -> list[slice]:
    return [slice(length * at // stretches, length * (at + 1) // stretches) for at in range(stretches)]
