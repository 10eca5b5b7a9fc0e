"""Fitting the rules of all columns, of which a sequence's depend on those of its target."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from prectr.pipeline.config.schema import DataSettings
from prectr.pipeline.data.encoding.columns import BadCell, Column
from prectr.pipeline.data.encoding.encoder import bad_cell
from prectr.pipeline.data.roles.inference import decide
from prectr.pipeline.data.roles.lists import (
    grouped_into_histories,
    kind_of,
    sequence_column,
    sequence_target,
    vector_column,
    warn_if_history,
)
from prectr.pipeline.data.roles.sample import Sample
from prectr.pipeline.errors import UserError, quoted


def decide_all(
    roles: Mapping[str, str | None],
    hashed: Mapping[str, int],
    labels: Sequence[str],
    settings: DataSettings,
    sample_of: Callable[[int], Sample],
    rows_of: Callable[[int], Sequence[pa.DictionaryArray]],
    file: str,
) -> list[Column]:
    """Return each column's rules.

    `sample_of` gives a column's sample by its place, and `rows_of` its cells in some whole chunks.
    """
    names = list(roles)

    def plain(index: int, sample: Sample) -> Column:
        role, hash_size = roles[names[index]], hashed.get(names[index])
        if hash_size and kind_of(role) == "vector":
            raise UserError(f"Column {quoted(sample.name)} is a vector, which cannot be hashed.")
        if not hash_size and (vector := vector_column(sample, role)):
            return vector
        try:
            column = decide(sample, role, hash_size, settings.buckets)
        except BadCell as error:
            raise bad_cell(file, sample.name, error) from None
        is_piecewise = column.role == "number" and settings.numbers != "buckets"
        return column.model_copy(update={"piecewise": is_piecewise})

    columns, targets = dict[str, Column](), dict[int, tuple[str, str]]()
    for index, name in enumerate(names):
        sample = sample_of(index)
        if target := sequence_target(sample, roles[name], [*names, *labels]):
            targets[index] = target
        else:
            columns[name] = plain(index, sample)
    for name, column in columns.items():
        if column.role == "bag" and roles[name] is None:
            warn_if_history(name, columns.values())
    sequences = {}
    for index, (name, separator) in targets.items():
        sample, is_inferred = sample_of(index), roles[names[index]] is None
        if names[index] in hashed and not is_inferred:
            raise UserError(f"Column {quoted(sample.name)} shares a table. Hash {quoted(name)}.")
        # The target may itself be a sequence, which is refused as any other list is.
        item = name if name in labels else columns.get(name, Column(name=name, role="sequence"))
        sequence = sequence_column(sample, item, separator, settings.sequence_length, is_inferred)
        if sequence and names[index] not in hashed:
            sequences[index] = sequence
        else:
            columns[names[index]] = plain(index, sample)

    def lengths_of(index: int) -> NDArray[np.int64]:
        split = sequences[index].split
        return np.concatenate(
            [split(c.dictionary)[1][c.indices.to_numpy()] for c in rows_of(index)]
        )

    histories = grouped_into_histories(sequences, lengths_of)
    return [histories.get(index) or columns[name] for index, name in enumerate(names)]
