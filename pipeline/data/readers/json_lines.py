"""The reader of JSON Lines makes a column of each key that any line has."""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa
import pyarrow.compute as pc

from prectr.pipeline.data.readers import foreign
from prectr.pipeline.data.readers.diagnosis import NoRows, reading
from prectr.pipeline.data.readers.files import MAX_COLUMNS, RawFile, T, in_chunks, selected
from prectr.pipeline.data.readers.lines import MAX_LINE_BYTES, Text
from prectr.pipeline.data.sql import Database, Source, literal, own_connection
from prectr.pipeline.data.values.cells import as_dictionary
from prectr.pipeline.data.values.text import text_of
from prectr.pipeline.errors import UserError
from prectr.pipeline.io.threads import in_threads

_STILL_JSON = "\x1e"
"""Marks a value that is spelt in JSON, and that Python has yet to turn into text."""
_HEAD_LINES = 100


@dataclass(frozen=True)
class JsonFile(RawFile):
    """Lists, objects and fractions get the text that they have when a caller passes them."""

    source: Source

    def cells(
        self, columns: Sequence[pa.ChunkedArray], names: Sequence[str], place: str, typed: int = 0
    ) -> list[pa.DictionaryArray]:
        found = super().cells(columns, names, place)
        return [_parsed(*pair, place) for pair in zip(found, names, strict=True)]

    def _copied(self, values: pa.ChunkedArray) -> pa.Array:
        return pc.ascii_ltrim(values.combine_chunks(), _STILL_JSON)

    def _read(
        self, work: Callable[[pa.Table], T], database: Database, at: Sequence[int], threads: int
    ) -> Iterator[T]:
        def tables() -> Iterator[pa.Table]:
            with reading(self.path):
                yield from in_chunks(selected(database, self.source, at))

        return in_threads(work, tables(), threads)


def _parsed(cells: pa.DictionaryArray, name: str, place: str) -> pa.DictionaryArray:
    if not pc.starts_with(cells.dictionary, _STILL_JSON).true_count:
        return cells
    text = pa.array(map(_text, cells.dictionary.to_pylist()), pa.large_string())
    return as_dictionary(text, name, place).take(cells.indices)


def _text(cell: str | None) -> str | None:
    if not cell or not cell.startswith(_STILL_JSON):
        return cell
    try:
        return text_of(json.loads(cell[1:]))
    except (ValueError, RecursionError):  # DuckDB also takes nan, and any depth or length.
        return cell[1:]


def is_json(line: str) -> bool:
    line = line.strip()
    return line.startswith("{") and line[1:].lstrip()[:1] in ('"', "'", "}", "")


def read_json_lines(database: Database, text: Text) -> JsonFile:
    """Read the whole file once, since a key may first stand in the last line."""
    found = Path(text.beside(database, "keys"))
    if not os.path.exists(found):
        found.write_text(json.dumps(_survey(database, text)))
    stored, keys, vectors = json.loads(found.read_text())
    if not keys:
        raise NoRows(f"{text.path} is empty.")
    pointers = ", ".join(literal("/" + key.replace("~", "~0").replace("/", "~1")) for key in keys)
    rows = (
        f"(SELECT json_extract_string(json, [{pointers}]) AS cells,"
        f" json_type(json, [{pointers}]) AS kinds FROM read_ndjson_objects({Text(*stored).sql}))"
    )
    source = Source([key.strip() for key in keys], list(map(_cell, range(len(keys)))), rows)
    return JsonFile(text.path, source.names, source, spark_vectors=vectors)


def _cell(index: int) -> str:
    cell, mark = f"cells[{index + 1}]", literal(_STILL_JSON)
    return (
        f"CASE WHEN kinds[{index + 1}] IN ('ARRAY', 'OBJECT', 'DOUBLE') THEN {mark} || {cell}"
        f" WHEN starts_with({cell}, {mark}) THEN {mark} || to_json({cell}) ELSE {cell} END"
    )


def _survey(database: Database, text: Text) -> tuple[Text, list[str], list[str]]:
    """Return a text that DuckDB can read, its keys with the first lines' first, and its vectors."""
    head = list(islice(_objects(text), _HEAD_LINES))
    if len(head) == 1 and head[0] and all(isinstance(v, dict | list) for v in head[0].values()):
        raise foreign.refusal(text.path, "one JSON document", foreign.ONE_OBJECT_A_LINE)
    try:
        keys = _keys(database, text)
    except duckdb.InvalidInputException:
        # DuckDB does not count blank lines, and takes neither a BOM nor every line ending.
        for _ in _objects(text):
            pass
        text = text.tidied(database)
        keys = _keys(database, text)
    if len(keys) > MAX_COLUMNS:
        raise UserError(f"{text.path} has over {MAX_COLUMNS:,} keys. The limit is {MAX_COLUMNS:,}.")
    if any("\0" in key for key in keys):
        raise UserError(f"{text.path}: a key holds a NUL character. Rename it.")
    ordered = dict.fromkeys([*(key for row in head for key in row), *sorted(keys)])
    return text, list(ordered), sorted({key for row in head for key in row if _is_vector(row[key])})


def _is_vector(value: Any) -> bool:
    return isinstance(value, dict) and foreign.is_spark_vector(value) and value["type"] in (0, 1)


def _keys(database: Database, text: Text) -> list[str]:
    fits = f"starts_with(json, '{{') AND strlen(json) < {MAX_LINE_BYTES}"
    keys = (
        f"CASE WHEN {fits} THEN json_keys(json) ELSE error('a line is no object of up to 2 MB') END"
    )
    query = f"SELECT DISTINCT unnest({keys}) FROM read_ndjson_objects({text.sql})"
    with own_connection(database) as connection:
        return [key for (key,) in connection.execute(f"{query} LIMIT {MAX_COLUMNS + 1}").fetchall()]


def _objects(text: Text) -> Iterator[dict[str, Any]]:
    """Parse line by line, and name the first line that is no object."""
    for number, line in enumerate(text.lines(), 1):
        if not line.strip():
            continue
        if line.rstrip().endswith(("{", "[")):
            raise foreign.refusal(text.path, "indented JSON", foreign.ONE_OBJECT_A_LINE)
        cause = "it is not in braces"
        try:
            if isinstance(row := json.loads(line), dict):
                json.dumps(row, ensure_ascii=False).encode()
                yield row
                continue
        except json.JSONDecodeError as error:
            cause = f"{error.msg.removesuffix(' at')} at character {error.pos + 1}"
        except UnicodeError:
            cause = "it holds half of a surrogate pair"
        except (ValueError, RecursionError):
            cause = "a value is too deep or too long"
        raise UserError(
            f"{text.path}, line {number}: not a JSON object: {cause}. Mend or remove the line."
        )
