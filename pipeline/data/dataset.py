"""A prepared folder holds ids in Parquet, beside the encoder that made them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray
from pydantic import BaseModel

from prectr.modules.schema import Schema
from prectr.pipeline.data.features.encoder import load_schema
from prectr.pipeline.data.features.vocabulary import flat
from prectr.pipeline.errors import UserError
from prectr.pipeline.io import storage
from prectr.pipeline.io.manifest import Manifest

GROUP_ROWS = 16_384
"""A row group is what a rank reads, and what an epoch shuffles."""
GROUPS_PER_PART = 16


class RowGroup(NamedTuple):
    file: str
    number: int
    rows: int


class Split(BaseModel):
    parts: dict[str, list[int]]
    """These are the sizes of each file's row groups."""
    positives: int

    @property
    def rows(self) -> int:
        return sum(map(sum, self.parts.values()))

    @classmethod
    def joined(cls, splits: Iterable["Split"]) -> "Split":
        whole = cls(parts={}, positives=0)
        for split in splits:
            whole.parts |= split.parts
            whole.positives += split.positives
        return whole


class Prepared(Manifest):
    FILE: ClassVar[str] = "prepared.json"
    VERSION: ClassVar[int] = 2
    fingerprint: str
    labelled: bool
    splits: dict[str, Split]
    request: dict[str, Any]
    """These are the digests and settings that the folder was made from."""


def stored_columns(schema: Schema) -> pa.Schema:
    types = {
        key: pa.large_list(pa.int32()) if field.is_jagged else pa.int32()
        for key, field in zip(schema.keys, schema.fields, strict=True)
    }
    if schema.dense_width:
        types["dense"] = pa.list_(pa.float32(), schema.dense_width)
    types |= {"label": pa.int8(), "row": pa.int64()}
    return pa.schema(types, metadata={"fingerprint": schema.fingerprint})


def write_part(folder: str, split: str, number: int, rows: pa.RecordBatch) -> Split:
    """Write one file of a split. The rows must have the `stored_columns`."""
    file = f"{split}/part-{number:05d}.parquet"
    groups = [rows.slice(start, GROUP_ROWS) for start in range(0, len(rows), GROUP_ROWS)]
    with (
        storage.writing(storage.join(folder, file)) as draft,
        pq.ParquetWriter(
            draft,
            rows.schema,
            use_dictionary=False,
            write_statistics=False,
            compression="zstd",
            column_encoding="BYTE_STREAM_SPLIT",
        ) as writer,
    ):
        for group in groups:
            writer.write_batch(group)
    positives = int(rows["label"].fill_null(0).to_numpy().sum())
    return Split(parts={file: list(map(len, groups))}, positives=positives)


def write_rows(
    folder: str, schema: Schema, ids: Iterable[pa.Array], labels: pa.Array, number: int = 0
) -> Split:
    """Write ids that come from no file, as a part of the training split."""
    columns = [*ids, labels, pa.array(np.arange(len(labels)))]
    return write_part(
        folder, "train", number, pa.record_batch(columns, schema=stored_columns(schema))
    )


@dataclass(frozen=True)
class Dataset:
    """A dataset is some row groups of a prepared folder."""

    folder: str
    schema: Schema
    groups: tuple[RowGroup, ...]

    @classmethod
    def of(cls, folder: str, schema: Schema, split: Split) -> "Dataset":
        groups = (
            RowGroup(file, number, rows)
            for file, sizes in split.parts.items()
            for number, rows in enumerate(sizes)
        )
        return cls(folder, schema, tuple(groups))

    @cached_property
    def sizes(self) -> NDArray[np.int64]:
        return np.array([group.rows for group in self.groups])

    def __len__(self) -> int:
        return int(self.sizes.sum())

    def __add__(self, other: "Dataset") -> "Dataset":
        return Dataset(self.folder, self.schema, self.groups + other.groups)

    def share(self, fraction: float) -> "Dataset":
        """Return the first rows, which are a random sample as training rows are stored shuffled."""
        wanted, kept = max(1, round(len(self) * fraction)), []
        for group in self.groups:
            if wanted > 0:
                kept.append(group._replace(rows=min(group.rows, wanted)))
            wanted -= group.rows
        return Dataset(self.folder, self.schema, tuple(kept))

    def read(self, group: RowGroup) -> pa.RecordBatch:
        """Return each field's ids, any floats, and then the label, which is 0 where there is
        none."""
        path = storage.join(self.folder, group.file)
        names = stored_columns(self.schema).names[:-1]
        try:
            with (
                storage.open_binary(path) as source,
                pq.ParquetFile(source, pre_buffer=True) as file,
            ):
                stamp = (file.schema_arrow.metadata or {}).get(b"fingerprint", b"").decode()
                if stamp != self.schema.fingerprint:
                    raise UserError(f"{path} was encoded with another vocabulary.")
                table = file.read_row_group(group.number, names, use_threads=False)[: group.rows]
        except (pa.ArrowException, OSError) as error:
            raise UserError(f"{path} is damaged. Prepare the data again.") from error
        *ids, labels = (column.combine_chunks() for column in table.columns)
        for column, size in zip(ids, self.schema.sizes, strict=False):
            # A fused kernel would read row 0 for an id out of range, and say nothing.
            values = flat(column).to_numpy()
            if values.min() < 0 or values.max() >= size:
                raise UserError(
                    f"{path} holds an id outside its vocabulary. Prepare the data again."
                )
        return pa.record_batch([*ids, labels.fill_null(0)], names=names)

    def labels(self) -> Iterator[NDArray[np.int8]]:
        return (self.read(group)["label"].to_numpy() for group in self.groups)


def open_splits(folder: str) -> dict[str, Dataset]:
    prepared, schema = Prepared.load(folder), load_schema(folder)
    return {name: Dataset.of(folder, schema, split) for name, split in prepared.splits.items()}
