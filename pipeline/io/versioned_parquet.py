"""Parquet files whose metadata holds the version of their format."""

from collections.abc import Iterator
from contextlib import contextmanager

import pyarrow as pa
import pyarrow.parquet as pq

from prectr.pipeline.errors import Damaged
from prectr.pipeline.io import storage
from prectr.pipeline.migrations.manifests import check_version


def stamps(version: int, **others: object) -> dict[str, str]:
    """Return the metadata with which to write a file."""
    return {key: str(value) for key, value in {"format_version": version, **others}.items()}


@contextmanager
def opened(
    path: str, version: int, fault: str = "is damaged, or was not written by prectr."
) -> Iterator[pq.ParquetFile]:
    """Open a file of at most this version. A failure to read it in the block is the `fault`."""
    try:
        with (
            storage.open_binary(path) as source,
            pq.ParquetFile(source, page_checksum_verification=True) as file,
        ):
            check_version(path, int((file.schema_arrow.metadata or {})[b"format_version"]), version)
            yield file
    except (pa.ArrowException, OSError, KeyError, ValueError) as error:
        raise Damaged(f"{path} {fault}") from error
