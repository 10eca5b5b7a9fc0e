"""Sending each distinct id once, against an unsharded model and against the direct exchange."""

import pytest
from support import make_rows, on_ranks, settings
from test_event_windows import losses_of, rows  # noqa: F401
from test_sharding import ROWS, compare, exact_settings, train_sharded

from prectr.pipeline.config.stage import FINETUNE
from prectr.pipeline.training.trainer import Trainer

PLANS = ["data_parallel", "table_wise", "row_wise", "table_row_wise"]
MIXED = {f"tables__placement__field{n}": plan for n, plan in enumerate(PLANS)}
CASES = [
    ("click", (), MIXED),
    ("joint", (0, 2), MIXED | {"model__name": "deepfm"}),
    ("click", (2,), {"tables__sharding": "row_wise", "tables__optimizer": "adamw"}),
    # Two of the ranks hold nothing of the one table.
    ("rfd", (), {"tables__sharding": "table_wise", "tables__shared": True}),
]


def train_each(context, calls):
    return [train_sharded(context, *arguments) for arguments in calls]


def test_three_ranks_update_as_an_unsharded_model(tmp_path):
    calls = []
    for number, (objective, bags, more) in enumerate(CASES):
        data, _, _ = make_rows(tmp_path / f"rows{number}", ROWS, sizes=(3, 11, 50, 9), bags=bags)
        stage, config = exact_settings(objective, tables__exchange="distinct", **more)
        calls.append((config, stage, data, tmp_path / str(number)))
    for found, arguments in zip(on_ranks(3, train_each, calls)[0], calls, strict=True):
        assert found["overlapped"] == len(found["plan"])
        compare(found, *arguments)


def exchanges_and_losses(context, data):
    chosen = []
    for batch_size, sharding in ((4096, "row_wise"), (256, "row_wise"), (4096, "data_parallel")):
        config = settings(batch_size=batch_size, tables__sharding=sharding)
        trainer = Trainer(config, FINETUNE, data.schema, len(data), context)
        chosen.append(type(trainer.model.backbone.tables.bags).__name__)
    cases = [
        ("click", {"tables__sharding": "row_wise", "tables__exchange": exchange})
        for exchange in ("distinct", "direct")
    ]
    return chosen, losses_of(context, data, cases)


def test_large_batches_take_it_by_default_and_histories_keep_their_losses(rows):  # noqa: F811
    chosen, (distinct, direct) = on_ranks(2, exchanges_and_losses, rows)[0]
    assert chosen == ["DistinctBags", "DirectBags", "DirectBags"]
    assert len(set(direct)) > 5
    assert distinct == pytest.approx(direct, abs=1e-5)
