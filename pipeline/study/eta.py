"""The time that a study has left, from the pace of the jobs that it has finished."""

import statistics
from collections import Counter, defaultdict

from prectr.pipeline.observability.console import duration


class EtaEstimator:
    """Assume that jobs of one kind, such as an arm's finetuning, take equally long."""

    def __init__(self) -> None:
        self._left: Counter[str] = Counter()
        self._seconds: dict[str, list[float]] = defaultdict(list)

    def expect(self, kind: str, jobs: int) -> None:
        self._left[kind] += jobs

    def finish(self, kind: str, seconds: float) -> None:
        self._left[kind] = max(0, self._left[kind] - 1)
        self._seconds[kind].append(seconds)

    def seconds_left(self) -> float | None:
        """Estimate the time left. A kind that has not run yet counts as the mean of the others."""
        pace = {kind: statistics.mean(seconds) for kind, seconds in self._seconds.items()}
        if not pace:
            return None
        usual = statistics.mean(pace.values())
        return sum(jobs * pace.get(kind, usual) for kind, jobs in self._left.items())

    def __str__(self) -> str:
        if (seconds := self.seconds_left()) is None:
            return "the time left is not known yet"
        return f"about {duration(seconds)} left"
