"""Writing a table of any length in the format that its file's name asks for."""

import json
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray
from pyarrow import csv

from prectr.pipeline.data.compression import SUFFIXES
from prectr.pipeline.errors import UserError
from prectr.pipeline.io import storage

logger = logging.getLogger(__name__)

_FORMULA = r"^\s*[-+=@]"
_NUMBER = r"^[-+]?[0-9]*\.?[0-9]+([eE][-+]?[0-9]+)?$"
_PARQUET = (".parquet", ".pq", ".parq", ".pqt")
_JSON_LINES = (".jsonl", ".ndjson", ".jsonlines")
_SEPARATORS = {".tsv": "\t", ".tab": "\t", ".psv": "|"}
_NOT_WRITTEN = {
    suffix: name
    for name, suffixes in {
        "a JSON document": ".json",
        "an Excel workbook": ".xlsx .xls .xlsm .xlsb",
        "an OpenDocument spreadsheet": ".ods",
        "Feather (Arrow IPC)": ".feather .arrow .arrows .ipc",
        "ORC": ".orc",
        "Avro": ".avro",
        "HDF5": ".h5 .hdf .hdf5",
        "a NumPy array": ".npy .npz",
        "a pickle": ".pkl .pickle",
        "a database": ".sqlite .sqlite3 .db .duckdb",
        "XML or HTML": ".xml .html .htm",
        "YAML": ".yaml .yml",
        "libFM or libffm text": ".libfm .libsvm .libffm .ffm",
        "TFRecord": ".tfrecord .tfrecords",
        "a statistics program's file": ".rds .rdata .dta .sav .sas7bdat .mat",
        "a zip archive": ".zip",
        "an archive": ".tar .tgz .7z .rar",
        "xz compression": ".xz .lzma",
        "Snappy compression": ".snappy .sz",
    }.items()
    for suffix in suffixes.split()
}


def _format_of(path: str) -> tuple[str, str | None]:
    """Return the suffix that names the format, and the compression that a later suffix names."""
    stem, suffix = os.path.splitext(path.lower())
    if suffix in SUFFIXES:
        return os.path.splitext(stem)[1], SUFFIXES[suffix]
    return suffix, None


def is_parquet(path: str) -> bool:
    return _format_of(path)[0] in _PARQUET


def check_format(path: str) -> None:
    """Refuse a name that promises a format which is not written. Any other name gives CSV."""
    suffix, compression = _format_of(path)
    if suffix in _NOT_WRITTEN:
        raise UserError(
            f"--out {path}: {suffix} names {_NOT_WRITTEN[suffix]}, which prectr does not write."
            " Choose .csv, .tsv, .jsonl or .parquet. Text may add .gz, .bz2, .zst or .lz4."
        )
    if compression and suffix in _PARQUET:
        raise UserError(f"--out {path}: Parquet compresses itself. End the name with {suffix}.")


def vector_column(vectors: NDArray[Any]) -> pa.Array:
    """Make a column of float32 lists from [rows, width] numbers."""
    floats = vectors.astype(np.float32, copy=False).ravel()
    return pa.FixedSizeListArray.from_arrays(floats, vectors.shape[1])


@contextmanager
def table_writer(path: str, columns: pa.Schema) -> Iterator[Callable[[pa.Table], None]]:
    """Yield a function that appends rows, in the format and compression that `path` names."""
    check_format(path)
    suffix, compression = _format_of(path)
    with storage.writing(path) as draft:
        if suffix in _PARQUET:
            with pq.ParquetWriter(draft, columns) as writer:
                yield writer.write_table
            return
        with pa.output_stream(draft, compression=compression) as stream:
            if suffix in _JSON_LINES:
                yield partial(_write_json_lines, stream)
                return
            text = _TextWriter(stream, _SEPARATORS.get(suffix, ","))
            text.write(pa.table([[name] for name in columns.names], names=columns.names))
            yield text.write
    if text.marked:
        logger.info(
            f"{text.marked:,} cells that a spreadsheet would run as formulas got a ' in front."
            " Parquet keeps them as they are."
        )


def _write_json_lines(stream: pa.NativeFile, table: pa.Table) -> None:
    # Through its text, a float32 keeps the digits that CSV shows, and gains no others.
    columns = [
        column.cast(pa.string()).cast(pa.float64()) if column.type == pa.float32() else column
        for column in table.columns
    ]
    encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=str).encode
    for batch in pa.table(columns, names=table.column_names).to_batches(1 << 14):
        stream.write("".join(encode(row) + "\n" for row in batch.to_pylist()).encode())


class _TextWriter:
    def __init__(self, stream: pa.NativeFile, delimiter: str) -> None:
        self._stream, self._delimiter, self.marked = stream, delimiter, 0

    def write(self, table: pa.Table) -> None:
        """Append rows. Arrow quotes all text or none, so only a table that needs it is quoted."""
        columns, quoting = table.columns, "none"
        for place, column in enumerate(columns):
            if pa.types.is_fixed_size_list(column.type):
                numbers = pc.binary_join(column.cast(pa.list_(pa.string())), ",")
                column = pc.binary_join_element_wise("[", numbers, "]", "")
            if column.type in (pa.string(), pa.large_string()):
                columns[place] = self._inert(column.combine_chunks())
                if pc.any(
                    pc.match_substring_regex(column, f'[,;\t"\r\n{self._delimiter}]')
                ).as_py():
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
