"""Sees a slow blow-up coming: gradient norm and loss both climbing through the window."""

from statistics import fmean

from raytrainer.config.guards import ClipConfig, PanicConfig
from raytrainer.training.guards.clip import StepHistory, norm_percentile


def is_panic(config: PanicConfig, clip: ClipConfig, history: StepHistory) -> bool:
    third = clip.window // 3
    thirds = (slice(0, third), slice(third, 2 * third), slice(2 * third, None))
    p1, p2, p3 = (norm_percentile(history.norms[-clip.window :][part], clip) for part in thirds)
    l1, l2, l3 = (fmean(history.losses[-clip.window :][part]) for part in thirds)
    return p2 > config.growth * p1 and p3 > config.growth * p2 and l1 < l2 < l3


def panic_lr_factor(config: PanicConfig, clip: ClipConfig) -> float:
    return config.lr_factor ** (3 / clip.window)


def panic_clears_optimizer(config: PanicConfig, clip: ClipConfig, panics: int) -> bool:
    return panics % max(1, int(config.reset_share * clip.window)) == 0
