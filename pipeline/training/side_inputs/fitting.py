"""The state of a run's side inputs: counted anew, carried over from an earlier run, or both.

Every rank makes each call here that takes a group, and gets its own share of the large fields.
"""

from collections.abc import Sequence
from contextlib import suppress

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
from prectr.pipeline.distributed.group import RankGroup
from prectr.pipeline.errors import UserError
from prectr.pipeline.training.side_inputs import levels, tallies
from prectr.pipeline.training.side_inputs.crosses import Cross, choose_crosses
from prectr.pipeline.training.side_inputs.folds import Folds, choose_folds
from prectr.pipeline.training.side_inputs.keys import Places, choose_places, crosses_of
from prectr.pipeline.training.side_inputs.outlook import Outlook
from prectr.pipeline.training.side_inputs.remapping import remapped_statistics
from prectr.pipeline.training.side_inputs.value_shards import read_shard
from prectr.pipeline.training.side_inputs.widening import widened_statistics


def fitted(
    wanted: Sequence[str],
    train: Dataset,
    outlook: Outlook,
    crosses: Sequence[Cross],
    is_coarse: bool,
    group: RankGroup,
) -> State:
    """Count the wanted side inputs, of any `crosses` that are given. No hidden label is read."""
    schema, statistics = train.schema, {}
    if not schema.single_valued:
        return {}
    if STATISTICS in wanted:
        crosses = crosses or group.on_rank0(lambda: _chosen(train, outlook))
        if crosses:
            empty = tallies.uncounted(crosses, schema, bool(outlook.without_labels()))
            statistics = _with_rows(empty, train, outlook, group)
    ranks = group.on_rank0(
        lambda: levels.first_levels(train.folder, schema) if RANKS in wanted else {}
    )
    return _joined(statistics, ranks, is_coarse)


def _chosen(train: Dataset, outlook: Outlook) -> list[Cross]:
    fields = enumerate(train.schema.fields)
    balanced = [n for n, field in fields if field.name in train.splitting.balanced]
    return choose_crosses(outlook.earlier, train.schema, outlook.later, balanced)


def widened(
    state: State,
    wanted: Sequence[str],
    train: Dataset,
    outlook: Outlook,
    first: int,
    group: RankGroup,
) -> State:
    """Give an update's new fields, from the `first` on, side inputs that `updated` then counts."""
    schema, statistics, ranks = train.schema, within(state, STATISTICS), within(state, RANKS)
    if first == len(schema.fields):
        return state
    if statistics:
        fields, room = schema.single_valued, MAX_CROSSES - len(statistics["crosses"])
        chosen = group.on_rank0(lambda: _chosen(train, outlook))
        crosses = [cross for cross in chosen if fields[max(cross)] >= first]
        statistics = widened_statistics(statistics, crosses[:room], schema)
    if RANKS in wanted:
        ranks = group.on_rank0(lambda: levels.first_levels(train.folder, schema, first, ranks))
    return _joined(statistics, ranks, coarsens=False)


def resumed_crosses(folder: str) -> list[Cross]:
    """A stage that is resumed keeps its crosses, however they would be chosen now."""
    name = state_names.CROSSES
    for path in checkpoints_in(folder):
        with suppress(UserError, KeyError, OSError):
            saved = Checkpoint.load(path)
            rows = read_rows(path, saved, name, 0, saved.tensors[name].shape[0])
            return crosses_of({"crosses": rows})
    return []


def stored(
    folder: str,
    weights: TensorIndex,
    group: RankGroup,
    change: tuple[Sequence[IdMap], Schema] | None = None,
) -> State:
    """Read the side inputs of a stage's weights.

    A `change` of the vocabulary moves them to its ids, so that the rows score as they did.
    """
    maps = [change[0][field] for field in change[1].single_valued] if change else []

    def read() -> tuple[State, State]:
        tensors = {
            name: read_rows(folder, weights, name, 0, tensor.shape[0])
            for name, tensor in weights.tensors.items()
            if state_names.is_side_input(name) and name != state_names.VALUE_TALLIES
        }
        state = within(tensors, state_names.SIDE_INPUTS)
        statistics, ranks = within(state, STATISTICS), within(state, RANKS)
        if not change:
            return statistics, ranks
        moved = statistics and remapped_statistics(statistics, maps)
        return moved, ranks and levels.remapped(ranks, *change)

    statistics, ranks = group.on_rank0(read)
    if state_names.VALUE_TALLIES in weights.tensors:
        statistics |= read_shard(folder, weights, statistics, maps, group)
    return _joined(statistics, ranks, coarsens=False)


def updated(
    state: State,
    train: Dataset,
    outlook: Outlook,
    has_seen_rows: bool,
    is_coarse: bool,
    group: RankGroup,
) -> State:
    """Add an update's rows. Tallies that hold the labels of some of them start again from zero."""
    statistics, ranks = within(state, STATISTICS), within(state, RANKS)
    if statistics:
        statistics = tallies.emptied(statistics) if has_seen_rows else statistics
        statistics = _with_rows(statistics, train, outlook, group)
    if ranks:
        ranks = group.on_rank0(lambda: levels.ranked_again(ranks, train.folder, train.schema))
    return _joined(statistics, ranks, is_coarse)


def _with_rows(statistics: State, train: Dataset, outlook: Outlook, group: RankGroup) -> State:
    """Count the labelled rows, and any others if the tallies have a sum for those."""
    others = outlook.without_labels() if statistics["tallies"].shape[1] > 2 else []
    counted = [outlook.labelled(train), *others]

    def choose() -> tuple[Places, Folds]:
        samples = [rows.sample for rows in counted]
        later = outlook.later[-1] if outlook.later else None
        crosses, splitting = crosses_of(statistics), train.splitting
        # A counter of each user's events does not tell which of two users' rows came first.
        is_shared = splitting.is_calendar or not train.schema.events
        is_timed = outlook.looks_back and splitting.is_timed and splitting.has_moments and is_shared
        folds = choose_folds(samples[0], crosses, outlook.earlier, later, is_timed)
        return choose_places(statistics, train.schema, samples), folds

    chunks = (chunk for rows in counted for chunk in rows.chunks(group))
    return tallies.added(statistics, *group.on_rank0(choose), chunks, group)


def _joined(statistics: State, ranks: State, coarsens: bool) -> State:
    if statistics and coarsens:
        statistics = with_coarse(statistics)
    parts = {STATISTICS: statistics, RANKS: ranks}
    return {f"{part}.{name}": state[name] for part, state in parts.items() for name in state}
