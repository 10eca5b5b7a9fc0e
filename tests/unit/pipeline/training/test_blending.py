import numpy as np
import pytest
import torch
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

from prectr.modules.probe import Views
from prectr.pipeline.training.blending import components, ridge
from prectr.pipeline.training.blending.folds import held_out_quarters
from prectr.pipeline.training.blending.stacking import stack


def problem(seed, rows=1200, width=20):
    random = np.random.default_rng(seed)
    inputs = random.normal(size=(rows, width)) / width**0.5 + 3
    labels = random.random(rows) < expit((inputs - 3) @ random.normal(size=width) * 2 - 1)
    return inputs, labels, random.uniform(0.5, 1.5, rows), np.arange(rows) % 6


def fitted(inputs, labels, weights, folds, *tried):
    floats = (torch.tensor(part, dtype=torch.float32) for part in (labels, weights))
    inputs = torch.tensor(inputs, dtype=torch.float32)
    return ridge.fit_ridge(*floats, torch.tensor(folds), inputs, torch.zeros(0), *tried)


@pytest.mark.parametrize("seed", range(3))
def test_the_probe_and_its_folds_are_those_of_scikit_learn(seed):
    inputs, labels, weights, folds = problem(seed)
    found = fitted(inputs, labels, weights, folds, [1])

    def logits(rows):
        model = LogisticRegression(C=1, tol=1e-8, max_iter=1000)
        return model.fit(inputs[rows], labels[rows], weights[rows]).decision_function(inputs)

    np.testing.assert_allclose(
        inputs @ found.weights.numpy() + found.intercept, logits(folds >= 0), atol=0.01
    )
    exact = np.choose(folds, [logits(folds != fold) for fold in range(6)])
    np.testing.assert_allclose(found.out_of_fold, exact, atol=0.01)


def test_the_probe_of_noise_stays_flat():
    inputs, labels, weights, folds = problem(0, width=200)
    found = fitted(inputs, np.random.default_rng(1).permutation(labels), weights, folds)
    assert (inputs @ found.weights.numpy()).std() < 0.15


def test_stacking_finds_the_true_weights_and_none_below_zero():
    random = np.random.default_rng(0)
    logits = random.normal(size=(40_000, 3))
    clicked = random.random(len(logits)) < expit(logits @ [0.8, 0.4, -0.3] - 1)
    found = stack(logits, clicked, np.ones(len(logits)))
    np.testing.assert_allclose(found, [0.8, 0.4, 0, -1], atol=0.05)


def test_on_few_rows_a_stack_is_hardly_worse_than_its_best_model():
    random, excess = np.random.default_rng(0), []
    for _ in range(30):
        logits = random.normal(size=(5300, 3)) * 1.5
        clicked = random.random(len(logits)) < expit(logits[:, 1] - 1)
        found = stack(logits[:300], clicked[:300], np.ones(300))
        mixed, best = logits[300:] @ found[:3] + found[3], logits[300:, 1] - 1
        excess.append(np.subtract(*(log_loss(clicked[300:], expit(of)) for of in (mixed, best))))
    # A plain fit of four parameters would lose 4 / (2 x 300) in expectation, and an even mix 0.1.
    assert np.mean(excess) < 0.008


def test_components_keep_the_leading_directions_whatever_a_views_scale(monkeypatch):
    monkeypatch.setattr(components, "COMPONENTS", 12)
    generator = torch.Generator().manual_seed(0)
    causes = torch.randn(2000, 8, generator=generator)
    q, embeddings = (part @ torch.randn(4, 50, generator=generator) for part in causes.chunk(2, 1))
    views = Views(causes[:, :1], q[:, :0], 1000 * q, embeddings / 1000, torch.zeros(2000, 16))
    (matrix,) = components.principal_components([views])
    reduced = (torch.cat(views, dim=1) @ matrix).double().numpy()
    assert reduced.var(0).sum() == pytest.approx(1, abs=0.01)
    residuals = causes.numpy() - reduced @ np.linalg.lstsq(reduced, causes.numpy(), rcond=1e-4)[0]
    assert np.abs(residuals).max() < 0.01


@pytest.mark.parametrize(
    ("rows", "rarer", "count"), [(1200, 10, 4), (24_000, 60, 2), (24_000, 900, 0), (240_000, 9, 0)]
)
def test_only_a_small_task_with_few_validation_clicks_is_trained_again(rows, rarer, count):
    quarters = held_out_quarters(np.arange(rows) % 4, rarer)
    assert np.sum(quarters) == rows * count / 4 == np.any(quarters, 0).sum()
