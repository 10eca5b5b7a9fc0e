"""The interval of a gain, against simulated studies whose true gain is known."""

import numpy as np
import pytest
from scipy.stats import norm
from sklearn.metrics import roc_auc_score

from prectr.pipeline.metrics.auc import placements
from prectr.pipeline.study.interval import interval, rows_variance

ROWS, STUDIES = 400, 300
CLICKED = np.arange(ROWS) % 4 == 0


def study(random, seeds, lift, of_seed, of_arm, of_run):
    """Logits have noise of the row, of the arm on that row, and of the run on that row."""
    row = random.normal(size=ROWS)
    arms = []
    for separation in (1.5 + lift, 1.5):
        shared = row + of_arm * random.normal(size=ROWS)
        luck = of_seed * random.normal(size=(seeds, 1))
        arms.append(
            CLICKED * (separation + luck) + shared + of_run * random.normal(size=(seeds, ROWS))
        )
    aucs = [[placements(own, CLICKED)[CLICKED].mean() for own in arm] for arm in arms]
    return np.subtract(*aucs), rows_variance(*arms, CLICKED)


@pytest.mark.parametrize("seeds", [2, 3, 5])
@pytest.mark.parametrize(
    ("lift", "of_seed", "of_arm", "of_run"),
    [(0, 0.1, 0, 0.5), (0, 0, 0, 0.5), (0.2, 0.1, 0.4, 0.3), (0.2, 0.01, 0.6, 0.1)],
    ids=["identical", "identical but for noise", "seeds and rows", "mostly rows"],
)
def test_the_interval_covers_the_true_gain(seeds, lift, of_seed, of_arm, of_run):
    random = np.random.default_rng(seeds)
    spread = np.sqrt(2 * (1 + of_arm**2 + of_run**2) + of_seed**2)
    true = norm.cdf((1.5 + lift) / spread) - norm.cdf(1.5 / spread)
    studies = [study(random, seeds, lift, of_seed, of_arm, of_run) for _ in range(STUDIES)]
    found = [interval(*own) for own in studies]
    assert np.mean([own.low <= true <= own.high for own in found]) >= 0.93
    if seeds == 5:  # and it is not wide for safety's sake
        error = np.std([own.mean for own in found])
        assert np.median([own.high - own.mean for own in found]) < 3 * error
    if of_arm == 0.6 and seeds == 5:  # the rows' term is needed
        blind = [interval(gains, 0) for gains, _ in studies]
        assert np.mean([own.low <= true <= own.high for own in blind]) < 0.6


def test_among_many_identical_arms_a_winner_is_rare():
    random = np.random.default_rng(0)
    aucs = random.normal(0.8, 0.001, (500, 7, 5))
    verdicts = [{interval(arm - own[0], 0, 6).verdict for arm in own[1:]} for own in aucs]
    assert np.mean([own != {"no detectable gain"} for own in verdicts]) < 0.06


def test_a_clear_difference_is_found():
    random = np.random.default_rng(0)
    assert interval(*study(random, 5, 0.6, 0.02, 0.1, 0.1)).verdict == "gain"
    assert interval(*study(random, 5, -0.6, 0.02, 0.1, 0.1)).verdict == "loss"


def test_placements_average_to_the_auc_with_ties():
    logits = (np.random.default_rng(0).normal(size=ROWS) + CLICKED).round()
    for own in (CLICKED, ~CLICKED):
        mean = placements(logits, CLICKED)[own].mean()
        assert mean == pytest.approx(roc_auc_score(CLICKED, logits))
