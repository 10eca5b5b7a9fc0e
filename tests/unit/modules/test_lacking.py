"""Pretraining on rows whose files lack some fields."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from support import batch_of, cells, make_rows, settings
from support.reference import plain_model
from torch.nn.functional import binary_cross_entropy_with_logits

from prectr.pipeline.config.stage import PRETRAIN

ROWS, SIZES = 60, (30, 11, 50, 7, 40, 20)
KINDS = ((), (0, 1), (1, 2, 3, 4, 5))
LACKING = torch.tensor([np.isin(range(6), KINDS[row % 3]).tolist() for row in range(ROWS)])


def case(folder, objective, bags):
    """Return a model, and the same rows twice, with other ids in the fields that they lack."""
    rows, ids, _ = make_rows(folder, 500, SIZES, bags=bags)
    given = {"pretrain__objective": objective, "pretrain__corrupt_ratio": 0.5}
    config = settings(**given, model__name="deepfm", model__dropout=0)
    model = plain_model(config, PRETRAIN, replace(rows.schema, lacking=KINDS))

    def batch(filler):
        clean = [
            [[filler] if LACKING[row, n] else np.atleast_1d(own[row]) for n, own in enumerate(ids)]
            for row in range(ROWS)
        ]
        return replace(batch_of(clean), lacking=LACKING)

    return model, batch(0), batch(5)


@pytest.mark.parametrize("bags", [(), (1,)])
@pytest.mark.parametrize(
    "objective", ["rfd", "mfp", "joint", "mf4uip", "scarf", "label_rfd", "label_mfp"]
)
def test_no_loss_reads_or_asks_for_a_lacking_field(tmp_path, objective, bags):
    model, batch, other = case(tmp_path, objective, bags)
    for table in model.objective.parameters():  # MFP's biases start equal.
        table.data += torch.randn_like(table) / 10
    losses, again = model(batch).losses, model(other).losses
    assert {name: loss.item() for name, loss in losses.items()} == pytest.approx(
        {name: loss.item() for name, loss in again.items()}, abs=1e-6
    )
    assert model(replace(other, lacking=None)).losses != again


def test_a_row_has_the_ratio_of_its_own_fields_masked(tmp_path):
    model, batch, _ = case(tmp_path, "mfp", ())
    masked = model.corruption(batch).masked
    assert masked[LACKING].all()
    assert (masked & ~LACKING).sum(1).tolist() == [3, 2, 1] * (ROWS // 3)


@pytest.mark.parametrize("bags", [(), (1,)])
def test_rfd_judges_only_the_fields_that_a_row_has(tmp_path, bags):
    model, batch, _ = case(tmp_path, "rfd", bags)
    corrupted, logits = model.corruption(batch), []
    model.objective.head.register_forward_hook(lambda *call: logits.append(call[2]))
    loss, expected = model(batch).losses["rfd"].item(), []
    pairs = zip(cells(batch.features), cells(corrupted.features), strict=True)
    for row, (old, new) in enumerate(pairs):
        changed = torch.tensor([sorted(a) != sorted(b) for a, b in zip(old, new, strict=True)])
        assert not changed[LACKING[row]].any()
        had = ~LACKING[row]
        expected.append(binary_cross_entropy_with_logits(logits[0][row, had], changed[had].float()))
    assert loss == pytest.approx(torch.stack(expected).mean().item(), abs=1e-6)
