"""The factor that keeps float16 gradients from underflowing."""

from dataclasses import dataclass

_GROW_AFTER = 2000


@dataclass
class LossScale:
    value: float = 2.0**16
    calm_steps: int = 0

    def absorbs(self, overflowed: bool) -> bool:
        """Adapt to one step. True for an overflow that a smaller factor may cure, which is no divergence."""
        self.calm_steps = 0 if overflowed else self.calm_steps + 1
        if self.calm_steps == _GROW_AFTER:
            self.value, self.calm_steps = self.value * 2, 0
        if overflowed and self.value > 1:
            self.value /= 2
            return True
        return False
