"""Writing a table of any length in the format that its file's name asks for."""

from collections.abc import Iterator
from contextlib import contextmanager

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import csv

from prectr.pipeline import storage


@contextmanager
def table_writer(path: str, columns: pa.Schema) -> Iterator[pq.ParquetWriter | csv.CSVWriter]:
    """Parquet for .parquet, and otherwise text, compressed for .gz. No cell may need quotes."""
    name = path.lower()
    with storage.writing(path) as draft:
        if name.endswith(".parquet"):
            with pq.ParquetWriter(draft, columns) as writer:
                yield writer
        else:
            options = csv.WriteOptions(
                delimiter="\t" if name.removesuffix(".gz").endswith(".tsv") else ",",
                quoting_style="none",
                quoting_header="none",
            )
            with (
                pa.output_stream(draft) as stream,
                csv.CSVWriter(stream, columns, write_options=options) as writer,
            ):
                yield writer
