"""New rows are encoded here, without torch."""

import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from prectr.pipeline.data.features.encoder import Encoder
from prectr.pipeline.data.features.tokens import tokenise
from prectr.pipeline.data.readers import dataframes
from prectr.pipeline.data.sql import Evaluator, PlannedRules, connect
from prectr.pipeline.errors import UserError, quoted

_FEWEST_TO_REFUSE = 10


def encode(
    encoder: Encoder,
    evaluate: Evaluator,
    cells: Sequence[pa.DictionaryArray],
    place: str,
    warn: Callable[[str], None],
) -> list[pa.Array]:
    """A cell that cannot be read is unknown. Where most cannot, it is the spelling that differs."""
    tokens = tokenise(evaluate, encoder.columns, cells)
    for column, values, (unreadable, _) in zip(encoder.columns, cells, tokens, strict=True):
        if unreadable is not None:
            bad = values.filter(unreadable.take(values.indices))
            complaint = f"{place}: {column.complaint(quoted(bad[0].as_py()))}"
            filled = values.dictionary.is_valid().take(values.indices).true_count
            if len(bad) >= _FEWEST_TO_REFUSE and 2 * len(bad) > filled:
                way = (
                    "as in training, or in ISO form" if column.role == "time" else "as plain digits"
                )
                raise UserError(f"{complaint}, nor are most others. Write them {way}.")
            warn(f"{complaint}, and counts as unknown.")
    return encoder.encode(cells, tokens)


class RowEncoder:
    """A row encoder turns raw rows into an exported ONNX model's inputs. Threads may share one."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._encoder = Encoder.load(os.fspath(folder))
        # One thread is the caller's, so that a server may fork after loading.
        self._database = connect(threads=1)
        self._rules = PlannedRules(self._database)

    @property
    def columns(self) -> list[str]:
        """These are the columns that rows must have."""
        return self._encoder.names

    def encode(self, rows: Any) -> dict[str, NDArray[np.int64]]:
        """`ids` holds the fields of one value. Each bag is `fN`, filled up with -1."""
        schema, parts = self._encoder.schema, list(self._chunks(rows))
        if not parts:
            raise UserError("There are no rows to encode.")
        columns = [pa.concat_arrays(values) for values in zip(*parts, strict=True)]
        inputs = {"ids": single_valued(columns).astype(np.int64)}
        for key, field, column in zip(schema.keys, schema.fields, columns, strict=True):
            if field.is_bag:
                lengths = pc.list_value_length(column).to_numpy()
                inputs[key] = np.full((len(lengths), lengths.max()), -1)
                inputs[key][np.arange(lengths.max()) < lengths[:, None]] = column.flatten()
        return inputs

    def _chunks(self, rows: Any) -> Iterator[list[pa.Array]]:
        for cells in dataframes.chunks(self._database, rows, self.columns):
            yield encode(self._encoder, self._rules, cells, dataframes.PLACE, warnings.warn)


def single_valued(columns: Sequence[pa.Array]) -> NDArray[np.int32]:
    """Stack the ids of the fields that are no bags, as [B, fields]."""
    values = [column.to_numpy() for column in columns if not pa.types.is_nested(column.type)]
    return np.array(values, np.int32).reshape(len(values), len(columns[0])).T
