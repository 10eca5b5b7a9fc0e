"""The reader of JSON Lines makes a column of each key that any line has."""

import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa
import pyarrow.compute as pc

from prectr.pipeline.data.readers import foreign
from prectr.pipeline.data.readers.diagnosis import NoRows
from prectr.pipeline.data.readers.files import MAX_COLUMNS, RawFile
from prectr.pipeline.data.readers.lines import MAX_LINE_BYTES, Text
from prectr.pipeline.data.sql import Database, Source, literal
from prectr.pipeline.data.values.cells import as_dictionary
from prectr.pipeline.data.values.text import text_of
from prectr.pipeline.errors import UserError

_STILL_JSON = "\x1e"
"""This stands before a value that is spelt in JSON, and that Python has yet to turn into text."""
_HEAD_LINES = 100


@dataclass(frozen=True)
class JsonFile(RawFile):
    """Lists, objects and fractions get the text that they have when a caller passes them."""

    def cells(
        self, columns: Sequence[pa.ChunkedArray], names: Sequence[str], place: str
    ) -> list[pa.DictionaryArray]:
        found = super().cells(columns, names, place)
        return [_parsed(*pair, place) for pair in zip(found, names, strict=True)]

    def _cell(self, index: int) -> str:
        cell, mark = self.source.cells[index], literal(_STILL_JSON)
        return (
            f"CASE WHEN kinds[{index + 1}] IN ('ARRAY', 'OBJECT', 'DOUBLE') THEN {mark} || {cell}"
            f" WHEN starts_with({cell}, {mark}) THEN {mark} || to_json({cell}) ELSE {cell} END"
        )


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
    stored, keys = json.loads(found.read_text())
    if not keys:
        raise NoRows(f"{text.path} is empty.")
    pointers = ", ".join(literal("/" + key.replace("~", "~0").replace("/", "~1")) for key in keys)
    rows = (
        f"(SELECT json_extract_string(json, [{pointers}]) AS cells,"
        f" json_type(json, [{pointers}]) AS kinds FROM read_ndjson_objects({Text(*stored).sql}))"
    )
    cells = [f"cells[{number + 1}]" for number in range(len(keys))]
    return JsonFile(text.path, Source([key.strip() for key in keys], cells, rows))


def _survey(database: Database, text: Text) -> tuple[Text, list[str]]:
    """Return a text that DuckDB can read, and its keys: those of the first lines, then the rest."""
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
    return text, list(dict.fromkeys([*(key for row in head for key in row), *sorted(keys)]))


def _keys(database: Database, text: Text) -> list[str]:
    fits = f"starts_with(json, '{{') AND strlen(json) < {MAX_LINE_BYTES}"
    keys = (
        f"CASE WHEN {fits} THEN json_keys(json) ELSE error('a line is no object of up to 2 MB') END"
    )
    query = f"SELECT DISTINCT unnest({keys}) FROM read_ndjson_objects({text.sql})"
    return [key for (key,) in database.execute(f"{query} LIMIT {MAX_COLUMNS + 1}").fetchall()]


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
