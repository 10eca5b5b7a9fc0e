"""A log whose true probabilities are known, with several labels and a weight."""

import numpy as np
import pandas as pd
from scipy.special import expit
from sklearn.metrics import log_loss, roc_auc_score

BRIEF = [
    *("model.name=dnn", "model.hidden=16", "model.embedding_dim=4", "precision=fp32"),
    *("pretrain.objective=none", "finetune.epochs=2", "finetune.lr=0.01", "batch_size=256"),
]


def traffic(rows, seed=0, base=-1.0):
    """`buy` follows `click` and is empty without one. `like` is independent, and at times empty."""
    random = np.random.default_rng(seed)
    user, item = random.integers(12, size=(2, rows))
    click = random.random(rows) < expit(base + (user % 2 - 0.5) * 2 + (item % 3 - 1))
    buy = random.random(rows) < np.where(item < 6, 0.15, 0.8)
    like = random.random(rows) < np.where(user < 6, 0.1, 0.7)
    return pd.DataFrame(
        {
            "user": [f"u{value}" for value in user],
            "item": [f"i{value}" for value in item],
            "click": click.astype(int),
            "buy": pd.array(buy, "Int8"),
            "like": pd.array(like, "Int8"),
            "w": random.lognormal(size=rows).round(3) * (random.random(rows) < 0.9),
        }
    ).assign(buy=lambda t: t["buy"].where(click), like=lambda t: t["like"].where(t.index % 5 > 0))


def down_sampled(rows, rate, seed=1):
    kept = np.random.default_rng(seed).random(len(rows)) < rate
    return rows[(rows["click"] == 1) | kept].reset_index(drop=True)


def saved(rows, path):
    rows.to_csv(path, index=False)
    return path


def split_of(rows, run, split):
    return rows.iloc[pd.read_parquet(run / "data" / split)["row"]]


def metrics_of(labels, scores, weights=None):
    """Return scikit-learn's metrics of the rows that have a label."""
    known = labels.notna().to_numpy()
    weights = (np.ones(len(labels)) if weights is None else np.asarray(weights, float))[known]
    labels, scores = labels[known].to_numpy(int), np.asarray(scores)[known]
    rate = np.average(labels, weights=weights)
    loss = log_loss(labels, scores, sample_weight=weights)
    constant = log_loss(labels, np.full(len(labels), rate), sample_weight=weights)
    return {
        "auc": roc_auc_score(labels, scores, sample_weight=weights),
        "logloss": loss,
        "normalised_entropy": loss / constant,
        "calibration": np.average(scores, weights=weights) / rate,
        "rows": len(labels),
    }
