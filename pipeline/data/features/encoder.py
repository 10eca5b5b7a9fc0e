"""The encoder turns raw cells into ids, for both training and prediction."""

import hashlib
import json
import shutil
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import ClassVar

import pyarrow as pa
import pyarrow.parquet as pq

from prectr.modules.schema import Field, Schema
from prectr.pipeline.data.features.columns import Column
from prectr.pipeline.data.features.tokens import Tokens
from prectr.pipeline.data.features.vocabulary import (
    Vocabulary,
    read_vocabularies,
    write_vocabularies,
)
from prectr.pipeline.errors import UserError
from prectr.pipeline.io import storage
from prectr.pipeline.io.manifest import Manifest

_FOLDER = "encoder"
_VOCABULARY = "vocabulary.parquet"


class _Manifest(Manifest):
    FILE: ClassVar[str] = "encoder.json"
    fingerprint: str
    columns: list[Column]
    layouts: list[list[str]]
    sizes: list[int]
    rows: int
    """This is the number of training rows."""


def owners(columns: Sequence[Column]) -> list[Column]:
    """Return each field's column."""
    return [column for column in columns for _ in column.field_names]


def _schema(
    columns: Sequence[Column], vocabularies: Sequence[Vocabulary], fingerprint: str, rows: int
) -> Schema:
    names = [name for column in columns for name in column.field_names]
    fields = (
        Field(name, vocabulary.counts, column.role == "bag")
        for name, column, vocabulary in zip(names, owners(columns), vocabularies, strict=True)
    )
    return Schema(tuple(fields), fingerprint, rows)


class Encoder:
    def __init__(
        self,
        columns: Sequence[Column],
        vocabularies: Sequence[Vocabulary],
        layouts: Sequence[Sequence[str]],
        rows: int,
    ) -> None:
        self.columns = list(columns)
        self.vocabularies = list(vocabularies)
        self.layouts = [list(layout) for layout in layouts]
        self.rows = rows

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.columns]

    @cached_property
    def schema(self) -> Schema:
        # Defaults are left out, so that a new option does not change stored fingerprints.
        rules = [column.model_dump(exclude_defaults=True) for column in self.columns]
        digest = hashlib.sha256(json.dumps(rules, sort_keys=True).encode())
        for vocabulary in self.vocabularies:
            digest.update(vocabulary.digest())
        return _schema(self.columns, self.vocabularies, digest.hexdigest()[:32], self.rows)

    def encode(
        self, cells: Sequence[pa.DictionaryArray], tokens: Iterable[Tokens]
    ) -> list[pa.Array]:
        """Return each field's ids, from the cells and the tokens of their distinct values."""
        fields = (
            (field, column)
            for column, (_, fields) in zip(cells, tokens, strict=True)
            for field in fields
        )
        return [
            vocabulary.encode(field).take(column.indices)
            for vocabulary, (field, column) in zip(self.vocabularies, fields, strict=True)
        ]

    def save(self, parent: str) -> None:
        folder = storage.join(parent, _FOLDER)
        with storage.writing(storage.join(folder, _VOCABULARY)) as draft:
            write_vocabularies(draft, self.vocabularies, self.schema.fingerprint)
        _Manifest(
            fingerprint=self.schema.fingerprint,
            columns=self.columns,
            layouts=self.layouts,
            sizes=self.schema.sizes,
            rows=self.rows,
        ).save(folder)

    @staticmethod
    def copy(source: str, target: str) -> None:
        """Copy a stored encoder from one parent folder to another."""
        for name in (_VOCABULARY, _Manifest.FILE):
            with storage.writing(storage.join(target, _FOLDER, name)) as draft:
                shutil.copyfile(storage.local(storage.join(source, _FOLDER, name)), draft)

    @classmethod
    def load(cls, parent: str) -> "Encoder":
        manifest, vocabularies = _read(parent, values=True)
        encoder = cls(manifest.columns, vocabularies, manifest.layouts, manifest.rows)
        if encoder.schema.fingerprint != manifest.fingerprint:
            raise _mismatch(parent)
        return encoder


def load_schema(parent: str) -> Schema:
    """Read the schema without the values, whose text can outweigh a rank's share of the tables."""
    manifest, vocabularies = _read(parent, values=False)
    return _schema(manifest.columns, vocabularies, manifest.fingerprint, manifest.rows)


def _mismatch(parent: str) -> UserError:
    path = storage.join(parent, _FOLDER, _VOCABULARY)
    return UserError(f"{path} is damaged, or belongs to other data.")


def _read(parent: str, values: bool) -> tuple[_Manifest, list[Vocabulary]]:
    manifest = _Manifest.load(storage.join(parent, _FOLDER))
    path = storage.local(storage.join(parent, _FOLDER, _VOCABULARY))
    try:
        if (pq.read_schema(path).metadata or {}).get(
            b"fingerprint"
        ) == manifest.fingerprint.encode():
            return manifest, read_vocabularies(path, manifest.sizes, values)
    except (pa.ArrowException, OSError) as error:
        raise _mismatch(parent) from error
    raise _mismatch(parent)
