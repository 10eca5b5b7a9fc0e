"""Each loss against its formula, written as loops, on rows that have a bag."""

import math
from itertools import combinations, product

import numpy as np
import pytest
import torch
from support import batch_of, cells, make_rows, settings, stage_of
from support.reference import plain_model

from prectr.modules.backbone import Encoding
from prectr.modules.embedding.history import Items
from prectr.modules.fields.base import Field
from prectr.modules.fields.sequence import SequenceField
from prectr.modules.objective import Sizes
from prectr.modules.pretraining.geometry import alignment, uniformity
from prectr.modules.pretraining.next_item import ClickAndNextItem, NextItem
from prectr.modules.schema import Schema

ROWS, REAL, FIELDS, FIRST = 7, 6, 4, 5


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


class Case:
    """A model, and a batch that starts inside a noise group and ends with a padding row."""

    def __init__(self, folder, objective, **options):
        rows, ids, _ = make_rows(folder, 500, bags=(1,))
        self.schema, stage = rows.schema, stage_of(objective)
        self.clean = [[np.atleast_1d(own[row]).tolist() for own in ids] for row in range(ROWS)]
        self.batch = batch_of(self.clean, first=FIRST, total=20, padding=1)
        given = {f"{stage}__{key}": value for key, value in options.items()}
        given |= {f"{stage}__objective": objective, "pretrain__corrupt_ratio": 0.5}
        config = settings(**given, model__name="dcnv2", model__dropout=0, model__batch_norm=False)
        self.model = plain_model(config, stage, self.schema)
        self.objective = self.model.objective
        self.corrupted = self.model.corruption(self.batch)
        self.seen = cells(self.corrupted.features)

    def losses(self):
        return {name: loss.item() for name, loss in self.model(self.batch).losses.items()}

    def embed(self, row):
        tables = self.model.backbone.tables.rows
        return torch.stack(
            [
                sum(tables["all" if "all" in tables else f"f{field}"][i] for i in bag) / len(bag)
                for field, bag in enumerate(row)
            ]
        )

    def q(self, row, masked=()):
        embeddings = self.embed(row)
        for field in masked:
            embeddings[field] = self.model.backbone.mask.vector
        return self.model.backbone.interaction(embeddings[None])[0]

    def masked_fields(self, project):
        """(row, the head's 32 numbers, the true feature) for each masked field of a real row."""
        for row in range(REAL):
            fields = self.corrupted.targets["fields"][row].tolist()
            assert len(set(fields)) == 2
            hidden = project(self.q(self.clean[row], fields))
            for field, true in zip(fields, self.corrupted.targets["true"][row], strict=True):
                assert true - sum(self.schema.sizes[:field]) in self.clean[row][field]
                yield hidden[32 * field : 32 * field + 32], true


def close(**terms):
    return pytest.approx({name: float(value) for name, value in terms.items()}, rel=2e-5)


def cross_entropy(logit, label):
    return math.log1p(math.exp(-logit if label else logit))


def cosine(a, b):
    return a @ b / math.sqrt((a @ a) * (b @ b))


def two_layers(head, q):
    first, _, second = head
    return second.weight @ (first.weight @ q + first.bias).clamp(min=0) + second.bias


def click(case):
    head = case.objective.head
    logits = [case.q(row) @ head.weight[0] + head.bias[0] for row in case.clean[:REAL]]
    return sum(map(cross_entropy, logits, case.batch.labels)) / REAL


def rfd(case, objective, replaced):
    assert objective.head[0].out_features == 32 * FIELDS
    offsets = case.schema.offsets * ("all" in case.model.backbone.tables.rows)
    total = 0
    for clean, row in zip(case.clean[:REAL], replaced, strict=False):
        logits = two_layers(objective.head, case.q(row))
        for field in range(FIELDS):
            changed = sorted(row[field]) != sorted(clean[field] + offsets[field])
            total += cross_entropy(logits[field], changed)
    return total / FIELDS / REAL


