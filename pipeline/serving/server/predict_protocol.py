"""The request and the answer of `POST /predict`."""

from itertools import chain
from typing import Any

from pydantic_core import to_json
from starlette.responses import Response

from prectr.pipeline.errors import quoted
from prectr.pipeline.serving.server.candidates import Candidates, ColumnNames
from prectr.pipeline.serving.server.json_body import JsonBody
from prectr.pipeline.serving.server.limits import Refusal, bad_value, check_rows
from prectr.pipeline.serving.server.served_model import RequestScores, ServedModel

_FORM = 'Send {"rows": [{"item": 7}, ...], "shared": {"user": 3}}, where "shared" is optional.'
_MOST_SPELLINGS = 8


class PredictCall:
    """Reads one request's body, and writes the answer to it."""

    def __init__(self, body: bytes, reader: JsonBody, model: ServedModel) -> None:
        content, self._model = reader.parse(body), model
        rows, shared = content.pop("rows", None), content.pop("shared", None)
        if type(rows) is not list:
            raise Refusal(422, f'"rows" must be a list. {_FORM}')
        if shared is not None and type(shared) is not dict:
            raise Refusal(422, f'"shared" must be an object. {_FORM}')
        if content:
            raise Refusal(422, f"The key {quoted(next(iter(content)))} is not known. {_FORM}")
        check_rows(len(rows))
        self.candidates = _by_column(rows, shared or {}, model.columns)

    def answer(self, scored: RequestScores) -> Response:
        by_label = scored.scores.T.tolist()
        content = {"scores": by_label[0], "model": self._model.name}
        if len(by_label) > 1:
            content["labels"] = dict(zip(self._model.labels, by_label, strict=True))
        if scored.warnings:
            content["warnings"] = scored.warnings
        return Response(to_json(content), media_type="application/json")


def _by_column(rows: list[Any], shared: dict[str, Any], columns: ColumnNames) -> Candidates:
    for index, row in enumerate(rows):
        if type(row) is not dict:
            raise Refusal(422, f"Row {index} must be an object of columns. {_FORM}", row=index)
    found = Candidates(len(rows), {}, {})
    for number, keys in _spellings([shared], columns).items():
        if len(keys) > 1:
            raise _twice(None, columns.names[number])
        found.shared[number] = [shared[keys[0]]]
    for number, keys in _spellings(rows, columns).items():
        if number in found.shared:
            name = columns.names[number]
            index = next(i for i, row in enumerate(rows) if not row.keys().isdisjoint(keys))
            cause = f'column {quoted(name)} is also in "shared". Give it in one place.'
            raise bad_value(index, name, cause)
        if len(keys) == 1:
            (key,) = keys
            found.per_row[number] = [row.get(key) for row in rows]
        else:
            found.per_row[number] = _merged(rows, keys, columns.names[number])
    if rows and len(found.per_row) + len(found.shared) < len(columns.names):
        columns.require_all([*found.per_row, *found.shared])
    return found


def _spellings(rows: list[dict[str, Any]], columns: ColumnNames) -> dict[int, list[str]]:
    """Return the keys under which the rows hold each of the model's columns."""
    found: dict[int, list[str]] = {}
    # A generator lets other threads run between the rows.
    for key in set(chain.from_iterable(row for row in rows)):
        if (number := columns.number(key)) is not None:
            found.setdefault(number, []).append(key)
    return found


def _merged(rows: list[dict[str, Any]], keys: list[str], name: str) -> list[Any]:
    """Return a column whose name the rows spell in several ways."""
    if len(keys) > _MOST_SPELLINGS:
        message = f"Column {quoted(name)} is spelt in {len(keys):,} ways. Spell it in one."
        raise Refusal(422, message, column=name)
    values = []
    for index, row in enumerate(rows):
        first, *others = [row[key] for key in keys if key in row] or [None]
        if others:
            raise _twice(index, name)
        values.append(first)
    return values


def _twice(row: int | None, name: str) -> Refusal:
    return bad_value(row, name, f"two columns are named {quoted(name)}. Rename one.")
