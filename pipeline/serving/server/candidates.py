"""The rows of one request by column, whichever protocol brought them."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from pydantic_core import from_json

from prectr.pipeline.data.readers.dataframes import Values
from prectr.pipeline.data.values.cells import same_name
from prectr.pipeline.errors import quoted
from prectr.pipeline.serving.server.limits import Refusal


class Candidates(NamedTuple):
    """These are raw values, by the number of their column in the model's encoder."""

    rows: int
    per_row: dict[int, Values]
    shared: dict[int, Values]
    """Each of these columns has one value, which stands for all rows."""


class ColumnNames:
    """This class finds a model's columns by name, ignoring case and outer spaces as files do."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = list(names)
        self._exact = {name: number for number, name in enumerate(names)}
        self._folded = {same_name(name): number for number, name in enumerate(names)}

    def number(self, name: str) -> int | None:
        """Return the column's number, or None if the model does not read it."""
        number = self._exact.get(name)
        return self._folded.get(same_name(name)) if number is None else number

    def require_all(self, given: Iterable[int]) -> None:
        """Refuse a request that leaves a column out, which is more often a slip than a gap."""
        if lacking := set(range(len(self.names))).difference(given):
            name = self.names[min(lacking)]
            raise Refusal(
                422,
                f"Row 0 has no column {quoted(name)}, nor has any other. Send a missing value as"
                f" null. The model reads {', '.join(map(quoted, self.names))}.",
                row=0,
                column=name,
            )


def bad_value(row: int | None, column: str, cause: str) -> Refusal:
    """Refuse a value of one row, or of `shared` if there is no row. Rows count from 0."""
    if row is None:
        return Refusal(422, f"Shared values: {cause}", column=column)
    return Refusal(422, f"Row {row}: {cause}", row=row, column=column)


def json_object(body: bytes) -> dict[str, Any]:
    """Parse a JSON object. Integers keep every digit, and NaN is a missing value."""
    try:
        content = from_json(body.removeprefix(b"\xef\xbb\xbf"), cache_strings="keys")
    except ValueError as error:
        if "recursion limit" in str(error):
            raise Refusal(422, "The body's lists and objects are nested too deeply.") from None
        raise Refusal(400, f"The body is not JSON in UTF-8: {error}.") from None
    if type(content) is not dict:
        raise Refusal(422, "The body must be a JSON object.")
    return content
