"""Finding and parsing the labels and the weight of raw rows."""

import logging
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from prectr.pipeline.config.labels import positive_values
from prectr.pipeline.data.prepare.labels import Labels
from prectr.pipeline.data.prepare.origin import Origin
from prectr.pipeline.data.prepare.weights import parse_weights
from prectr.pipeline.data.readers.files import RawFile
from prectr.pipeline.data.targets import LABEL, extra_columns
from prectr.pipeline.data.values.cells import same_name
from prectr.pipeline.distributed.group import RankGroup
from prectr.pipeline.errors import quoted

logger = logging.getLogger(__name__)


class TargetReader:
    """Parse the named labels and the weight, in all files of a request."""

    def __init__(self, labels: Sequence[str], weight: str | None, positive: Sequence[str]) -> None:
        self.labels, self._weight = labels, weight if labels else None
        self.extra_columns = extra_columns(len(labels), self._weight is not None)
        # Labels that share their positive values share a parser, as any of them may hold a value.
        shared: dict[object, Labels] = {}
        self._parsers = {
            label: shared.setdefault(tuple(values) or label, Labels(values))
            for label, values in zip(labels, positive_values(positive, labels), strict=False)
        }

    def columns_of(self, file: RawFile, trains: bool) -> list[str]:
        """Return the targets that a file has.

        Only a training file may lack the first label, and only a file of another split the weight.
        """
        if self.labels and not trains:
            file.index(self.labels[0], "label column")
        found = [label for label in self.labels if file.find(label) is not None]
        if found and self._weight and (trains or file.find(self._weight) is not None):
            file.index(self._weight, "weight column")
            found.append(self._weight)
        return found

    def parse(self, cells: Mapping[str, pa.DictionaryArray], origin: Origin) -> pa.RecordBatch:
        """Return the stored columns of some rows, from the cells of `columns_of`."""
        none = pa.nulls(origin.size, pa.int8())
        columns = [
            self._parse_label(label, cells[label], origin) if label in cells else none
            for label in self.labels
        ] or [none]
        if (weight := self._weight) and weight in cells:
            labelled = np.any([np.asarray(column.is_valid()) for column in columns], axis=0)

            def place_of(row: int) -> str:
                return f"{origin.place_of(row)}: the weight column {quoted(weight)}"

            columns.append(parse_weights(cells[weight], labelled, place_of))
        elif weight:
            columns.append(pa.array(np.ones(origin.size)))
        return pa.record_batch(columns, names=[LABEL, *self.extra_columns])

    def _parse_label(self, label: str, cells: pa.DictionaryArray, origin: Origin) -> pa.Array:
        column = f", column {quoted(label)}" if len(self.labels) > 1 else ""

        def place_of(value: int) -> str:
            return f"{origin.place_of(pc.index(cells.indices, value).as_py())}{column}"

        labels = self._parsers[label].parse(cells.dictionary.to_pylist(), place_of)
        return pa.array(labels, pa.int8()).take(cells.indices)

    def check(self, group: RankGroup, trains: bool) -> None:
        """Check the labels that all ranks have seen."""
        for parser in dict.fromkeys(self._parsers.values()):
            parser.check(group.all_gather(parser.seen), trains)

    def warn_of_unweighted(self, files: Sequence[tuple[str, Sequence[str]]]) -> None:
        """Name the first of the files, each given with its columns, that lacks the weight."""
        for path, names in files:
            if self._weight and same_name(self._weight) not in map(same_name, names):
                logger.warning(
                    f"{path} has no column {quoted(self._weight)}, so each of its rows weighs 1."
                )
                return
