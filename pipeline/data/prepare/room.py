"""The room that preparing needs in a host's temporary folder. Rows lie beside the output."""

import os
import shutil
import tempfile

from prectr.pipeline.distributed.group import RankGroup
from prectr.pipeline.errors import StorageError, in_units
from prectr.pipeline.io import storage

_DATABASE_BYTES = 2 * 10**9
"""The database spills only what exceeds its memory, which is at least this."""
_SPILLED_BYTES = 48
"""Choosing a vocabulary takes this much for each distinct value, and its text twice."""


def temporary_bytes(
    values: int, value_bytes: float = 16, download: int = 0, ranks_on_host: int = 1
) -> int:
    """Estimate the room that a host needs to choose vocabularies from so many distinct values.

    Those include the values that are too rare to become features. Before that, each rank holds one
    raw file from S3 at a time, of `download` bytes.
    """
    spilled = int(values * (_SPILLED_BYTES + 2 * value_bytes)) - _DATABASE_BYTES
    return max(spilled, download * ranks_on_host)


def check_room(needed: int, purpose: str, group: RankGroup) -> None:
    """Refuse a host whose ranks need more than it has. Each rank gives its own need."""
    host, folder = group.hosts[group.rank], tempfile.gettempdir()
    needs = zip(group.hosts, group.all_gather(needed), strict=True)
    total = sum(need for of, need in needs if of == host)

    def check() -> None:
        if total > (free := shutil.disk_usage(folder).free):
            raise StorageError(
                f"{folder}{f' on {host}' * (group.size > 1)} has {in_units(free)} free, and"
                f" {purpose} needs about {in_units(total)}. Make room or set TMPDIR, and run"
                " the same command again."
            )

    group.on_all_ranks(check)


def size_of(path: str) -> int:
    """Return a raw file's bytes, or 0 if only a program's own iopath handler could tell."""
    if storage.is_s3(path):
        return int((storage.S3.head(path) or {}).get("ContentLength", 0))
    return 0 if storage.is_remote(path) else os.path.getsize(path)
