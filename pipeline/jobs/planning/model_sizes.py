"""The sizes of the model that a stage would train, with its side inputs."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from prectr.modules.embedding.tables import dense_parameters, named_tables
from prectr.modules.interactions import INTERACTIONS
from prectr.modules.side_inputs.key_index import State, within
from prectr.modules.side_inputs.layer import RANKS, STATISTICS
from prectr.modules.side_inputs.statistics import FOLDS
from prectr.pipeline.checkpoint import state_names
from prectr.pipeline.config.schema import Config
from prectr.pipeline.config.stage import Stage
from prectr.pipeline.data.dataset import Dataset
from prectr.pipeline.distributed.group import SINGLE_PROCESS, RankGroup
from prectr.pipeline.jobs.planning.log import PlannedLog
from prectr.pipeline.sharding.memory import BYTES_PER_WEIGHT
from prectr.pipeline.training.build import build_model
from prectr.pipeline.training.side_inputs import fitting
from prectr.pipeline.training.side_inputs.crosses import Cross
from prectr.pipeline.training.side_inputs.keys import MAX_TALLIES, crosses_of, layout_for
from prectr.pipeline.training.side_inputs.outlook import Outlook
from prectr.pipeline.training.side_inputs.sample import MAX_ROWS

_MANY_RANKS = 1 << 16


class ModelSizes(NamedTuple):
    dense_parameters: int
    weights: int
    """The bytes of the model, as it is exported."""
    checkpoint: int
    """The bytes of the model and its optimizer."""
    side_inputs: int
    """The bytes that the side inputs take on each rank."""


def counted_side_inputs(
    config: Config,
    splits: Mapping[str, Dataset],
    share: float = 1,
    crosses: Sequence[Cross] = (),
    group: RankGroup = SINGLE_PROCESS,
) -> State:
    """Count the side inputs as `fit` does, on a share of the labelled training rows.

    Made-up rows are one split alone. They have no vocabulary, and so no values to rank.
    """
    train = splits["train"].before_refit().share(config.finetune.label_fraction * share)
    valid = replace(splits.get("valid", train), schema=train.schema, late=train.late)
    wanted = [n for n in config.finetune.side_inputs or () if n != RANKS or "valid" in splits]
    sampled = {**splits, "train": splits["train"].share(share)}
    outlook = Outlook(train.with_moments(), valid, sampled, is_refit=False)
    return fitting.fitted(wanted, outlook.train, outlook, crosses, True, group)


def model_sizes(config: Config, stage: Stage, log: PlannedLog, ranks: int) -> ModelSizes:
    side, growth = _side_inputs(config, log) if stage.supervised and log.is_labelled else ({}, 1.0)
    # A user's constructor may need the values of its tensors.
    with torch.device("meta" if config.model.name in INTERACTIONS else "cpu"):
        model = build_model(config, stage, log.schema, side)
    dense, state = dense_parameters(model), model.state_dict()
    counted = sum(state[name].nbytes for name in state if state_names.is_recounted(name))
    weights, values = _bytes(state) - counted, 0
    if statistics := within(side, STATISTICS):
        values = int(layout_for(statistics, log.schema)[3].sum()) * statistics["tallies"][0].nbytes
    replicated = {name: tensor for name, tensor in side.items() if ".values." not in name}
    moments = sum(2 * weight.nbytes for weight in dense.values() if weight.requires_grad)
    for tables in named_tables(model).values():
        floats = 1 if config.tables.optimizer == "rowwise_adagrad" else 2 * tables.padded_width
        moments += 0 if tables.readout.frozen else 4 * floats * tables.rows
    trained = sum(
        weight.numel() for name, weight in dense.items() if state_names.is_side_input(name)
    )
    shard = values * (FOLDS + 2) / ranks  # Each fold has a view, beside the two of all rows.
    return ModelSizes(
        dense_parameters=sum(weight.numel() for weight in dense.values()),
        weights=round(weights + counted * growth + values),
        checkpoint=weights + moments,
        side_inputs=round(_bytes(replicated) * growth + shard + trained * BYTES_PER_WEIGHT),
    )


class _FirstOfMany(RankGroup):
    """Count as the first of many ranks does, which holds all keys, but few of the large fields."""

    def exchange(self, rows: Any, counts: list[int]) -> Any:
        return rows[: counts[0]]


def _side_inputs(config: Config, log: PlannedLog) -> tuple[State, float]:
    """Return the side inputs of the sample, and how many times larger the log's keys are.

    The keys grow by a power of the rows that are counted, which half of the sample shows for a
    fixed vocabulary. A vocabulary that grows faster than that draws the power halfway to its own.
    """
    sampled, rows = len(log.sample["train"]), len(log.splits["train"])
    share, first = min(1, min(rows, MAX_ROWS) / sampled), _FirstOfMany(0, [""] * _MANY_RANKS)
    side = counted_side_inputs(config, log.sample, share, group=first)
    times = min(rows, MAX_ROWS / config.finetune.label_fraction) / sampled
    if times <= 1 or not (keys := _keys(side)):
        return side, 1
    crosses = crosses_of(within(side, STATISTICS))
    of_half = max(1, _keys(counted_side_inputs(config, log.sample, 0.5, crosses, first)))
    power = min(max(0, math.log2(keys / of_half)), 1)
    added = log.schema.features / log.sample["train"].schema.features
    power = max(power, (power + math.log(added, rows / sampled)) / 2)
    return side, min(times**power, MAX_TALLIES / (len(log.schema.labels) or 1) / keys)


def _keys(side: State) -> int:
    return len(side.get(f"{STATISTICS}.tallies", ()))


def _bytes(side: State) -> int:
    return sum(tensor.nbytes for tensor in side.values())
