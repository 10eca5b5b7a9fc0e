"""Noting each finished pass of preparing in the scratch folder, so that a later attempt skips it.

A pass must never change a file that an earlier one wrote and that it reads itself, since it may be
cut short and run again. Notes are JSON, as loading a pickle would run whatever the folder holds.
"""

import hashlib
import json
import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Annotated, Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, PlainValidator, TypeAdapter

from prectr.pipeline.data import scratch
from prectr.pipeline.distributed.group import RankGroup
from prectr.pipeline.distributed.removal import remove_all
from prectr.pipeline.errors import Damaged, Interruption, StorageError, UserError
from prectr.pipeline.io import storage
from prectr.pipeline.io.record import Record, numbered, record_of, recording

logger = logging.getLogger(__name__)

T = TypeVar("T")

Range = Annotated[range, PlainValidator(lambda ends: range(*ends))]
Numbers = Annotated[NDArray[np.int64], PlainValidator(lambda items: np.array(items, np.int64))]
"""A note can hold these types, beside those that pydantic knows."""

_SCRATCH, _PURPOSE = ".scratch", "purpose"
_SYNC_AFTER_SECONDS = 60
"""Work that took longer is put on the disk before it is noted, in case its host loses power."""


@dataclass(frozen=True)
class Passes:
    """Every rank makes the same calls."""

    folder: str
    """The scratch folder, which all ranks see."""
    group: RankGroup
    keeps_notes: bool = False
    is_resumed: bool = False
    _noted: list[str] = field(default_factory=list)
    _start: float = field(default_factory=time.monotonic)

    def path(self, name: str) -> str:
        return storage.join(self.folder, name)

    def once(
        self, name: str, kind: Any, work: Callable[[], T], holds: Callable[[T], bool] | None = None
    ) -> T:
        """Return the result of a pass, which is of the type `kind`, or of an earlier attempt's.

        Rank 0 asks whether that still `holds`, if the pass writes outside the scratch folder.
        """
        group, path = self.group, self.path(f"{name}.json")
        if self.is_resumed:
            for result in group.on_rank0(lambda: _load(path, kind, holds)):
                logger.info(f"prepare: keeping the finished pass {name}")
                self._noted.append(name)
                return result
        result = work()
        if self.keeps_notes:
            group.on_rank0(self._sync, per_host=True)
            group.on_rank0(lambda: storage.write_text(path, json.dumps(result, default=_plain)))
            self._noted.append(name)
        return result

    def discard(self, *names: str) -> None:
        """Make room by deleting folders that only finished passes read."""
        remove_all(map(self.path, names), self.group)

    def _sync(self) -> None:
        if time.monotonic() - self._start > _SYNC_AFTER_SECONDS and os.path.isdir(self.folder):
            os.sync()


@contextmanager
def passes_for(
    folder: str, request: object, group: RankGroup, may_be_private: bool
) -> Iterator[Passes]:
    """Yield the passes that prepare a locked folder. The `request` is all that they depend on.

    They outlast a failure, unless the request itself is at fault. Where no earlier attempt left
    any, a scratch folder that `may_be_private` is a temporary one, which nothing outlasts.
    """
    purpose = hashlib.sha256(json.dumps([folder, request], default=_plain).encode()).hexdigest()
    place, is_resumed = _find(folder, purpose, group)
    if may_be_private and not is_resumed:
        with scratch.private_scratch() as place:
            yield Passes(place, group)
        return
    # Without a record, the folder is itself a temporary one.
    passes = Passes(place, group, record_of(folder) is not None, is_resumed)

    def begin() -> None:
        Record(place).begin()
        storage.write_text(passes.path(_PURPOSE), purpose)

    try:
        with recording(place):
            if not is_resumed:
                group.on_rank0(begin)
            yield passes
    except Interruption:
        raise
    except UserError as error:
        is_worth_keeping = isinstance(error, StorageError) and (is_resumed or passes._noted)
        # A rank that failed alone hands its error to the others, and cannot clear with them.
        if all(isinstance(e, UserError) for e in group.all_gather(error)) and not is_worth_keeping:
            _clear(place, group)
        raise
    _clear(place, group)


def clear_passes(folder: str, group: RankGroup) -> None:
    """Delete what a kill left of the passes, after the folder had been finished."""
    _find(folder, None, group)


def _find(folder: str, purpose: str | None, group: RankGroup) -> tuple[str, bool]:
    """Return the scratch folder, and whether it holds passes for this purpose.

    Those for any other are deleted. If the user has something of its name, a number is added.
    """

    def look(place: str) -> tuple[bool, bool]:
        is_taken = storage.is_taken(place)
        return is_taken, bool(is_taken and purpose and _text(place, _PURPOSE) == purpose)

    for place in numbered(storage.join(folder, _SCRATCH)):
        is_taken, serves = group.on_rank0(lambda: look(place))  # noqa: B023
        if is_taken and not serves:
            _clear(place, group)
            is_taken = group.on_rank0(lambda: storage.is_taken(place))  # noqa: B023
        if serves or not is_taken:
            break
    return place, serves


def _text(place: str, name: str) -> str | None:
    with suppress(Damaged):
        if Record(place).owns(path := storage.join(place, name)):
            return storage.read_text(path)
    return None


def _clear(place: str, group: RankGroup) -> None:
    """Delete prectr's files in a scratch folder. A failure would hide why the work ended."""
    with suppress(UserError), recording(place):
        if group.on_rank0(lambda: scratch.is_scratch(place)):
            # The purpose goes first, so that no attempt takes up a part of the files.
            remove_all([storage.join(place, _PURPOSE), place], group)
            group.on_rank0(Record(place).erase)


def _load(path: str, kind: Any, holds: Callable[[T], bool] | None) -> list[T]:
    with suppress(Damaged, ValueError):
        if storage.is_ours(path):
            result = TypeAdapter(kind).validate_python(json.loads(storage.read_text(path)))
            return [result] if holds is None or holds(result) else []
    return []


def _plain(value: Any) -> Any:
    if isinstance(value, BaseModel):
        return value.model_dump()
    if isinstance(value, range):
        return value.start, value.stop
    return sorted(value) if isinstance(value, frozenset | set) else value.tolist()
