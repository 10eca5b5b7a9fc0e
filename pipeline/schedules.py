"""The multiplier on every learning rate, and so on every decay."""

import math

PLATEAU_CUT = 0.1


class Schedule:
    def __init__(self, kind: str, total_steps: int) -> None:
        self._kind = kind
        self._total_steps = total_steps
        self._level = 1.0

    def factor(self, step: int) -> float:
        """For the step that follows `step` finished ones."""
        if self._kind == "cosine":
            return (1 + math.cos(math.pi * step / self._total_steps)) / 2
        return self._level

    def end_epoch(self, improved: bool) -> None:
        if self._kind == "plateau" and not improved:
            self._level *= PLATEAU_CUT
