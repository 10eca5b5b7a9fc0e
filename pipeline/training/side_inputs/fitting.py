"""The state of a run's side inputs: counted anew, carried over from an earlier run, or both."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from prectr.modules.schema import Schema
from prectr.modules.side_inputs.coarsening import with_coarse
from prectr.modules.side_inputs.key_index import State, within
from prectr.modules.side_inputs.layer import RANKS, STATISTICS
from prectr.pipeline.checkpoint import state_names
from prectr.pipeline.checkpoint.tensor_files import TensorIndex, read_rows
from prectr.pipeline.data.dataset import Dataset
from prectr.pipeline.data.encoding.id_map import IdMap
from prectr.pipeline.training.side_inputs import levels, tallies
from prectr.pipeline.training.side_inputs.remapping import remapped_statistics
from prectr.pipeline.training.side_inputs.sample import Sample


def fitted(
    wanted: Sequence[str], train: Dataset, splits: Mapping[str, Dataset], is_coarse: bool = True
) -> State:
    """Count the wanted side inputs. The only labels read are those that finetuning trains on."""
    schema, statistics = train.schema, {}
    if not schema.single_valued:
        return {}
    if STATISTICS in wanted:
        statistics = tallies.first_tallies(Sample.of(train), schema, *_beside(train, splits))
    return _joined(
        statistics, levels.first_levels(train.folder, schema) if RANKS in wanted else {}, is_coarse
    )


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
    state: State,
    train: Dataset,
    splits: Mapping[str, Dataset],
    has_seen_rows: bool,
    is_coarse: bool = True,
) -> State:
    """Add an update's rows. Tallies that hold the labels of some of them start again from zero."""
    statistics, ranks = within(state, STATISTICS), within(state, RANKS)
    if statistics and has_seen_rows:
        statistics = tallies.emptied(statistics)
    return _joined(
        statistics
        and tallies.added(statistics, Sample.of(train), train.schema, *_beside(train, splits)),
        ranks and levels.ranked_again(ranks, train.folder, train.schema),
        is_coarse,
    )


def _beside(train: Dataset, splits: Mapping[str, Dataset]) -> tuple[Sample | None, list[Sample]]:
    """Return the validation rows if they may be later, and the rows that finetuning leaves out."""
    whole, unlabelled = replace(splits["train"], order=train.order), []
    if len(train) < len(whole):
        unlabelled.append(Sample.after(whole, len(train)))
    if "unlabelled" in splits:
        unlabelled.append(Sample.after(splits["unlabelled"], 0))
    return Sample.of(splits["valid"]) if train.order else None, unlabelled


def _joined(statistics: State, ranks: State, coarsens: bool = True) -> State:
    if statistics and coarsens:
        statistics = with_coarse(statistics)
    parts = {STATISTICS: statistics, RANKS: ranks}
    return {f"{part}.{name}": state[name] for part, state in parts.items() for name in state}
