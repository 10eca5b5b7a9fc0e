"""One seed and global batch give one run, on any number of ranks and under any plan."""

from itertools import islice

import pytest
import torch
from support import make_rows, on_ranks, settings, slow, stage_of

from prectr.pipeline.sharding.planner import describe_plan
from prectr.pipeline.training.trainer import Trainer

PLANS = ["auto", "table_wise", "row_wise", "table_row_wise", "data_parallel"]
EXACT = {"precision": "fp32", "model__dropout": 0, "model__batch_norm": False, "batch_size": 101}


def first_losses(context, rows, objective, cases):
    """For each case's table settings: the losses of 20 steps, and the shardings that were used."""
    stage, found = stage_of(objective), []
    for case in cases:
        own = {f"tables__{key}": value for key, value in case.items()}
        config = settings(**EXACT, **own, **{f"{stage}__objective": objective})
        trainer = Trainer(config, stage, rows.schema, len(rows), context)
        losses = list(trainer.train(islice(trainer.loader(rows).epoch(0), 20)))
        plan = describe_plan(trainer.sharded.plan)
        used = {table["sharding"] for module in plan.values() for table in module.values()}
        found.append(((context.all_reduce_sum(torch.stack(losses)) / context.size).tolist(), used))
    return found


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rows")
    return make_rows(folder, 2500, sizes=(6, 20_000, 12, 300, 9000), bags=(3,))[0]


@pytest.mark.parametrize("objective", ["rfd", "mfp", "click"])
@pytest.mark.parametrize(("ranks", "per_node"), [slow(2, 2), (3, 3), slow(4, 2)])
def test_twenty_steps_agree_with_one_rank(rows, context, objective, ranks, per_node):
    ((alone, _),) = first_losses(context, rows, objective, [{}])
    assert len(set(alone)) == 20
    plans = PLANS if ranks == per_node else ["table_row_wise"]
    cases = [{"sharding": plan} for plan in plans]
    found = on_ranks(ranks, first_losses, rows, objective, cases, per_node=per_node)[0]
    for plan, (losses, used) in zip(plans, found, strict=True):
        assert plan == "auto" or used == {plan}
        assert losses == pytest.approx(alone, abs=1e-4), plan


def test_placing_single_tables_changes_nothing_and_fp16_on_the_wire_little(rows):
    placed = {"sharding": "table_wise", "placement__FIELD1": "row_wise"}
    cases = [{"sharding": "table_wise"}, placed, placed | {"communication": "fp16"}]
    (exact, _), (mixed, used), (reduced, _) = on_ranks(2, first_losses, rows, "rfd", cases)[0]
    assert used == {"table_wise", "row_wise"}
    assert mixed == pytest.approx(exact, abs=1e-4)
    assert reduced != mixed
    assert reduced == pytest.approx(exact, abs=2e-3)
