"""The line that corrects a model's scores, against scikit-learn and known distortions."""

import numpy as np
import pytest
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

from prectr.pipeline.metrics.calibration import Clicks, fit_calibration, shortcomings, target_rate


def draw(rows, seed=0):
    random = np.random.default_rng(seed)
    true = random.normal(-2, 1, rows)
    return true, random.random(rows) < expit(true)


@pytest.mark.parametrize(("slope", "shift"), [(3, 0), (0.2, 1), (2, -9), (50, 0)])
def test_the_line_is_that_of_a_logistic_regression(slope, shift):
    true, clicked = draw(20_000)
    logits = slope * true + shift
    line = fit_calibration(logits, clicked, clicked.mean())
    theirs = LogisticRegression(C=1e9, tol=1e-9).fit(logits[:, None], clicked)
    ours = expit(line.slope * logits + line.intercept)
    np.testing.assert_allclose(ours, theirs.predict_proba(logits[:, None])[:, 1], atol=2e-3)
    assert np.abs(ours - expit(true)).mean() < 0.01


def test_a_shift_alone_is_mended_without_a_slope():
    true, clicked = draw(400)
    line = fit_calibration(true + 1.5, clicked, expit(true).mean())
    assert (line.slope, line.intercept) == (1, pytest.approx(-1.5))


def test_a_model_that_is_right_is_left_alone():
    for seed in range(30):
        true, clicked = draw(2000, seed)
        assert fit_calibration(true, clicked, expit(true).mean()) is None


@pytest.mark.parametrize("sign", [0, -1])
def test_a_model_of_noise_or_of_the_wrong_order_keeps_its_order_and_nears_a_constant(sign):
    true, clicked = draw(300)
    logits = sign * true + np.random.default_rng(1).normal(size=300)
    line = fit_calibration(logits, clicked, clicked.mean())
    scores = expit(line.slope * logits + line.intercept)
    assert (np.diff(scores[logits.argsort()]) > 0).all()
    assert log_loss(clicked, scores) < 1.01 * log_loss(clicked, np.full(300, clicked.mean()))


def test_too_few_rows_or_clicks_give_no_line():
    true, clicked = draw(99)
    assert fit_calibration(true + 3, clicked, 0.15) is None
    assert fit_calibration(draw(5000)[0] + 3, np.arange(5000) < 9, 0.002) is None


def test_training_rows_steady_the_rate_unless_it_has_drifted():
    assert target_rate(Clicks(320, 3200), Clicks(48, 400)) == 368 / 3600
    assert target_rate(Clicks(320, 3200), Clicks(100, 400)) == 0.25
    assert target_rate(Clicks(320, 3200), Clicks(100, 400), is_random_split=True) == 420 / 3600


@pytest.mark.parametrize(
    ("entropy", "ratio", "positives", "count"),
    [
        (0.9, 1.08, 10**6, 0),
        (0.9, 1.3, 40, 0),
        (0.9, 0.85, 4000, 1),
        (0.9, 3, 4, 1),
        (1.2, 2, 40, 2),
    ],
)
def test_a_poor_model_is_named(entropy, ratio, positives, count):
    metrics = {"normalised_entropy": entropy, "calibration": ratio}
    assert len(list(shortcomings(metrics, Clicks(positives, 10 * positives)))) == count
