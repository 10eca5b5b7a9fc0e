"""This reader takes libFM text whose rows have one feature of each field, in the fields' order."""

import re
from collections.abc import Sequence

from prectr.pipeline.data.sql import Source, file_literal


def is_libfm(line: str) -> bool:
    return bool(re.fullmatch(r"[-+.0-9]+(\s+[0-9]+:\S+)+", line.strip()))


def read_libfm(local: str, first_line: str, layouts: Sequence[Sequence[str]]) -> Source:
    """Name the columns as the preset does, or else label, field1, field2 and so on."""
    numbered = (f"field{i}" for i in range(1, len(first_line.split())))
    names = list(layouts[0]) if layouts else ["label", *numbered]
    lines = (
        f"SELECT trim(line, E' \\t') AS text FROM read_csv({file_literal(local)},"
        " auto_detect = false, header = false, hive_partitioning = false, delim = chr(1),"
        " quote = '', columns = {'line': 'VARCHAR'}) WHERE text <> ''"
    )
    pairs = len(names) - 1
    fits = f"len(parts) = {pairs + 1} AND regexp_full_match(text, '\\S+(\\s+[0-9]+:1(\\.0*)?)+')"
    fault = f"'row ' || number || ' is not a label and {pairs} pairs of the form id:1'"
    split = "regexp_split_to_array(text, '(:\\S+)?\\s+') AS parts, row_number() OVER () AS number"
    rows = f"(SELECT CASE WHEN {fits} THEN parts ELSE error({fault}) END AS parts"
    rows += f" FROM (SELECT text, {split} FROM ({lines})))"
    return Source(names, [f"split_part(parts[{i + 1}], ':', 1)" for i in range(len(names))], rows)
