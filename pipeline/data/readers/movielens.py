"""The reader of MovieLens 1M joins ratings with the users and movies that lie beside them."""

import codecs
import os
import re
from collections.abc import Sequence

from prectr.pipeline.data.readers.lines import Text
from prectr.pipeline.data.sql import Source, literal
from prectr.pipeline.errors import UserError
from prectr.pipeline.io import storage

_RATINGS = ("user_id", "movie_id", "rating", "timestamp")
_COMPANIONS = {
    "users.dat": ("user_id", "gender", "age", "occupation", "zip"),
    "movies.dat": ("movie_id", "title", "genres"),
}


def is_ratings(line: str) -> bool:
    return bool(re.fullmatch(r"[0-9]+::[0-9]+::[.0-9]+::[0-9]+", line.strip()))


def companions(path: str) -> list[str]:
    """Return the files beside `path` that would be joined to it, were it a file of ratings."""
    beside = (storage.join(os.path.dirname(path), name) for name in _COMPANIONS)
    return list(filter(storage.exists, beside))


def without_companions(files: Sequence[str]) -> list[str]:
    """Leave out the other files of the published folder, which holds rows only in ratings.dat."""
    folders = [folder for folder, name in map(os.path.split, files) if name == "ratings.dat"]
    others = {storage.join(folder, name) for folder in folders for name in (*_COMPANIONS, "README")}
    return [file for file in files if file not in others]


def read_ratings(text: Text) -> Source:
    """The label is a rating above 3. The rating itself is no column, since it tells the label."""
    path, beside = text.path, companions(text.path)
    if len(beside) < len(_COMPANIONS):
        raise UserError(f"{path} holds MovieLens ratings. Put users.dat and movies.dat beside it.")
    rows = f"(SELECT *, row_number() OVER () AS place FROM {_read(text, _RATINGS)})"
    for file, names in zip(beside, _COMPANIONS.values(), strict=True):
        companion = Text(file, storage.absolute(storage.local(file)), None)
        table = f"SELECT DISTINCT ON ({names[0]}) * FROM {_read(companion, names)} ORDER BY ALL"
        rows += f" LEFT JOIN ({table}) USING ({names[0]})"
    described = (name for names in _COMPANIONS.values() for name in names[1:])
    columns = ["user_id", "movie_id", "timestamp", *described]
    cells = [f"nullif(trim(\"{name}\"), '')" for name in columns]
    label = "coalesce((try_cast(rating AS DOUBLE) > 3)::INTEGER::VARCHAR, rating)"
    return Source(["label", *columns], [label, *cells], f"{rows} ORDER BY place")


def _read(text: Text, names: Sequence[str]) -> str:
    columns = ", ".join(f"'{name}': 'VARCHAR'" for name in names)
    bom = literal(codecs.BOM_UTF8.decode("latin-1"))
    return (
        f"(SELECT * REPLACE (ltrim({names[0]}, {bom}) AS {names[0]}) FROM"
        f" read_csv({text.sql}, auto_detect = false, header = false, delim = '::', quote = '',"
        f" encoding = 'latin-1', columns = {{{columns}}}))"
    )
