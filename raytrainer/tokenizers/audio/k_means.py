"""Seeded k-means."""

import torch

_BLOCK = 512  # points compared with the centres at once, so that the distances stay in the cache


def nearest(points: torch.Tensor, centres: torch.Tensor) -> torch.Tensor:
    squares = centres.square().sum(1)  # a point's own square changes no ranking
    found = torch.empty(len(points), dtype=torch.long)
    for block, into in zip(points.split(_BLOCK), found.split(_BLOCK), strict=True):
        # NumPy's argmin is vectorised, unlike torch's.
        torch.addmm(squares, block, centres.T, alpha=-2).numpy().argmin(1, out=into.numpy())
    return found


def k_means(points: torch.Tensor, size: int, rounds: int, generator: torch.Generator) -> torch.Tensor:
    """Lloyd's algorithm, growing by splits. A centre seeded on one point tends to keep just that."""
    centres = points.mean(0, keepdim=True)
    while len(centres) < size:
        centres = torch.cat([centres, centres[: size - len(centres)]])
        sample = points[torch.randint(len(points), (32 * len(centres),), generator=generator)]
        centres += 0.01 * sample.std() * torch.randn(centres.shape, generator=generator)
        for _ in range(3):
            centres = _improved(centres, sample, generator)
    for _ in range(rounds):
        centres = _improved(centres, points, generator)
    return centres


def _improved(centres: torch.Tensor, points: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    owner = nearest(points, centres)
    counts = torch.bincount(owner, minlength=len(centres))
    means = torch.zeros_like(centres).index_add_(0, owner, points) / counts.clamp(min=1)[:, None]
    # A centre with hardly any points moves in on a cluster, picked by its size.
    idle = (counts < max(1, len(points) // len(centres) // 10)).nonzero().flatten()
    picked = torch.randint(len(points), (len(idle),), generator=generator)
    means[idle] = torch.lerp(means[owner[picked]], points[picked], 0.05)
    return means
