"""The server's limits, which docs/serving.md states, and the error that a client is shown."""

MAX_BODY_BYTES = 32 << 20
MAX_HEAD_BYTES = 1 << 20
MAX_ROWS = 50_000
MAX_VALUES = 20_000_000
"""A request may hold so many ids and floats, once its shared columns stand in every row."""
MAX_JSON_VALUES = 4_000_000
MAX_VALUE_BYTES = 1 << 19
"""One value in a JSON body, whether or not the model reads it."""
MAX_KEYS = 100_000
MAX_NESTING = 16
"""A value may hold lists and objects to this depth."""
MAX_WAITING = 1024
MAX_WAITING_BYTES = 256 << 20
"""Each worker holds at most so many requests, with so many bytes in their bodies."""
HEAD_SECONDS = 10
BODY_SECONDS = 30
"""For a request's body to arrive, and for the client to read an answer."""
MAX_WORKERS = 256


class Refusal(Exception):
    """The status and the sentence of an answer, with the place of a bad value."""

    def __init__(self, status: int, message: str, **place: int | str) -> None:
        super().__init__(message)
        self.status, self.content = status, {"error": message, **place}


def bad_value(row: int | None, column: str, cause: str) -> Refusal:
    """Refuse a value of one row, or of `shared` if there is no row. Rows count from 0."""
    place = {} if row is None else {"row": row}
    return Refusal(422, placed(row, cause), **place, column=column)


def placed(row: int | None, sentence: str) -> str:
    return f"{'Shared values' if row is None else f'Row {row}'}: {sentence}"


def check_rows(rows: int) -> None:
    if rows > MAX_ROWS:
        raise Refusal(413, f"The request has {rows:,} rows. The limit is {MAX_ROWS:,}.")


def check_values(values: int) -> None:
    if values > MAX_VALUES:
        raise Refusal(
            413,
            f"The request has {values:,} values, with its shared columns counted in every row."
            f" The limit is {MAX_VALUES:,}. Send fewer rows.",
        )
