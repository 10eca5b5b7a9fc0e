"""The sizes of the model that a stage would train, with its side inputs."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from prectr.modules.embedding.tables import dense_parameters, named_tables
from prectr.modules.interactions import INTERACTIONS
from prectr.modules.side_inputs.key_index import State, within
from prectr.modules.side_inputs.layer import RANKS, STATISTICS
from prectr.pipeline.checkpoint import state_names
from prectr.pipeline.config.schema import Config
from prectr.pipeline.config.stage import Stage
from prectr.pipeline.data.dataset import Dataset
from prectr.pipeline.jobs.planning.log import PlannedLog
from prectr.pipeline.sharding.memory import BYTES_PER_WEIGHT
from prectr.pipeline.training.build import build_model
from prectr.pipeline.training.side_inputs import fitting
from prectr.pipeline.training.side_inputs.crosses import Cross
from prectr.pipeline.training.side_inputs.outlook import Outlook
from prectr.pipeline.training.side_inputs.sample import MAX_ROWS
from prectr.pipeline.training.side_inputs.tallies import MAX_TALLIES, crosses_of


class ModelSizes(NamedTuple):
    dense_parameters: int
    weights: int
    """The bytes of the model, as it is exported."""
    checkpoint: int
    """The bytes of the model and its optimizer."""
    side_inputs: int
    """The bytes that the side inputs take on every rank."""


def counted_side_inputs(
    config: Config, splits: Mapping[str, Dataset], share: float = 1, crosses: Sequence[Cross] = ()
) -> State:
    """Count the side inputs as `fit` does, on a share of the labelled training rows.

    Made-up rows are one split alone. They have no vocabulary, and so no values to rank.
    """
    train = splits["train"].before_refit().share(config.finetune.label_fraction * share)
    valid = replace(splits.get("valid", train), schema=train.schema, late=train.late)
    wanted = [n for n in config.finetune.side_inputs or () if n != RANKS or "valid" in splits]
    sampled = {**splits, "train": splits["train"].share(share)}
    outlook = Outlook(train.with_moments(), valid, sampled, is_refit=False)
    return fitting.fitted(wanted, outlook.train, outlook, crosses, True)


def model_sizes(config: Config, stage: Stage, log: PlannedLog) -> ModelSizes:
    side, growth = _side_inputs(config, log) if stage.supervised and log.is_labelled else ({}, 1.0)
    # A user's constructor may need the values of its tensors.
    with torch.device("meta" if config.model.name in INTERACTIONS else "cpu"):
        model = build_model(config, stage, log.schema, side)
    dense, weights, moments = dense_parameters(model), 0.0, 0
    for name, tensor in model.state_dict().items():
        weights += tensor.nbytes * (growth if _is_tallied(name) and name not in dense else 1)
    moments += sum(2 * weight.nbytes for weight in dense.values() if weight.requires_grad)
    for tables in named_tables(model).values():
        floats = 1 if config.tables.optimizer == "rowwise_adagrad" else 2 * tables.padded_width
        moments += 0 if tables.readout.frozen else 4 * floats * tables.rows
    trained = sum(
        weight.numel() for name, weight in dense.items() if state_names.is_side_input(name)
    )
    return ModelSizes(
        dense_parameters=sum(weight.numel() for weight in dense.values()),
        weights=round(weights),
        checkpoint=round(weights + moments),
        side_inputs=round(_bytes(side) * growth + trained * BYTES_PER_WEIGHT),
    )


def _is_tallied(name: str) -> bool:
    return name.startswith(f"{state_names.SIDE_INPUTS}.{STATISTICS}.")


def _side_inputs(config: Config, log: PlannedLog) -> tuple[State, float]:
    """Return the side inputs of the sample, and how many times larger the log's tallies are.

    The keys grow by a power of the rows that are counted, which half of the sample shows for a
    fixed vocabulary. A vocabulary that grows faster than that draws the power halfway to its own.
    """
    sampled, rows = len(log.sample["train"]), len(log.splits["train"])
    side = counted_side_inputs(config, log.sample, min(1, rows / sampled))
    times = min(rows, MAX_ROWS / config.finetune.label_fraction) / sampled
    if times <= 1 or not (keys := _keys(side)):
        return side, 1
    crosses = crosses_of(within(side, STATISTICS))
    of_half = max(1, _keys(counted_side_inputs(config, log.sample, 0.5, crosses)))
    power = min(max(0, math.log2(keys / of_half)), 1)
    added = log.schema.features / log.sample["train"].schema.features
    power = max(power, (power + math.log(added, rows / sampled)) / 2)
    return side, min(times**power, MAX_TALLIES / (len(log.schema.labels) or 1) / keys)


def _keys(side: State) -> int:
    return len(side.get(f"{STATISTICS}.tallies", ()))


def _bytes(side: State) -> int:
    return sum(tensor.nbytes for tensor in side.values())
