"""The state of a run's side inputs: counted anew, carried over from an earlier run, or both."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from prectr.modules.schema import Schema
from prectr.modules.side_inputs.coarsening import with_coarse
from prectr.modules.side_inputs.key_index import State, within
from prectr.modules.side_inputs.layer import RANKS, STATISTICS
from prectr.modules.side_inputs.tally_table import MAX_CROSSES
from prectr.pipeline.checkpoint import state_names
from prectr.pipeline.checkpoint.manifests import Checkpoint, checkpoints_in
from prectr.pipeline.checkpoint.tensor_files import TensorIndex, read_rows
from prectr.pipeline.data.dataset import Dataset
from prectr.pipeline.data.encoding.id_map import IdMap
from prectr.pipeline.errors import UserError
from prectr.pipeline.training.side_inputs import levels, tallies
from prectr.pipeline.training.side_inputs.crosses import Cross, choose_crosses
from prectr.pipeline.training.side_inputs.folds import choose_edges
from prectr.pipeline.training.side_inputs.outlook import Outlook
from prectr.pipeline.training.side_inputs.remapping import remapped_statistics
from prectr.pipeline.training.side_inputs.sample import RowSample
from prectr.pipeline.training.side_inputs.widening import widened_statistics


def fitted(
    wanted: Sequence[str],
    train: Dataset,
    outlook: Outlook,
    crosses: Sequence[Cross],
    is_coarse: bool,
) -> State:
    """Count the wanted side inputs, of any `crosses` that are given. No hidden label is read."""
    schema, statistics = train.schema, {}
    if not schema.single_valued:
        return {}
    if STATISTICS in wanted:
        crosses = crosses or _chosen(train, outlook)
        if crosses:
            statistics = tallies.first_tallies(crosses, schema, *_counted(train, crosses, outlook))
    ranks = levels.first_levels(train.folder, schema) if RANKS in wanted else {}
    return _joined(statistics, ranks, is_coarse)


def _chosen(train: Dataset, outlook: Outlook) -> list[Cross]:
    fields = enumerate(train.schema.fields)
    balanced = [n for n, field in fields if field.name in train.splitting.balanced]
    return choose_crosses(outlook.earlier, train.schema, outlook.later, balanced)


def widened(
    state: State, wanted: Sequence[str], train: Dataset, outlook: Outlook, first: int
) -> State:
    """Give an update's new fields, from the `first` on, side inputs that `updated` then counts."""
    schema, statistics, ranks = train.schema, within(state, STATISTICS), within(state, RANKS)
    if first == len(schema.fields):
        return state
    if statistics:
        fields, room = schema.single_valued, MAX_CROSSES - len(statistics["crosses"])
        crosses = [cross for cross in _chosen(train, outlook) if fields[max(cross)] >= first]
        samples = [outlook.sample_of(train), *outlook.without_labels()]
        statistics = widened_statistics(statistics, crosses[:room], schema, samples)
    if RANKS in wanted:
        ranks = levels.first_levels(train.folder, schema, first, ranks)
    return _joined(statistics, ranks, coarsens=False)


def resumed_crosses(folder: str) -> list[Cross]:
    """A stage that is resumed keeps its crosses, however they would be chosen now."""
    name = f"{state_names.SIDE_INPUTS}.{STATISTICS}.crosses"
    for path in checkpoints_in(folder):
        with suppress(UserError, KeyError, OSError):
            saved = Checkpoint.load(path)
            rows = read_rows(path, saved, name, 0, saved.tensors[name].shape[0])
            return tallies.crosses_of({"crosses": rows})
    return []


def stored(folder: str, weights: TensorIndex) -> State:
    """Read the side inputs of a stage's weights."""
    state = {
        name: read_rows(folder, weights, name, 0, tensor.shape[0])
        for name, tensor in weights.tensors.items()
        if state_names.is_side_input(name)
    }
    return within(state, state_names.SIDE_INPUTS)


def remapped(state: State, maps: Sequence[IdMap], schema: Schema) -> State:
    """Move a state to a changed vocabulary, so that the rows score as they did."""
    statistics, ranks = within(state, STATISTICS), within(state, RANKS)
    return _joined(
        statistics and remapped_statistics(statistics, [maps[n] for n in schema.single_valued]),
        ranks and levels.remapped(ranks, maps, schema),
        coarsens=False,
    )


def updated(
    state: State, train: Dataset, outlook: Outlook, has_seen_rows: bool, is_coarse: bool
) -> State:
    """Add an update's rows. Tallies that hold the labels of some of them start again from zero."""
    statistics, ranks = within(state, STATISTICS), within(state, RANKS)
    if statistics:
        statistics = tallies.emptied(statistics) if has_seen_rows else statistics
        counted = _counted(train, tallies.crosses_of(statistics), outlook)
        statistics = tallies.added(statistics, train.schema, *counted)
    if ranks:
        ranks = levels.ranked_again(ranks, train.folder, train.schema)
    return _joined(statistics, ranks, is_coarse)


def _counted(
    train: Dataset, crosses: Sequence[Cross], outlook: Outlook
) -> tuple[list[RowSample], NDArray[np.float64] | None]:
    """Return the labelled rows and any others, and the moments at which their folds change."""
    sample, later = outlook.sample_of(train), outlook.later[-1] if outlook.later else None
    edges = choose_edges(sample, crosses, outlook.earlier, later)
    return [sample, *outlook.without_labels()], edges


def _joined(statistics: State, ranks: State, coarsens: bool) -> State:
    if statistics and coarsens:
        statistics = with_coarse(statistics)
    parts = {STATISTICS: statistics, RANKS: ranks}
    return {f"{part}.{name}": state[name] for part, state in parts.items() for name in state}
