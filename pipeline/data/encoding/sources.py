"""Encoding a model's columns once more, by the rules and the vocabulary of each of its sources.

A source that has the model's own vocabulary has no encoder, and reads the model's ids.
"""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from prectr.modules.schema import Schema
from prectr.pipeline.data.encoding.absent import present
from prectr.pipeline.data.encoding.columns import Column
from prectr.pipeline.data.encoding.encoder import Encoder, load_columns, load_schema
from prectr.pipeline.data.encoding.vectors import VectorColumn
from prectr.pipeline.data.values.cells import same_name
from prectr.pipeline.io import storage

T = TypeVar("T")

SOURCES = "sources"
_LISTS = ("bag", "sequence", "vector")


def source_folder(parent: str, number: int) -> str:
    """Return where a run, an export or a prepared folder keeps what it has of one source."""
    return storage.join(parent, SOURCES, str(number))


def encoded_sources(parent: str) -> dict[int, str]:
    """Return the folders of the sources that have an encoder, by their numbers."""
    numbers = sorted(
        map(int, filter(str.isdecimal, storage.names_in(storage.join(parent, SOURCES))))
    )
    return {n: folder for n in numbers if Encoder.is_in(folder := source_folder(parent, n))}


def _can_read(source: Column, own: Column | None) -> bool:
    if own is None or source.is_absent:
        return False
    if source.is_derived or own.is_derived:
        return source.role == own.role
    if isinstance(source, VectorColumn) or isinstance(own, VectorColumn):
        return len(getattr(source, "means", ())) == len(getattr(own, "means", ()))
    return source.role in _LISTS or own.role not in _LISTS


def _marked(columns: Sequence[Column], own: Sequence[Column]) -> list[Column]:
    # A column that an update adds must change no score, so it stays absent for the source.
    named = {same_name(column.name): column for column in present(own) if not column.is_added}
    return [
        column.model_copy(
            update={"is_absent": not _can_read(column, named.get(same_name(column.name)))}
        )
        for column in columns
    ]


def _with_marks(schema: Schema, columns: Sequence[Column]) -> Schema:
    marks = (column.is_absent for column in columns for _ in column.field_names)
    fields = (replace(f, is_absent=mark) for f, mark in zip(schema.fields, marks, strict=True))
    return replace(schema, fields=tuple(fields))


def beside(source: Encoder, own: Sequence[Column]) -> Encoder:
    """Return a source's encoder, in which a column is absent unless the model has one like it."""
    marked = copy.copy(source)
    marked.columns = _marked(source.columns, own)
    marked.schema = _with_marks(source.schema, marked.columns)
    return marked


def schema_for_scoring(parent: str) -> Schema:
    """Read a model's schema with those of its sources, without their values."""
    sources = {
        number: _with_marks(
            load_schema(folder), _marked(load_columns(folder), load_columns(parent))
        )
        for number, folder in encoded_sources(parent).items()
    }
    return replace(load_schema(parent), sources=sources)


def with_sources(encoder: Encoder, sources: Mapping[int, Encoder]) -> Encoder:
    encoder.sources = {n: beside(source, encoder.columns) for n, source in sources.items()}
    schemas = {number: source.schema for number, source in encoder.sources.items()}
    encoder.schema = replace(encoder.schema, sources=schemas)
    return encoder


def load_for_scoring(parent: str) -> Encoder:
    sources = {number: Encoder.load(folder) for number, folder in encoded_sources(parent).items()}
    return with_sources(Encoder.load(parent), sources)


def places_of(source: Encoder, names: Sequence[str]) -> list[int]:
    """Return where each column that a source reads stands among some of the model's."""
    places = {same_name(name): place for place, name in enumerate(names)}
    return [places[same_name(name)] for name in source.names if same_name(name) in places]


def own_fields(parent: str, number: int) -> list[int]:
    """Return for each of a source's fields the model's that stands for it, or -1 if none does."""
    columns, fields = load_columns(parent), {}
    named = [(column, name) for column in columns for name in column.field_names]
    for field, (column, name) in enumerate(named):
        if not column.is_absent:
            fields[same_name(name)] = field
            fields.setdefault(same_name(column.name), field)
    return [
        fields.get(same_name(name), fields.get(same_name(column.name), -1))
        for column in load_columns(source_folder(parent, number))
        for name in column.field_names
    ]


def unshared_fields(parent: str) -> list[int]:
    """Return the model's fields whose columns no source reads."""
    own, folders = load_columns(parent), encoded_sources(parent).values()
    read = {same_name(c.name) for at in folders for c in present(_marked(load_columns(at), own))}
    wholes = (column for column in own for _ in column.field_names)
    return [n for n, column in enumerate(wholes) if read and same_name(column.name) not in read]
