"""Each short way through a step on several ranks, against the libraries' own."""

from itertools import islice
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from support import make_rows, on_ranks, settings
from torch.nn.parallel import DistributedDataParallel

from prectr.pipeline.checkpoint.local_shards import local_shards
from prectr.pipeline.config.stage import PRETRAIN
from prectr.pipeline.distributed import signals
from prectr.pipeline.sharding import apply
from prectr.pipeline.sharding.planner import describe_plan
from prectr.pipeline.training import trainer as trainers

PLANS = ["data_parallel", "table_wise", "row_wise", "table_row_wise"]


def train(context, rows, **more):
    placed = {f"tables__placement__field{n}": PLANS[n % 4] for n in range(len(rows.schema.fields))}
    config = settings(**placed | more, pretrain__objective="joint", batch_size=41, precision="fp32")
    trainer = trainers.Trainer(config, PRETRAIN, rows.schema, len(rows), context)
    losses = torch.stack(list(trainer.train(islice(trainer.loader(rows).epoch(0), 3))))
    weights = {shard.name: shard.tensor for shard in local_shards(trainer.model)}
    return trainer, weights | {"losses": losses}


def train_both_ways(context, rows):
    ours, found = train(context, rows)
    with patch.object(apply, "_BUCKET_BYTES", 0):
        theirs, expected = train(context, rows, tables__exchange="torchrec")
    for trainer, is_plain in ((ours, False), (theirs, True)):
        assert bool(trainer.model.backbone.tables.bags._input_dists) == is_plain
        assert isinstance(trainer.sharded._dmp_wrapped_module, DistributedDataParallel) == is_plain
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    return describe_plan(ours.sharded.plan)["backbone.tables.bags"]


@pytest.mark.parametrize("ranks", [2, 4])
def test_routed_ids_and_one_all_reduce_train_as_torchrec_and_ddp_do(tmp_path, ranks):
    rows, _, _ = make_rows(tmp_path, 200, sizes=(3, 11, 50, 7, 5, 300, 4, 2))
    plan = on_ranks(ranks, train_both_ways, rows, per_node=2)[0]
    assert [plan[f"f{n}"]["sharding"] for n in range(8)] == PLANS * 2


def poll_until_raised(context, seconds_per_call):
    """Rank 1 raises a flag at call 200, and is the only one whose calls take any time."""
    call = 0
    with (
        patch.object(signals, "time") as clock,
        patch.object(dist, "all_reduce", wraps=dist.all_reduce) as exchanges,
    ):
        clock.monotonic = lambda: call * seconds_per_call * context.rank
        exchange = signals.SignalExchange(context)
        for call in range(1, 300):
            if (raised := exchange.poll(False, context.rank == 1 and call >= 200)) != [False] * 2:
                assert raised == [False, True]
                # The watchdog has exchanges too.
                return call, sum("async_op" in made.kwargs for made in exchanges.call_args_list)
    pytest.fail("The flag never arrived.")


def poll_at_both_speeds(context):
    return poll_until_raised(context, 0.001), poll_until_raised(context, 1)


def test_fast_steps_exchange_few_signals_and_slow_ones_lose_no_time():
    first, second = on_ranks(2, poll_at_both_speeds)
    assert first == second
    (call, exchanges), slow = first
    assert 200 < call <= 217
    assert exchanges < 80
    assert slow == (201, 200)