def mfp(case, objective, samples=25, group=64):
    noise = case.corrupted.candidates.values()[ROWS * 2 :].view(-1, samples)
    counts = np.concatenate([field.counts for field in case.schema.fields])
    vectors, shifts = objective.vectors.rows["candidate"], objective.biases.rows["candidate"]

    def score(hidden, feature):
        probability = counts[feature] / counts.sum()
        bias = math.log(probability) + shifts[feature, 0]
        return hidden @ vectors[feature] + bias - math.log(samples * probability)

    total = 0
    for place, (hidden, true) in enumerate(case.masked_fields(objective.head.project), 2 * FIRST):
        total += cross_entropy(score(hidden, true), 1)
        for feature in noise[place // group - 2 * FIRST // group]:
            total += cross_entropy(score(hidden, feature), 0)
    return total / 2 / REAL


def shown(layer, q, label):
    scale, shift = layer.changes[int(label)].chunk(2)
    return q * (1 + scale) + shift


def test_label_rfd_draws_from_the_other_label_and_shows_its_head_the_label(tmp_path):
    case = Case(tmp_path, "label_rfd")
    case.objective.with_label.changes.normal_()
    total = 0
    for number, (clean, row) in enumerate(zip(case.clean[:REAL], case.seen, strict=False)):
        q = shown(case.objective.with_label, case.q(row), number % 2)
        for field, logit in enumerate(two_layers(case.objective.head, q)):
            others = {i for other in case.clean[1 - number % 2 :: 2] for i in other[field]}
            assert row[field] == clean[field] or set(row[field]) <= others
            total += cross_entropy(logit, sorted(row[field]) != sorted(clean[field]))
    assert case.seen != case.clean
    assert case.losses() == close(rfd=total / FIELDS / REAL)


def test_label_mfp_adds_the_loss_of_the_labels_that_are_there(tmp_path):
    case = Case(tmp_path, "label_mfp")
    case.batch.labels[0], linear = -1, case.objective.recovery.linear
    fields = case.corrupted.targets["fields"].tolist()
    logits = [linear(case.q(case.clean[row], fields[row]))[0] for row in range(1, REAL)]
    label = sum(map(cross_entropy, logits, case.batch.labels[1:])) / REAL
    assert case.losses() == close(mfp=mfp(case, case.objective), label=label)
    before = case.losses()["mfp"]
    case.objective.with_label.changes.normal_()
    assert case.losses()["mfp"] != before


def test_next_item_sees_the_history_alone_and_ranks_the_item_among_the_others():
    counts = np.ones(6, np.int64)
    fields = Field("item", counts), Field("brand", counts), SequenceField("seen", counts, 3, 0, 0)
    schema, config = Schema(fields, "test", 9), NextItem.Config(negatives=4, temperature=0.5)
    objective, items = NextItem(config, schema, Sizes(3, 5)), [2, 3, 1, 2, 5, 4]
    batch = objective.corruption()(batch_of([[[i], [2], [3, 4]] for i in items], padding=1))
    assert batch.masked.tolist() == [[True, True, False]] * 6
    embeddings, q, total = torch.randn(6, 3, 3), torch.randn(6, 5), 0
    for row in (0, 1, 3, 4):  # Row 2 has an unknown item, and row 5 is padding.
        rivals = [other for other in (0, 1, 3) if items[other] != items[row]]
        scores = [2 * cosine(objective.head(q[row]), embeddings[n, 0]) for n in (row, *rivals)]
        total += math.log(sum(map(math.exp, scores))) - scores[0]
    loss = objective(Encoding(embeddings, q), batch).losses["next_item"]
    assert {"loss": loss.item()} == close(loss=total / 5)


def test_the_side_loss_ranks_the_item_by_the_ten_newest_of_the_history():
    counts = np.ones(6, np.int64)
    fields = Field("item", counts), SequenceField("seen", counts, 12, 0, 0)
    config, items = ClickAndNextItem.Config(next_item_weight=0.3), [2, 3, 1, 2, 5, 4]
    objective = ClickAndNextItem(config, Schema(fields, "test", 9), Sizes(3, 5))
    batch = objective.corruption()(batch_of([[[i], [3]] for i in items], padding=1))
    real = torch.arange(12) < torch.tensor([12, 0, 4, 1, 3, 2])[:, None]
    seen, embeddings, total = torch.randn(6, 12, 3) * real[..., None], torch.randn(6, 2, 3), 0
    for row in (0, 3, 4):  # Row 1 has no history, row 2 an unknown item, and row 5 is padding.
        newest = sum(seen[row, position] for position in range(10))
        guess = objective.auxiliary[0](newest / newest.norm())
        rivals = [other for other in (0, 1, 3, 4) if items[other] != items[row]]
        scores = [10 * cosine(guess, embeddings[n, 0]) for n in (row, *rivals)]
        total += math.log(sum(map(math.exp, scores))) - scores[0]
    encoding = Encoding(embeddings, torch.randn(6, 5), {1: Items(seen, real)})
    losses = objective(encoding, batch).losses
    assert {"loss": losses.pop("next_item").item()} == close(loss=0.3 * total / 5)
    assert losses == objective.eval()(encoding, batch).losses


def test_click(tmp_path):
    case = Case(tmp_path, "click")
    assert case.losses() == close(click=click(case))


@pytest.mark.parametrize("scope", ["field", "global"])
@pytest.mark.parametrize("draw", ["frequency", "uniform"])
def test_rfd(tmp_path, scope, draw):
    case = Case(tmp_path, "rfd", replacement=f"{scope}_{draw}")
    assert case.losses() == close(rfd=rfd(case, case.objective, case.seen))


@pytest.mark.parametrize(("samples", "group"), [(1, 1), (5, 1), (5, 3), (100, 64)])
def test_mfp(tmp_path, samples, group):
    case = Case(tmp_path, "mfp", noise_samples=samples, noise_group=group)
    assert case.losses() == close(mfp=mfp(case, case.objective, samples, group))


def test_joint(tmp_path):
    case = Case(tmp_path, "joint", mfp_weight=0.3)
    assert case.seen[:ROWS] == case.clean != case.seen[ROWS:]
    assert case.losses() == close(
        mfp=0.3 * mfp(case, case.objective.mfp),
        rfd=0.7 * rfd(case, case.objective.rfd, case.seen[ROWS:]),
    )


def test_mf4uip(tmp_path):
    case = Case(tmp_path, "mf4uip")
    output, total = case.objective.output, 0
    for hidden, true in case.masked_fields(case.objective.project):
        scores = [math.exp(output.weight[j] @ hidden + output.bias[j]) for j in range(71)]
        total -= math.log(scores[true] / sum(scores))
    assert case.losses() == close(mf4uip=total / 2 / REAL)


def test_scarf(tmp_path):
    case = Case(tmp_path, "scarf", temperature=0.2)
    assert case.seen[:ROWS] == case.clean != case.seen[ROWS:]
    z = [two_layers(case.objective.head, case.q(row)) for row in case.seen]
    total = 0
    for i in range(REAL):
        scores = [math.exp(cosine(z[i], z[ROWS + k]) / 0.2) for k in range(REAL)]
        total -= math.log(scores[i] / sum(scores))
    assert case.losses() == close(scarf=total / REAL)


def mean(values):
    values = list(values)
    return sum(values) / len(values)


@pytest.mark.parametrize("encoder", ["transformer", "crossnet2", "dnn"])
@pytest.mark.parametrize("mask", ["random", "feature", "dimension"])
def test_cl4ctr(tmp_path, encoder, mask):
    case = Case(
        tmp_path, "cl4ctr", alpha=0.7, beta=0.2, encoder=encoder, mask=mask, encoder_dropout=0
    )
    contrast, views = case.objective.auxiliary, []
    contrast.augment.register_forward_hook(lambda _, __, output: views.extend(output))
    losses, rows = case.losses(), [case.embed(row) for row in case.clean[:REAL]]

    def project(view, row):
        perturbed = views[view * ROWS + row]
        kept = perturbed != 0
        scale = 2 if mask == "random" else 1
        torch.testing.assert_close(perturbed[kept], rows[row][kept] * scale)
        # Each row goes through the encoder alone, so no other can have changed it.
        return (contrast.first, contrast.second)[view](contrast.encoder(perturbed[None])[0])

    distances = ((project(0, row) - project(1, row)).square().sum() for row in range(REAL))
    within = ((a[f] - b[f]).square().sum() for a, b in combinations(rows, 2) for f in range(FIELDS))
    across = (cosine(a, b) for row in rows for a, b in combinations(row, 2))
    assert not torch.equal(torch.stack(views[:ROWS]), torch.stack(views[ROWS:]))
    assert losses == close(
        click=click(case),
        contrastive=0.7 * mean(distances),
        alignment=0.2 * mean(within),
        uniformity=0.2 * mean(across),
    )


def test_cl4ctr_over_the_table_estimates_the_mean_over_all_pairs_of_features(tmp_path):
    case = Case(tmp_path, "cl4ctr", alpha=0, beta=1, scope="table")
    assert case.losses()["click"] == pytest.approx(float(click(case)), rel=2e-5)
    tables = []
    for key, field in zip(case.schema.keys, case.schema.fields, strict=True):
        table = case.model.backbone.tables.rows[key]
        table.mul_(1 + len(tables)).add_(1.5)  # so that fields differ, and cosines are far from 0
        tables.append(table[field.counts > 0])
    within = ((a - b).square().sum() for own in tables for a, b in product(own, own))
    across = (cosine(a, b) for one, other in combinations(tables, 2) for a in one for b in other)
    losses = case.model(batch_of(case.clean[:1] * 20_000)).losses
    assert losses["alignment"].item() == pytest.approx(mean(within).item(), rel=0.01)
    assert losses["uniformity"].item() == pytest.approx(mean(across).item(), rel=0.02)


@pytest.mark.parametrize(
    ("options", "left_out"),
    [
        ({"alpha": 0}, {"contrastive"}),
        ({"alignment": False}, {"alignment"}),
        ({"uniformity": False}, {"uniformity"}),
        ({"beta": 0}, {"alignment", "uniformity"}),
    ],
)
def test_each_term_of_cl4ctr_can_be_switched_off(tmp_path, options, left_out):
    terms = {"click", "contrastive", "alignment", "uniformity"}
    assert set(Case(tmp_path, "cl4ctr", **options).losses()) == terms - left_out


def test_geometry_without_pairs_or_with_one_huge_field():
    embeddings = torch.tensor([[[1.0, 0.0], [0.6, 0.8]]])
    assert alignment(embeddings, torch.tensor([True]), torch.ones(2)) == 0
    assert alignment(embeddings, torch.tensor([False]), torch.ones(2)) == 0
    assert uniformity(embeddings[:, :1], torch.ones(1)) == 0
    assert uniformity(embeddings, torch.tensor([1e9, 2])).item() == pytest.approx(0.6)
