import numpy as np
import pytest
from scipy.special import expit
from sklearn.metrics import log_loss, roc_auc_score
from support import on_ranks

from prectr.pipeline.metrics import binary as metrics


def cases():
    random = np.random.default_rng(0)
    for decimals in (0, 1, 6):  # from many ties to none
        for rows in (2, 17, 5000):
            clicked = np.array([True, False, *(random.random(rows - 2) < 0.2)])
            logits = (random.normal(size=rows) + clicked).round(decimals).astype(np.float32)
            # Uneven shares, with none for rank 1.
            yield logits, clicked, random.choice([0, 2], size=rows, p=[0.8, 0.2])


def measure(context, run_rows, mark_every):
    metrics.RUN_ROWS, metrics.MARK_EVERY, results = run_rows, mark_every, []
    for logits, clicked, owner in cases():
        own = metrics.ClickMetrics()
        for batch in np.array_split(np.flatnonzero(owner == context.rank), 7):
            own.add(logits[batch], clicked[batch])
        results.append(own.result(context))
        own.close()
    return results


@pytest.mark.parametrize(("run_rows", "mark_every"), [(1 << 19, 1024), (256, 8), (50, 1)])
def test_metrics_over_uneven_ranks_equal_scikit_learn(run_rows, mark_every):
    for results in on_ranks(3, measure, run_rows, mark_every):
        for result, (logits, clicked, _) in zip(results, cases(), strict=True):
            assert result["rows"] == len(logits)
            assert result["auc"] == pytest.approx(roc_auc_score(clicked, logits), abs=1e-12)
            expected = log_loss(clicked, expit(logits.astype(float)))
            assert result["logloss"] == pytest.approx(expected, abs=1e-12)
            constant = log_loss(clicked, np.full(len(clicked), clicked.mean()))
            assert result["normalised_entropy"] == pytest.approx(expected / constant)
            assert result["calibration"] == pytest.approx(expit(logits).mean() / clicked.mean())
