"""The default model's step with `tables.exchange=distinct` and `direct`, which take turns."""

import statistics
import tempfile
import time
from argparse import ArgumentParser
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import product

import numpy as np
import pyarrow as pa
import torch

from prectr.benchmarks.remote import Remote
from prectr.benchmarks.workload import avazu_shape
from prectr.modules.batch import Batch
from prectr.modules.fields.sequence import SequenceField
from prectr.pipeline.config.resolver import resolve
from prectr.pipeline.config.stage import FINETUNE
from prectr.pipeline.data.dataset import Dataset, write_rows
from prectr.pipeline.data.synth import long_tail
from prectr.pipeline.distributed.context import DistributedContext, init_distributed
from prectr.pipeline.training.trainer import Trainer

_FEATURES, _HISTORY, _ROWS, _ROUNDS = 1_000_000, 50, 12_288, 5


def _rows(folder: str, has_history: bool) -> Dataset:
    schema, random = avazu_shape(_FEATURES), np.random.default_rng(0).random
    ids = [pa.array(long_tail(random(_ROWS), size), pa.int32()) for size in schema.sizes]
    if has_history:
        item = len(schema.fields) - 1
        history = SequenceField("history", schema.fields[item].counts, _HISTORY, 0, item)
        schema = replace(schema, fields=(*schema.fields, history))
        items = pa.array(long_tail(random(_ROWS * _HISTORY), history.size), pa.int32())
        ids.append(pa.LargeListArray.from_arrays(np.arange(_ROWS + 1) * _HISTORY, items))
    labels = pa.array((random(_ROWS) < 0.17).astype(np.int8))
    return Dataset.of(folder, schema, write_rows(folder, schema, ids, labels))


class Comparison:
    def __init__(self, context: DistributedContext) -> None:
        self._context = context

    def figures(self, has_history: bool, batch_size: int) -> str:
        trainers = []
        with tempfile.TemporaryDirectory(prefix="prectr-") as folder:
            rows = _rows(folder, has_history)
            for exchange in ("direct", "distinct"):
                config = resolve({"batch_size": batch_size, "tables.exchange": exchange}).config
                trainers.append(Trainer(config, FINETUNE, rows.schema, _ROWS, self._context))
            batches = list(trainers[0].loader(rows).epoch(0))
        _, *turns = ([self._step(of, batches) for of in trainers] for _ in range(1 + _ROUNDS))
        direct, distinct = map(statistics.median, zip(*turns, strict=True))
        ratios = sorted(second / first for first, second in turns)
        return (
            f"direct {direct:.1f} ms, distinct {distinct:.1f} ms, ratio"
            f" {statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})"
        )

    def _step(self, trainer: Trainer, batches: list[Batch]) -> float:
        """Return the milliseconds of CPU time that a step takes on all ranks together."""
        start = time.process_time()
        steps = len(list(trainer.train(iter(batches))))
        return sum(self._context.all_gather(time.process_time() - start)) * 1000 / steps


@contextmanager
def _comparison() -> Iterator[Comparison]:
    torch.set_num_threads(1)
    with init_distributed(use_gpus=False) as context:
        yield Comparison(context)


def main() -> None:
    parser = ArgumentParser(description=__doc__, prog="python -m prectr.benchmarks.distinct_ids")
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--batch-size", type=int, nargs="+", default=[4096])
    flags = parser.parse_args()
    for ranks in flags.ranks:
        with Remote("the comparison", _comparison, ranks) as remote:
            for batch_size, has_history in product(flags.batch_size, (False, True)):
                work = f"{batch_size:,} rows {'with' if has_history else 'without'} a history"
                print(f"{ranks} x cpu, {work}: {remote.call('figures', has_history, batch_size)}")


if __name__ == "__main__":
    main()
