"""This module writes a table of any length in the format that its file's name asks for."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyarrow import csv

from prectr.pipeline.io import storage

logger = logging.getLogger(__name__)

_FORMULA = r"^\s*[-+=@]"
_NUMBER = r"^[-+]?[0-9]*\.?[0-9]+([eE][-+]?[0-9]+)?$"


def is_parquet(path: str) -> bool:
    return path.lower().endswith(".parquet")


@contextmanager
def table_writer(path: str, columns: pa.Schema) -> Iterator[Callable[[pa.Table], None]]:
    """Yield a function that appends rows: Parquet for .parquet, and otherwise text."""
    with storage.writing(path) as draft:
        if is_parquet(path):
            with pq.ParquetWriter(draft, columns) as writer:
                yield writer.write_table
            return
        with pa.output_stream(draft) as stream:
            text = _TextWriter(
                stream, "\t" if path.lower().removesuffix(".gz").endswith(".tsv") else ","
            )
            text.write(pa.table([[name] for name in columns.names], names=columns.names))
            yield text.write
    if text.marked:
        logger.info(
            f"{text.marked:,} cells that a spreadsheet would run as formulas got a ' in front."
            " Parquet keeps them as they are."
        )


class _TextWriter:
    def __init__(self, stream: pa.NativeFile, delimiter: str) -> None:
        self._stream, self._delimiter, self.marked = stream, delimiter, 0

    def write(self, table: pa.Table) -> None:
        """Append rows. Arrow quotes all text or none, so only a table that needs it is quoted."""
        columns, quoting = table.columns, "none"
        for place, column in enumerate(columns):
            if column.type in (pa.string(), pa.large_string()):
                columns[place] = self._inert(column.combine_chunks())
                if pc.any(pc.match_substring_regex(column, '[,;\t"\r\n]')).as_py():
                    quoting = "needed"
        options = csv.WriteOptions(
            include_header=False, delimiter=self._delimiter, quoting_style=quoting
        )
        csv.write_csv(pa.table(columns, names=table.column_names), self._stream, options)

    def _inert(self, text: pa.Array) -> pa.Array:
        """Put an apostrophe before each cell that a spreadsheet would run as a formula."""
        runs = pc.match_substring_regex(text, _FORMULA)
        if runs.true_count:
            runs = pc.and_not(runs, pc.match_substring_regex(text, _NUMBER))
            self.marked += runs.true_count
            return pc.if_else(runs, pc.utf8_replace_slice(text, 0, 0, "'"), text)
        return text
