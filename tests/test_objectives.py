"""Each loss and layer against its formula, written as loops."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from reference import plain_model
from scipy.stats import chisquare
from support import make_rows, settings

from prectr.modules.batch import Batch, Place, single_valued
from prectr.modules.corruption import FeatureMasking, FeatureReplacement
from prectr.modules.interactions import DNN, DCNv2
from prectr.modules.layers.dropout import Dropout
from prectr.modules.sampling import FrequencySampler
from prectr.modules.schema import Field, Schema

ROWS = 7
pytestmark = pytest.mark.usefixtures("_no_gradients")


@pytest.fixture
def _no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def case(tmp_path):
    """A schema, and a batch that starts inside a noise group and ends with a padding row."""
    rows, ids, labels = make_rows(tmp_path, 500)
    weights = torch.tensor([1 / (ROWS - 1)] * (ROWS - 1) + [0])
    features = single_valued(rows.schema.keys, torch.from_numpy(ids[:, :ROWS]).long())
    return rows.schema, Batch(
        features, torch.tensor(labels[:ROWS]).float(), weights, Place(1, 5, 20)
    )


def log_sigmoid(x):
    return -math.log1p(math.exp(-x))


def cross_entropy(logit, label):
    return -log_sigmoid(logit if label else -logit)


def test_click_loss(case):
    schema, batch = case
    model = plain_model(settings(), "finetune", schema).eval()
    q, head = model.backbone(batch.features).q, model.objective.head
    total = sum(
        cross_entropy(q[row] @ head.weight[0] + head.bias[0], batch.labels[row])
        for row in range(ROWS - 1)
    )
    assert model(batch).losses["click"].item() == pytest.approx(total / (ROWS - 1), rel=1e-5)


def test_rfd_loss(case):
    schema, batch = case
    model = plain_model(settings(pretrain__corrupt_ratio=0.5), "pretrain", schema).eval()
    corrupted = model.corruption(batch)
    q, (first, _, second) = model.backbone(corrupted.features).q, model.objective.head
    assert first.out_features == 32 * 4
    total = 0
    for row in range(ROWS - 1):
        logits = second.weight @ (first.weight @ q[row] + first.bias).clamp(min=0) + second.bias
        for field in range(4):
            changed = corrupted.ids[row, field] != batch.ids[row, field]
            total += cross_entropy(logits[field], changed) / 4
    assert model(batch).losses["rfd"].item() == pytest.approx(total / (ROWS - 1), rel=1e-5)


@pytest.mark.parametrize("group", [1, 3, 64])
def test_mfp_loss(case, group):
    schema, batch = case
    config = settings(
        pretrain__objective="mfp",
        pretrain__corrupt_ratio=0.5,
        pretrain__noise_samples=5,
        pretrain__noise_group=group,
    )
    model = plain_model(config, "pretrain", schema).eval()
    masked = model.corruption(batch)
    noise = masked.candidates.values()[ROWS * 2 :].view(-1, 5)
    counts = np.concatenate([field.counts for field in schema.fields])
    vectors = model.objective.vectors.rows["candidate"]
    shifts = model.objective.biases.rows["candidate"]

    def score(hidden, feature):
        probability = counts[feature] / counts.sum()
        bias = math.log(probability) + shifts[feature, 0]
        return hidden @ vectors[feature] + bias - math.log(5 * probability)

    total = 0
    for row in range(ROWS - 1):
        embeddings = [
            model.backbone.mask.vector
            if masked.masked[row, field]
            else model.backbone.tables.rows[f"f{field}"][batch.ids[row, field]]
            for field in range(4)
        ]
        q = model.backbone.interaction(torch.stack(embeddings)[None])[0]
        for field in masked.masked[row].nonzero()[:, 0].tolist():
            hidden = model.objective.head.project(q)[32 * field : 32 * field + 32]
            true = sum(schema.sizes[:field]) + batch.ids[row, field]
            total -= log_sigmoid(score(hidden, true)) / 2
            for feature in noise[(5 + row) // group - 5 // group]:
                total -= log_sigmoid(-score(hidden, feature)) / 2
    assert model(batch).losses["mfp"].item() == pytest.approx(total / (ROWS - 1), rel=1e-5)


def test_dcnv2_and_dnn_formulas():
    options = {"hidden": (5, 4), "batch_norm": False}
    dcn = DCNv2(DCNv2.Config(cross_layers=2, **options), 3, 2).eval()
    dnn = DNN(DNN.Config(**options), 3, 2).eval()
    dnn.mlp = dcn.mlp
    embeddings = torch.randn(4, 3, 2)
    for row, first in enumerate(embeddings.flatten(1)):
        crossed = deep = first
        for layer in dcn.cross:
            crossed = torch.stack(
                [
                    first[i] * (layer.weight[i] @ crossed + layer.bias[i]) + crossed[i]
                    for i in range(6)
                ]
            )
        for layer in (dcn.mlp[0], dcn.mlp[4]):
            deep = (layer.weight @ deep + layer.bias).clamp(min=0)
        torch.testing.assert_close(dcn(embeddings)[row], torch.cat([crossed, deep]))
        torch.testing.assert_close(dnn(embeddings)[row], deep)
    assert (dcn.output_dim, dnn.output_dim) == (10, 4)


@pytest.mark.parametrize("rate", [0, 0.1, 0.7])
def test_dropout_drops_each_position_at_its_rate_and_keeps_the_mean(rate):
    torch.manual_seed(0)
    ones = torch.ones(40_001, 7)
    dropped = Dropout(rate)(ones)
    assert (dropped == 0).float().mean(0).tolist() == pytest.approx([rate] * 7, abs=0.01)
    assert dropped[dropped > 0].unique().item() == pytest.approx(1 / (1 - rate), rel=1e-4)
    assert torch.equal(Dropout(rate).eval()(ones), ones)


def uniform_batch(schema, rows):
    features = single_valued(schema.keys, torch.zeros(len(schema.fields), rows, dtype=torch.long))
    return Batch(features, torch.zeros(rows), torch.ones(rows), Place(0, 0, rows))


@pytest.mark.parametrize(("fields", "ratio", "count"), [(3, 0.3, 1), (25, 0.3, 7), (100, 0.29, 29)])
def test_distinct_fields_are_picked_evenly(fields, ratio, count):
    schema = Schema(tuple(Field(str(i), np.array([1, 1])) for i in range(fields)), "")
    masked = FeatureMasking(schema, ratio, 1, 1)(uniform_batch(schema, 3000)).masked
    assert (masked.sum(1) == count).all()
    assert chisquare(masked.sum(0)).pvalue > 0.001


def test_replacements_follow_field_frequency_and_equal_draws_are_not_labelled():
    counts = np.array([[50, 0, 30, 20], [0, 10, 0, 90]])
    schema = Schema(tuple(Field(str(i), c) for i, c in enumerate(counts)), "")
    corrupted = FeatureReplacement(schema, 0.5)(uniform_batch(schema, 20_000))
    assert torch.equal(corrupted.targets["replaced"], corrupted.ids != 0)
    for field in range(2):
        # Half of the rows keep their 0, since the other field was picked.
        expected = counts[field] * 100 + [10_000, 0, 0, 0]
        seen = np.bincount(corrupted.ids[:, field], minlength=4)
        assert not seen[expected == 0].any()
        assert chisquare(seen[expected > 0], expected[expected > 0]).pvalue > 0.001


def test_noise_is_exactly_proportional_to_frequency():
    counts = [np.array([0, 3, 1]), np.array([2, 0, 2, 0])]
    sampler = FrequencySampler(Schema(tuple(Field("", c) for c in counts), ""))
    grid = (torch.arange(8, dtype=torch.float64) + 0.5) / 8
    assert sampler.anywhere(grid).tolist() == [1, 1, 1, 2, 3, 3, 5, 5]


def test_corruption_changes_with_the_batch_seed(case):
    schema, batch = case
    mask = FeatureMasking(schema, 0.5, 5, 2)
    assert torch.equal(mask(batch).masked, mask(batch).masked)
    assert not torch.equal(mask(batch).masked, mask(replace(batch, place=Place(2, 5, 20))).masked)
