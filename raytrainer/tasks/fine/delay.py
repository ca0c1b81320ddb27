"""The delay pattern: each codebook lags the one before, so that it is predicted knowing that one's code."""

import numpy as np

NO_CODE = -1


def delay(codes: np.ndarray, lag: int) -> np.ndarray:
    """(..., frames, books) to (..., frames + lag x (books - 1), books), with NO_CODE in the corners."""
    *lead, frames, books = codes.shape
    steps = np.full((*lead, frames + lag * (books - 1), books), NO_CODE, np.int64)
    steps[..., _steps_of(frames, books, lag), np.arange(books)] = codes
    return steps


def undelay(steps: np.ndarray, lag: int) -> np.ndarray:
    *_, length, books = steps.shape
    return steps[..., _steps_of(length - lag * (books - 1), books, lag), np.arange(books)]


def _steps_of(frames: int, books: int, lag: int) -> np.ndarray:
    return np.arange(frames)[:, None] + lag * np.arange(books)
