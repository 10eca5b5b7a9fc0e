"""Deleting many files, on all ranks. On S3 each takes several requests, and one rank takes long."""

from collections.abc import Iterable, Sequence
from functools import partial

from prectr.pipeline.distributed.group import RankGroup
from prectr.pipeline.io import storage
from prectr.pipeline.io.record import RECORD
from prectr.pipeline.io.threads import threads_for


def remove_each(files: Sequence[str], group: RankGroup) -> None:
    """Share the work of deleting those of the files that prectr wrote."""
    group.map_sharded(storage.remove, files, threads_for(files))


def remove_all(paths: Iterable[str], group: RankGroup) -> None:
    """Do as `storage.remove` with each path in turn. Every rank must give the same paths."""

    def listed(path: str) -> list[str]:
        files = storage.files_under(path)
        return [file for file in files if not file.startswith(storage.join(path, RECORD, ""))]

    for path in paths:
        remove_each(group.on_rank0(partial(listed, path)), group)
        if not storage.is_remote(path):  # Drafts and their folders may be left.
            group.on_rank0(partial(storage.remove, path))
