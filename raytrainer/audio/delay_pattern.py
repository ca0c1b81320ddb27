"""MusicGen's delay pattern, in which each codebook runs later than the one before."""

import numpy as np

NO_CODE = -1


def delay(codes: np.ndarray, lag: int) -> np.ndarray:
    """Apply the delay pattern: each codebook lags the one before, and so is predicted knowing its code.

    (..., frames, books) becomes (..., frames + lag x (books - 1), books), with NO_CODE in the corners.
    """
    *lead, frames, books = codes.shape
    steps = np.full((*lead, frames + lag * (books - 1), books), NO_CODE, np.int64)
    steps[..., _steps_of(frames, books, lag), np.arange(books)] = codes
    return steps


def undelay(steps: np.ndarray, lag: int) -> np.ndarray:
    *_, length, books = steps.shape
    return steps[..., _steps_of(length - lag * (books - 1), books, lag), np.arange(books)]


def _steps_of(frames: int, books: int, lag: int) -> np.ndarray:
    return np.arange(frames)[:, None] + lag * np.arange(books)
