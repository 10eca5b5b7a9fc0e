"""The multiplier on every learning rate, and so on every decay."""

import math

PLATEAU_CUT = 0.1


class LRScheduler:
    """A linear warm-up, times a constant, a cosine or cuts on a plateau."""

    def __init__(self, kind: str, total_steps: int, plateau_epochs: int, warmup: int = 0) -> None:
        self._kind = kind
        self._total_steps = total_steps
        self._plateau_epochs = plateau_epochs
        self._warmup = max(1, min(warmup, total_steps // 3))
        self.level = 1.0

    def factor(self, step: int) -> float:
        """Return the learning rate's multiplier for the step after `step` finished ones."""
        # At the full learning rate, the first steps of Adam and Adagrad magnify rounding errors so
        # much that runs on different numbers of ranks drift apart at once.
        ramp = min(1, (step + 1) / self._warmup)
        if self._kind == "cosine":
            return ramp * (1 + math.cos(math.pi * step / self._total_steps)) / 2
        return ramp * self.level

    def end_epoch(self, since_best: int) -> None:
        """Cut the learning rate on a plateau. `since_best` counts the epochs since the best."""
        if self._kind == "plateau" and since_best and since_best % self._plateau_epochs == 0:
            self.level *= PLATEAU_CUT
