"""The record of the rows that a model has learnt, by which they are known in any later file.

It holds a key of each row's inputs, in the order of the files. Past `MAX_ROWS`, it keeps only the
keys below a limit. Those are a sample that every file draws alike, and the record stays bounded.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from prectr.pipeline.data.splitting import SPLITS
from prectr.pipeline.io import storage
from prectr.pipeline.io.versioned_parquet import opened, stamps

Keys = NDArray[np.uint64]
Codes = NDArray[np.int8]

FILE = "rows.parquet"
VERSION = 1
MAX_ROWS = 1 << 21
ALL_KEYS = 2**64 - 1
NEW, HELD_OUT, COUNTED, LEARNT = range(4)
"""A model has never met a row, has only held it out, has counted its values, or has learnt it."""
_DROPPED_BITS = np.uint64(16)
"""The other 48 bits of a key take a new row for one of a billion with a chance of 4 in 10**6."""
_LONGEST_RUN, _LONGEST_RUN_OF_LABELS = 128, 8192
_BY_CHANCE = 1e-8
"""A new run of rows equals one on record with at most this chance."""


def mixed(keys: Keys) -> Keys:
    """Scramble keys one to one, by the finaliser of SplitMix64. It takes 0 to 0."""
    keys = (keys ^ (keys >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    keys = (keys ^ (keys >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return keys ^ (keys >> np.uint64(31))


def _shortened(keys: Keys) -> Keys:
    return keys >> _DROPPED_BITS << _DROPPED_BITS


def _as_keys(labels: Codes) -> Keys:
    return labels.astype(np.uint64) << _DROPPED_BITS


def limit_for(rows: int, most: int) -> int:
    """Return the limit below which the keys of about `most` of so many rows lie."""
    return ALL_KEYS * min(most, rows) // max(rows, 1)


def runs_of(keys: Keys, length: int) -> Keys:
    """Return a key for each run of so many neighbours. The length is a power of 2."""
    for step in (1 << power for power in range(length.bit_length() - 1)):
        keys = mixed(keys[:-step]) + keys[step:]
    return keys


def found_in(ordered: Keys, keys: Keys) -> NDArray[np.bool_]:
    if not len(ordered):
        return np.zeros(len(keys), np.bool_)
    found: NDArray[np.bool_] = ordered[ordered.searchsorted(keys) % len(ordered)] == keys
    return found


@dataclass(frozen=True, eq=False)
class RowRecord:
    keys: Keys
    labels: Codes
    """Each row's first label, or -1 if it has none or was learnt for another."""
    states: Codes
    """What a model has done with each row. A prepared folder has each row's split here."""
    limit: int = ALL_KEYS
    least_chance: float = 0.0
    """The least that `chance` can be, where copies hid it."""
    longest_run: int = _LONGEST_RUN

    def __post_init__(self) -> None:
        object.__setattr__(self, "keys", _shortened(self.keys))

    @classmethod
    def joined(cls, records: Iterable[Self]) -> Self:
        """Put records in turn, and thin them to `MAX_ROWS`."""
        parts = list(records)
        limit = min(part.limit for part in parts)
        keys, labels, states = (
            np.concatenate([getattr(part, name)[part.keys <= limit] for part in parts])
            for name in ("keys", "labels", "states")
        )
        whole = cls(keys, labels, states, limit, max(part.least_chance for part in parts))
        if len(keys) <= MAX_ROWS:
            return whole
        limit = int(np.partition(keys, MAX_ROWS)[MAX_ROWS]) - 1
        return replace(whole.where(keys <= limit), limit=limit)

    def where(self, chosen: NDArray[np.bool_]) -> Self:
        keys, labels, states = self.keys[chosen], self.labels[chosen], self.states[chosen]
        return replace(self, keys=keys, labels=labels, states=states)

    def after_training(self, refitted: Sequence[str], learns: Sequence[str] = SPLITS) -> Self:
        """Turn a prepared folder's record into that of a model which `learns` some of its splits.

        The vocabulary has counted the training rows, and those to be refitted.
        """
        counted = ("train", *refitted)
        states = [
            (LEARNT if split in learns else COUNTED) if split in counted else HELD_OUT
            for split in SPLITS
        ]
        return replace(self, states=np.array(states, np.int8)[self.states])

    def for_another_label(self) -> Self:
        return replace(self, labels=np.full_like(self.labels, -1))

    def apart_from(self, earlier: Self) -> Self:
        """Keep these new rows' `chance`, which earlier keys of more columns would hide."""
        if not len(self.keys):
            return self
        unlike = (earlier.states_of(self.keys) != LEARNT).mean()
        among_own = replace(self, states=np.full_like(self.states, LEARNT)).chance
        return replace(self, least_chance=float(1 - (1 - among_own) * unlike))

    def states_of(self, keys: Keys) -> Codes:
        """Return the furthest state of any row with each key."""
        keys, states = _shortened(keys), np.full(len(keys), NEW, np.int8)
        for state, ordered in self._by_state.items():
            states[found_in(ordered, keys)] = state
        return states

    def has_labels(self, keys: Keys, labels: Codes) -> NDArray[np.bool_]:
        """Tell for each key whether a row with it has this label, or may have."""
        same, unknown = (
            _shortened(keys) + part.astype(np.uint64) for part in (labels, np.int8(-1))
        )
        return found_in(self._labelled, same) | found_in(self._labelled, unknown) | (labels < 0)

    @cached_property
    def chance(self) -> float:
        """The chance that a new row is alike one of these, as Good and Turing estimate it."""
        of_most = max(self._by_state.values(), key=len)
        counts = np.unique(of_most, return_counts=True)[1]
        twinned = counts[counts > 1].sum() / max(1, len(of_most))
        share = 1 - (1 - twinned) ** (len(self.keys) / max(1, len(of_most)))
        return float(max(share, self.least_chance))

    def places_of(self, keys: Keys) -> NDArray[np.intp]:
        """Return where the record last has each key in a run of the same neighbours, or else -1."""
        places, (length, runs, starts) = np.full(len(keys), -1), self._runs
        if len(runs) and len(keys) >= length:
            wanted = runs_of(_shortened(keys), length)
            last = runs.searchsorted(wanted, "right") - 1
            found = np.flatnonzero(runs[last] == wanted)
            for step in range(length):
                places[found + step] = starts[last[found]] + step
        return places

    def places_of_labels(self, labels: Codes) -> NDArray[np.intp]:
        """Do as `places_of`, for rows that are known by their labels alone."""
        return self._of_labels.places_of(_as_keys(labels))

    @cached_property
    def _of_labels(self) -> Self:
        return replace(self, keys=_as_keys(self.labels), longest_run=_LONGEST_RUN_OF_LABELS)

    @cached_property
    def _runs(self) -> tuple[int, Keys, NDArray[np.intp]]:
        """A length of run that never recurs by chance, and each such run's key and start."""
        length, rows = 8, len(self.keys)
        while length <= min(self.longest_run, rows):
            counts = np.unique(runs_of(self.keys, length // 4), return_counts=True)[1]
            collision = np.square(counts / counts.sum()).sum()
            if collision**4 * rows < _BY_CHANCE:
                runs = runs_of(self.keys, length)
                starts = runs.argsort(stable=True)
                return length, runs[starts], starts
            length *= 2
        return length, self.keys[:0], np.empty(0, np.intp)

    @cached_property
    def _by_state(self) -> dict[int, Keys]:
        return {s: np.sort(self.keys[self.states == s]) for s in (HELD_OUT, COUNTED, LEARNT)}

    @cached_property
    def _labelled(self) -> Keys:
        return np.sort(self.keys + self.labels.astype(np.uint64))

    def save(self, folder: str) -> None:
        metadata = stamps(VERSION, limit=self.limit, chance=self.least_chance)
        columns = {"key": self.keys, "label": self.labels, "state": self.states}
        table = pa.table(columns, metadata=metadata)
        with storage.writing(storage.join(folder, FILE)) as draft:
            pq.write_table(
                table,
                draft,
                use_dictionary=["label", "state"],
                column_encoding={"key": "BYTE_STREAM_SPLIT"},
                compression="zstd",
                write_statistics=False,
                write_page_checksum=True,
            )

    @classmethod
    def load(cls, folder: str) -> Self | None:
        """Read the record of a stage or a prepared folder, if it has one."""
        if not storage.exists(path := storage.join(folder, FILE)):
            return None
        with opened(path, VERSION) as file:
            table, metadata = file.read(), file.schema_arrow.metadata
            keys, labels, states = (table[name].to_numpy() for name in ("key", "label", "state"))
            return cls(keys, labels, states, int(metadata[b"limit"]), float(metadata[b"chance"]))
