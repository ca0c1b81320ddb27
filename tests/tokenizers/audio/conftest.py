import numpy as np
import pytest


@pytest.fixture(scope="session")
def melody():
    """Makes seeded notes with overtones, over faint noise."""

    def make(seconds, rate=24_000, seed=0):
        random = np.random.default_rng(seed)
        time = np.arange(int(seconds * rate)) / rate
        notes = 220 * 2 ** (random.choice([0, 3, 5, 7, 10], int(seconds * 2) + 1) / 12)
        phase = 2 * np.pi * np.cumsum(notes[(time * 2).astype(int)]) / rate
        sound = sum(0.2 / overtone * np.sin(overtone * phase) for overtone in (1, 2, 3))
        return (sound + random.normal(0, 0.002, len(time))).astype(np.float32)

    return make
