"""The reader of libFM text whose rows have one feature of each field, in the fields' order."""

import re
from collections.abc import Sequence
from itertools import islice

import pyarrow as pa
import pyarrow.compute as pc

from prectr.modules.schema import FIRST_VALUE
from prectr.pipeline.data.encoding.encoder import Encoder
from prectr.pipeline.data.readers.lines import Text
from prectr.pipeline.data.sql import Source
from prectr.pipeline.data.values.cells import same_name
from prectr.pipeline.errors import UserError

_ONE_HOT = r"[0-9]+:1(\.0*)?"
_SAMPLE_ROWS = 1000
_ENOUGH_ROWS = 20
"""So many rows do not all ascend by chance."""
_WAY_OUT = "Write each row's ids in the order of their fields, or give CSV with a column for each"


def is_libfm(line: str) -> bool:
    labelled, unlabelled = r"[-+.0-9]+(\s+[0-9]+:\S+)+", rf"{_ONE_HOT}(\s+{_ONE_HOT})*"
    return bool(re.fullmatch(f"{labelled}|{unlabelled}", line.strip()))


def read_libfm(text: Text, layouts: Sequence[Sequence[str]]) -> Source:
    """Name the columns as the first and last layouts do, or else label, field1, field2 and so on.

    The first row tells whether the rows have labels.
    """
    words = text.start().split()
    has_label = ":" not in words[0]
    if layouts:
        names = list(layouts[0] if has_label else layouts[-1])
    else:
        names = ["label"] * has_label + [f"field{i + 1}" for i in range(len(words) - has_label)]
    _check_unsorted(text)
    lines = (
        f"SELECT trim(line, E' \\t') AS text FROM read_csv({text.sql}, auto_detect = false,"
        " header = false, delim = chr(1), quote = '', columns = {'line': 'VARCHAR'})"
        " WHERE text <> ''"
    )
    first, label = ("[^\\s:]+", "a label and ") if has_label else (_ONE_HOT, "")
    fits = f"len(parts) = {len(names)} AND regexp_full_match(text, '{first}(\\s+{_ONE_HOT})*')"
    fault = f"'row ' || number || ' is not {label}{len(names) - has_label} pairs of the form id:1'"
    split = "regexp_split_to_array(text, '(:\\S+)?\\s+') AS parts, row_number() OVER () AS number"
    rows = f"(SELECT CASE WHEN {fits} THEN parts ELSE error({fault}) END AS parts"
    rows += f" FROM (SELECT text, {split} FROM ({lines})))"
    return Source(names, [f"split_part(parts[{i + 1}], ':', 1)" for i in range(len(names))], rows)


def _first_rows(text: Text) -> list[list[str]]:
    """Return the ids of the first rows, but for rows of another length than the first."""
    lines = islice(filter(str.strip, text.lines()), _SAMPLE_ROWS)
    rows = [re.findall(r"(?<!\S)([0-9]{1,18}):", line) for line in lines]
    return [row for row in rows if len(row) == len(rows[0])]


def _check_unsorted(text: Text) -> None:
    """Refuse rows that were sorted by id, as scikit-learn does, if that mixed up their fields."""
    rows = [list(map(int, row)) for row in _first_rows(text)]
    if len(rows) < _ENOUGH_ROWS or any(row != sorted(set(row)) for row in rows):
        return
    position_of: dict[int, int] = {}
    for row in rows:
        for position, feature in enumerate(row, 1):
            if position_of.setdefault(feature, position) != position:
                raise UserError(
                    f"{text.path}: its libFM rows are sorted by id, so an id's position does not"
                    f" tell its field: {feature} stands at {position_of[feature]} and at"
                    f" {position}. {_WAY_OUT}."
                )


def check_fields(text: Text, names: Sequence[str], encoder: Encoder) -> None:
    """Refuse rows whose ids the model knows from other positions, if an id has only one field."""
    rows = _first_rows(text)
    known = {
        same_name(field.name): vocabulary
        for field, vocabulary in zip(encoder.schema.fields, encoder.vocabularies, strict=True)
    }
    columns = list(map(same_name, names[-len(rows[0]) :]))
    sampled = pa.array({feature for row in rows for feature in row}, pa.large_string())
    field_of = {
        feature: name
        for name, vocabulary in known.items()
        if vocabulary.known
        for feature in sampled.filter(vocabulary.ids_of(sampled) >= FIRST_VALUE).to_pylist()
    }
    for row in rows:
        moved = [
            (feature, name)
            for feature, name in zip(row, columns, strict=False)
            if field_of.get(feature, name) != name
        ]
        if len(moved) > 1:
            every = pa.chunked_array(next(field.blocks()).values for field in known.values())
            if pc.count_distinct(every).as_py() < len(every):
                return  # Each field numbers its values from the start.
            feature, name = moved[0]
            raise UserError(
                f"{text.path}: its libFM rows are sorted, or in another order than in training:"
                f" id {feature} belongs to {field_of[feature]}, and stands at {name}. {_WAY_OUT}."
            )
