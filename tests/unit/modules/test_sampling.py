"""Every random draw against its distribution."""

from collections import Counter

import numpy as np
import pytest
import torch
from scipy.stats import chisquare
from support import batch_of, cells, schema_of

from prectr.modules.layers.dropout import Dropout
from prectr.modules.pretraining.augmentation import Augmentation
from prectr.modules.pretraining.cl4ctr import TableSample
from prectr.modules.pretraining.corruption import FeatureMasking, FeatureReplacement
from prectr.modules.pretraining.mfp import MaskedFeaturePrediction, MaskingWithNoise
from prectr.modules.pretraining.sampling import FeatureSampler

COUNTS = np.array([[50, 0, 30, 20], [0, 10, 0, 90]])
SCHEMA = schema_of(*COUNTS)
ROWS = 10_000


def assert_follows(values, weights):
    weights = np.ravel(weights)
    seen = np.bincount(np.ravel(values), minlength=len(weights))
    expected = weights * seen.sum() / weights.sum()
    assert not seen[expected == 0].any()
    assert chisquare(seen[expected > 0], expected[expected > 0]).pvalue > 0.001


@pytest.mark.parametrize(("fields", "ratio", "count"), [(3, 0.3, 1), (25, 0.3, 7), (100, 0.29, 29)])
def test_distinct_fields_are_picked_evenly(fields, ratio, count):
    masking = FeatureMasking(schema_of(*[[1, 1]] * fields), ratio)
    masked = masking(batch_of([[[0]] * fields] * 3000)).masked
    assert (masked.sum(1) == count).all()
    assert chisquare(masked.sum(0)).pvalue > 0.001


@pytest.mark.parametrize("scope", ["field", "global"])
@pytest.mark.parametrize("draw", ["frequency", "uniform"])
@pytest.mark.parametrize("length", [1, 3])
def test_replacements(scope, draw, length):
    # No training row has these ids, so every draw shows.
    originals = [[1] * length, [0] * length]
    corrupted = FeatureReplacement(SCHEMA, 0.5, f"{scope}_{draw}")(batch_of([originals] * ROWS))
    weights = COUNTS if draw == "frequency" else np.sign(COUNTS)
    rows = cells(corrupted.features)
    assert (corrupted.targets["replaced"].sum(1) == 1).all()
    for field in range(2):
        drawn = np.array([row[field] for row in rows if row[field] != originals[field]])
        assert len(drawn) == corrupted.targets["replaced"][:, field].sum()
        own = weights.ravel() if scope == "global" else weights[field]
        drawn += 4 * field * (scope == "global")
        for place in range(length):
            assert_follows(drawn[:, place], own)
        if length > 1:
            assert_follows(drawn[:, 0] * len(own) + drawn[:, 2], np.outer(own, own))


@pytest.mark.parametrize("original", [[0], [0, 2]])
def test_a_draw_that_equals_the_original_in_any_order_is_not_labelled(original):
    replace = FeatureReplacement(schema_of([1, 0, 1]), 0.5, "field_frequency")
    corrupted = replace(batch_of([[original]] * 200))
    changed = [sorted(row[0]) != original for row in cells(corrupted.features)]
    assert corrupted.targets["replaced"][:, 0].tolist() == changed
    assert 60 < sum(changed) < 140


def test_the_feature_to_recover_is_any_of_its_bag():
    masked = FeatureMasking(SCHEMA, 0.5)(batch_of([[[0, 2, 2], [3]]] * ROWS))
    assert_follows(masked.targets["true"], [1, 0, 2, 0, 0, 0, 0, 3])


@pytest.mark.parametrize("group", [1, 5])
def test_noise_follows_frequency_and_is_drawn_for_each_group_of_masked_fields(group):
    config = MaskedFeaturePrediction.Config(corrupt_ratio=0.7, noise_samples=40, noise_group=group)
    counts = [*COUNTS, COUNTS[0]]
    masked = MaskingWithNoise(config, schema_of(*counts))(batch_of([[[0], [1], [2]]] * 100))
    noise = masked.candidates.values()[200:].view(-1, 40).unique(dim=0)
    assert len(noise) == 200 // group
    assert_follows(noise, counts)


def test_the_sampler_is_exactly_proportional_to_frequency():
    sampler = FeatureSampler(schema_of([0, 3, 1], [2, 0, 2, 0]))
    grid = (torch.arange(8, dtype=torch.float64) + 0.5) / 8
    assert sampler.anywhere(grid).tolist() == [1, 1, 1, 2, 3, 3, 5, 5]


def test_the_table_s_sample_gives_rare_features_equal_weight():
    sample = np.array(cells(TableSample(SCHEMA)(batch_of([[[0], [1]]] * ROWS)).features)[ROWS:])
    for field in range(2):
        assert_follows(sample[:, field], np.sign(COUNTS[field]))


def test_corruption_follows_the_batch_seed_and_no_other_row():
    replace = FeatureReplacement(SCHEMA, 0.5, "field_frequency")
    rows = [[[0, 2], [1]]] * 50

    def corrupt(rows, **place):
        return cells(replace(batch_of(rows, **place)).features)

    assert corrupt(rows) != corrupt(rows, seed=2)
    assert corrupt(rows)[1:] == corrupt([[[3, 3, 3], [3]], *rows[1:]])[1:]
    assert corrupt(rows)[20:] == corrupt(rows[20:], first=20, total=50)


@pytest.mark.parametrize("rate", [0, 0.1, 0.7])
def test_dropout_drops_each_position_at_its_rate_and_keeps_the_mean(rate):
    torch.manual_seed(0)
    ones = torch.ones(40_001, 7)
    dropped = Dropout(rate)(ones)
    assert (dropped == 0).float().mean(0).tolist() == pytest.approx([rate] * 7, abs=0.01)
    assert dropped[dropped > 0].unique().item() == pytest.approx(1 / (1 - rate), rel=1e-4)
    assert torch.equal(Dropout(rate).eval()(ones), ones)


@pytest.mark.parametrize("kind", ["random", "feature", "dimension"])
def test_cl4ctr_s_masks(kind):
    torch.manual_seed(0)
    zeroed = Augmentation(kind, 0.4)(torch.ones(ROWS, 3, 2)) == 0
    seen = Counter(tuple(row) for row in zeroed.flatten(1).int().tolist())
    if kind == "random":
        expected = {p: 0.4 ** sum(p) * 0.6 ** (6 - sum(p)) for p in np.ndindex((2,) * 6)}
    elif kind == "dimension":
        expected = {p * 3: 0.4 ** sum(p) * 0.6 ** (2 - sum(p)) for p in np.ndindex(2, 2)}
    else:  # floor(3 x 0.4) whole fields
        expected = {tuple(row.repeat(2)): 1 / 3 for row in np.eye(3, dtype=int)}
    assert set(seen) == set(expected)
    observed = [seen[pattern] for pattern in expected]
    assert chisquare(observed, np.array(list(expected.values())) * ROWS).pvalue > 0.001


def test_dropout_in_bf16_drops_the_same_elements_and_follows_torch_s_seed():
    values, dropped = torch.rand(101, 7) + 1, []
    for seed, dtype in ((0, torch.float32), (0, torch.bfloat16), (1, torch.float32)):
        torch.manual_seed(seed)
        dropped.append(Dropout(0.2)(values.to(dtype)).float())
    torch.testing.assert_close(dropped[1], dropped[0], rtol=0.01, atol=0)
    assert not torch.equal(dropped[0], dropped[2])
