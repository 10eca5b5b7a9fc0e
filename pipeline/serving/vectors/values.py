"""Finding the field that a user names, and its values in the type that the user's table has."""

from collections.abc import Iterator
from contextlib import suppress

import pyarrow as pa

from prectr.pipeline.data.encoding.columns import Column
from prectr.pipeline.data.encoding.encoder import Encoder, owners
from prectr.pipeline.data.encoding.vocabulary import Vocabulary
from prectr.pipeline.data.values.arrays import texts_of
from prectr.pipeline.data.values.cells import lacks, same_name
from prectr.pipeline.errors import UserError, quoted

_TYPES_OF_TEXT = ("int64", "uint64", "double", "bool")
"""Readers of CSV try these in turn."""


def table_of(encoder: Encoder, name: str, folder: str) -> int:
    """Return the number of the field that has the values of a column, or of one of its fields."""
    schema, views = encoder.schema, owners(encoder.columns)
    named = [n for n, view in enumerate(views) if same_name(view.name) == same_name(name)]
    named += [n for n, own in enumerate(schema.fields) if same_name(own.name) == same_name(name)]
    if not named:
        raise lacks([column.name for column in encoder.columns], name, folder, "field")
    tables = [schema.owners[number] for number in named]
    owner = next((n for n in tables if views[n].role in ("category", "bag")), None)
    if owner is None:
        view = views[tables[0]]
        raise UserError(
            f"{quoted(name)} has the role {view.role}, and only a category or a bag has a vector"
            f" for each value. If it holds codes, train with data.columns.{view.name}=category."
        )
    if views[owner].hash_size:
        raise UserError(
            f"{quoted(name)} is hashed, so {folder} holds none of its values. Train without"
            f" data.hash.{views[owner].name}, or embed rows."
        )
    if not encoder.vocabularies[owner].known:
        raise UserError(f"{folder} knows no value of {quoted(name)}. Lower data.min_count.")
    return owner


def typed_values(column: Column, vocabulary: Vocabulary) -> Iterator[pa.Array]:
    """Yield the values in blocks, in the first type in which all of them keep their spelling."""
    aliases = [*filter(None, [column.stored_type]), *_TYPES_OF_TEXT]
    kinds = (kind for kind in map(pa.type_for_alias, aliases) if _suits(kind, vocabulary))
    kind = next(kinds, pa.string())
    return (values.cast(kind) for values, _ in vocabulary.blocks())


def _suits(kind: pa.DataType, vocabulary: Vocabulary) -> bool:
    with suppress(pa.ArrowException):
        return all(texts_of(values.cast(kind)).equals(values) for values, _ in vocabulary.blocks())
    return False
