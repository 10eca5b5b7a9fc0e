"""Metrics of weighted rows, against scikit-learn, repeated rows and simulation."""

import numpy as np
import pytest
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, roc_auc_score
from support import on_ranks

from prectr.pipeline.metrics import binary
from prectr.pipeline.metrics.auc import auc
from prectr.pipeline.metrics.calibration import Clicks, class_sums, fit_calibration
from prectr.pipeline.metrics.score_sample import ScoreSample
from prectr.pipeline.report.diagnostics import by_rarity, calibration
from prectr.pipeline.study.interval import rows_variance


def draw(rows=3000, decimals=1, seed=0):
    """Weights have a long tail and zeros, and depend on the label and on the logit."""
    random = np.random.default_rng(seed)
    logits = random.normal(-1, 1, rows).round(decimals).astype(np.float32)
    clicked = random.random(rows) < expit(logits)
    weights = random.lognormal(logits * clicked / 2, 0.7) * (random.random(rows) < 0.9)
    return logits, clicked, weights


def measure(context):
    binary.RUN_ROWS, binary.MARK_EVERY, results = 256, 8, []
    for decimals, only_negatives in ((0, False), (6, False), (1, True)):
        logits, clicked, weights = draw(decimals=decimals)
        weights = weights * ~clicked if only_negatives else weights
        metrics = binary.ClickMetrics()
        for rows in np.array_split(np.flatnonzero(np.arange(3000) % 5 // 3 == context.rank), 7):
            metrics.add(logits[rows], clicked[rows], weights[rows])
        results.append(metrics.result(context))
        metrics.close()
    return results


def test_weighted_metrics_over_uneven_ranks_equal_scikit_learn():
    for *results, one_class in on_ranks(3, measure):
        assert one_class == {"rows": 3000}
        for result, decimals in zip(results, (0, 6), strict=True):
            logits, clicked, weights = draw(decimals=decimals)
            scores, rate = expit(logits.astype(float)), np.average(clicked, weights=weights)
            loss = log_loss(clicked, scores, sample_weight=weights)
            constant = log_loss(clicked, np.full(3000, rate), sample_weight=weights)
            expected = {
                "auc": roc_auc_score(clicked, logits, sample_weight=weights),
                "logloss": loss,
                "normalised_entropy": loss / constant,
                "calibration": np.average(scores, weights=weights) / rate,
                "rows": 3000,
            }
            assert result == pytest.approx(expected, abs=1e-12)
            assert auc(logits, clicked, weights) == pytest.approx(expected["auc"], abs=1e-12)


def test_the_calibration_is_a_weighted_logistic_regression_at_any_scale():
    logits, clicked, weights = draw(10_000, decimals=6)
    logits, rate = 3 * logits.astype(float) + 1, np.average(clicked, weights=weights)
    fitted = LogisticRegression(C=1e9, tol=1e-9).fit(logits[:, None], clicked, weights)
    for scale in (1e-6, 1e6):
        line = fit_calibration(logits, clicked, rate, weights * scale)
        expected = fitted.coef_.item(), fitted.intercept_.item()
        assert (line.slope, line.intercept) == pytest.approx(expected, abs=3e-3)


def test_the_bins_of_a_report_are_those_of_repeated_rows():
    logits, clicked, _ = draw(decimals=1)
    repeats = np.random.default_rng(1).integers(0, 4, 3000) * (1 + (logits > 0))
    columns = np.arange(3000), clicked, logits, np.arange(3000) % 7
    weighted = ScoreSample(*columns, repeats / 10)
    repeated = ScoreSample(*(column.repeat(repeats) for column in columns))
    for bins, count in ((calibration, 10), (by_rarity, 3)):
        assert len(bins(weighted)) == count
        for found, expected in zip(bins(weighted), bins(repeated), strict=True):
            assert found | {"rows": 0} == pytest.approx(expected | {"rows": 0})


def test_the_standard_errors_of_weighted_rows_are_those_of_repeated_draws():
    rates, gains, of_rates, of_gains = [], [], [], []
    for seed in range(400):
        logits, clicked, weights = draw(1000, 6, seed)
        worse = logits + np.random.default_rng([seed, 1]).normal(size=1000)
        clicks = Clicks.effective(class_sums(clicked, weights))
        assert clicks.rate == pytest.approx(np.average(clicked, weights=weights))
        rates.append(clicks.rate)
        of_rates.append(clicks.rate * (1 - clicks.rate) / clicks.rows)
        gains.append(auc(logits, clicked, weights) - auc(worse, clicked, weights))
        of_gains.append(rows_variance([logits] * 2, [worse] * 2, clicked, weights))
    assert np.mean(of_rates) == pytest.approx(np.var(rates), rel=0.2)
    assert np.mean(of_gains) == pytest.approx(np.var(gains), rel=0.2)
