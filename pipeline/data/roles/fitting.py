"""Fitting the rules of all columns, of which a sequence's depend on those of its target."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from prectr.pipeline.config.schema import DataSettings
from prectr.pipeline.data.encoding.columns import BadCell, Column
from prectr.pipeline.data.encoding.encoder import bad_cell
from prectr.pipeline.data.encoding.sequences import SequenceColumn
from prectr.pipeline.data.roles import histories
from prectr.pipeline.data.roles.inference import decide
from prectr.pipeline.data.roles.lists import items_of, kind_of, vector_column
from prectr.pipeline.data.roles.sample import Sample
from prectr.pipeline.data.values.arrays import texts_of
from prectr.pipeline.data.values.spellings import FLAGS
from prectr.pipeline.errors import UserError, quoted

_PROBED_ROWS = 2000


def decide_all(
    roles: Mapping[str, str | None],
    hashed: Mapping[str, int],
    labels: Sequence[str],
    settings: DataSettings,
    sample_of: Callable[[int], Sample],
    rows_of: Callable[[int], Sequence[pa.DictionaryArray]],
    file: str,
    known: Sequence[Column] = (),
) -> list[Column]:
    """Return the rules of each column but the `known` ones, which a sequence may still list.

    `sample_of` gives a column's sample by its place, and `rows_of` its cells in some whole chunks.
    """
    places = {name: index for index, name in enumerate(roles)}
    by_name = (lambda name: sample_of(places[name])), (lambda name: rows_of(places[name]))
    old = {column.name for column in known}
    new = {name: role for name, role in roles.items() if name not in old}
    # A sequence reads its items by today's rules.
    fixed = {column.name: column for column in known if column.version > 1}
    return _ColumnFitter(new, hashed, labels, settings, *by_name, file, fixed).columns()


@dataclass(frozen=True)
class _ColumnFitter:
    roles: Mapping[str, str | None]
    hashed: Mapping[str, int]
    labels: Sequence[str]
    settings: DataSettings
    sample_of: Callable[[str], Sample]
    rows_of: Callable[[str], Sequence[pa.DictionaryArray]]
    file: str
    known: Mapping[str, Column]

    def columns(self) -> list[Column]:
        columns, targets = dict(self.known), dict[str, tuple[str, str]]()
        names = [*self.known, *self.roles, *self.labels]
        for name, role in self.roles.items():
            sample = self.sample_of(name)
            if target := histories.declared_target(sample, role, names):
                targets[name] = target
            else:
                columns[name] = self._alone(sample)
        bags = {
            name: column
            for name, column in columns.items()
            if name in self.roles
            and column.role == "bag"
            and column.inferred
            and not column.hash_size
        }
        targets |= self._found_targets(bags, targets, columns)
        sequences = {}
        for name in filter(targets.__contains__, self.roles):
            if sequence := self._sequence(name, *targets[name], columns):
                sequences[name] = sequence
            elif name not in columns:
                columns[name] = self._alone(self.sample_of(name))
        lengths = {name: self._lengths(sequence) for name, sequence in sequences.items()}
        for name, bag in bags.items() if sequences and self.labels else ():
            if name not in sequences and (outcomes := self._outcomes(bag)):
                own = self._lengths(outcomes)
                if any(np.array_equal(own, other) for other in lengths.values()):
                    sequences[name], lengths[name] = outcomes, own
        columns |= histories.grouped_into_histories(sequences, lengths)
        return [columns[name] for name in self.roles]

    def _alone(self, sample: Sample) -> Column:
        role, hash_size = self.roles[sample.name], self.hashed.get(sample.name)
        if hash_size and kind_of(role) == "vector":
            raise UserError(f"Column {quoted(sample.name)} is a vector, which cannot be hashed.")
        if not hash_size and (vector := vector_column(sample, role)):
            return vector
        try:
            column = decide(sample, role, hash_size, self.settings.buckets)
        except BadCell as error:
            raise bad_cell(self.file, sample.name, error) from None
        is_piecewise = self.settings.numbers != "buckets"
        first, *second = (
            view.model_copy(update={"piecewise": is_piecewise and view.role == "number"})
            for view in column.views
        )
        return first.model_copy(update={"second": second[0]}) if second else first

    def _found_targets(
        self,
        bags: Mapping[str, Column],
        declared: Mapping[str, tuple[str, str]],
        columns: Mapping[str, Column],
    ) -> dict[str, tuple[str, str]]:
        """Find the column whose values each bag lists, or a list whose suffix names a wrong one."""
        bags = dict(bags)
        for name, (target, separator) in declared.items():
            is_category = target in columns and columns[target].role == "category"
            if self.roles[name] is None and is_category:
                bag = Column(name=name, role="bag", separator=separator)
                items = histories.respelt(items_of(self.sample_of(name), bag)).cells
                known = histories.respelt(self.sample_of(target)).cells
                if not pc.is_in(items, known).true_count:
                    bags[name] = bag
        lists = {
            name: histories.Lists.of(items_of(self.sample_of(name), bag), bag, self._probed(name))
            for name, bag in bags.items()
        }
        best, found = dict.fromkeys(lists, 0.0), {}
        for target, column in columns.items() if lists else ():
            if column.role in histories.TARGET_ROLES:
                sample = histories.respelt(self.sample_of(target))
                for name, listed in lists.items():
                    score = listed.evidence(sample, partial(self._probed, target))
                    if score > best[name]:
                        best[name], found[name] = score, (target, bags[name].separator)
        return found

    def _probed(self, name: str) -> pa.Array:
        return pa.concat_arrays([texts_of(cells[:_PROBED_ROWS]) for cells in self.rows_of(name)])

    def _sequence(
        self, name: str, target: str, separator: str, columns: dict[str, Column]
    ) -> SequenceColumn | None:
        """Fit a sequence. A target that could be a code or a count is a code, in `columns` too."""
        is_inferred = self.roles[name] is None
        if name in self.hashed:
            if is_inferred:
                return None
            raise UserError(f"Column {quoted(name)} shares a table. Hash {quoted(target)}.")
        # The target may itself be a sequence, which is refused as any other list is.
        item = columns.get(target, Column(name=target, role="sequence"))
        if target in self.known:
            item = item.model_copy(update={"second": None})
        elif item.second:
            sample = self.sample_of(target)
            is_code = sample.hint != "quantity" and "category" in (item.role, item.second.role)
            view = item.second if is_code and item.role != "category" else item
            item = columns[target] = view.model_copy(update={"suffix": "", "second": None})
        length, sample = self.settings.sequence_length, self.sample_of(name)
        of = target if target in self.labels else item
        return histories.sequence_column(sample, of, separator, length, is_inferred)

    def _outcomes(self, bag: Column) -> SequenceColumn | None:
        """Fit a list of flags as a label's past values."""
        items = items_of(self.sample_of(bag.name), bag).cells
        if not 0 < len(items) <= 2 or any(item.lower() not in FLAGS for item in items.to_pylist()):
            return None
        label = max(self.labels, key=partial(histories.is_named_after, bag.name))
        return self._sequence(bag.name, label, bag.separator, {})

    def _lengths(self, sequence: SequenceColumn) -> NDArray[np.int64]:
        chunks = self.rows_of(sequence.name)
        lengths = [sequence.split(c.dictionary)[1][c.indices.to_numpy()] for c in chunks]
        return np.concatenate(lengths)
