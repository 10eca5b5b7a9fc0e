"""A source row's place in the prepared folder follows from its number alone.

So a rank splits and shuffles its rows without seeing any other rank's, and nothing is sorted.
"""

import hashlib
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from prectr.pipeline.data.prepare.passes import Numbers as Numbers
from prectr.pipeline.data.prepare.passes import Range
from prectr.pipeline.data.splitting import SPLITS as SPLITS
from prectr.pipeline.errors import UserError

TRAIN, UNLABELLED, LEFT_OUT = 0, 3, 4
"""A row that is left out is in no split, and has the place -1."""
_ROUNDS = 8
_CACHED_ROWS = 1 << 15
"""So many numbers stay in the processor's cache through all rounds."""


def permute(numbers: Numbers, size: int, seed: int) -> Numbers:
    """Apply a seeded bijection of range(size): a Feistel network, repeated until it is in range."""
    half = np.uint64(max(2, math.ceil((size - 1).bit_length() / 2)))
    mask = (np.uint64(1) << half) - np.uint64(1)
    keys = np.frombuffer(hashlib.blake2b(str(seed).encode()).digest(), "<u8")[:_ROUNDS]

    def shuffle(block: NDArray[np.uint64]) -> NDArray[np.uint64]:
        left, right = block >> half, block & mask
        for key in keys:
            mixed = right + key
            mixed *= np.uint64(0x9E3779B97F4A7C15)
            mixed ^= mixed >> np.uint64(32)
            mixed *= np.uint64(0xBF58476D1CE4E5B9)
            mixed >>= np.uint64(64) - half
            left ^= mixed
            left, right = right, left
        return np.asarray(left << half | right)

    result, waiting = numbers.astype(np.uint64), np.arange(len(numbers))
    while len(waiting):
        for block in np.array_split(waiting, math.ceil(len(waiting) / _CACHED_ROWS)):
            result[block] = shuffle(result[block])
        waiting = waiting[result[waiting] >= size]
    return result.astype(np.int64)


def moved(numbers: Numbers, moves: tuple[Numbers, Numbers] | None) -> Numbers:
    """Replace each of the first, sorted, numbers of `moves` by the second at its position."""
    if moves is None:
        return numbers
    (old, new), result = moves, numbers.copy()
    is_moved = np.isin(numbers, old)
    result[is_moved] = new[old.searchsorted(numbers[is_moved])]
    return result


class Layout(NamedTuple):
    """All splits lie in one sequence of places. Each starts at a multiple of a part's rows."""

    sources: Mapping[str, int]
    """Each split has this many rows before any random cut."""
    places: Mapping[str, Range]
    cut: Sequence[str]
    """The splits that have no files, and take the first of the shuffled training rows."""
    seed: int
    shuffled: Sequence[str] = ()
    """The splits that a refit learns, which are shuffled as the training rows are."""
    moves: tuple[Numbers, Numbers] | None = None
    """A stratified split moves the shuffled rows at the first, sorted, numbers to the second."""

    def among_first(self, places: Numbers, count: float = math.inf) -> NDArray[np.bool_]:
        """Say which places are among the first `count` training or unlabelled rows."""
        among = np.zeros(len(places), np.bool_)
        for split in filter(None, map(self.places.get, ("train", "unlabelled"))):
            among |= (places >= split.start) & (places < min(split.stop, split.start + count))
        return among

    def splits(self, places: Numbers) -> NDArray[np.int8]:
        """Return the split of each place, as an index into SPLITS."""
        codes = np.full(len(places), LEFT_OUT, np.int8)
        for split, span in self.places.items():
            codes[(places >= span.start) & (places < span.stop)] = SPLITS.index(split)
        return codes

    def place(self, source: str, within: Numbers) -> Numbers:
        """Return the places of rows, from their numbers among the rows of their source."""
        if source != "train":
            if source in ("unlabelled", *self.shuffled):
                within = permute(within, self.sources[source], self.seed)
            return within + self.places[source].start
        shuffled = moved(permute(within, self.sources[source], self.seed), self.moves)
        targets = [self.places[split] for split in (*self.cut, "train")]
        starts = np.cumsum([0, *map(len, targets[:-1])])
        shifts = np.array([target.start for target in targets]) - starts
        placed: Numbers = shuffled + shifts[starts.searchsorted(shuffled, "right") - 1]
        return placed


def lay_out(
    sources: Mapping[str, int], shares: Sequence[int] | None, seed: int, part_rows: int, path: str
) -> Layout:
    """Size and place the splits. Without `shares`, nothing is cut from the training files.

    An error names `path`, the first of those files.
    """
    sizes, cut = dict(sources), []
    if shares and "train" in sizes:
        cut = [split for split in ("valid", "test") if split not in sizes]
        parts = [shares[SPLITS.index(split)] for split in cut]
        unit = sizes["train"] // (shares[0] + sum(parts))
        if cut and not unit:
            ratio = ":".join(map(str, shares))
            raise UserError(
                f"{path}: {sizes['train']} rows are too few to split {ratio}."
                " Give more rows, or --valid and --test."
            )
        sizes |= {split: part * unit for split, part in zip(cut, parts, strict=True)}
        sizes["train"] -= sum(parts) * unit
    places, start = {}, 0
    for split in filter(sizes.__contains__, SPLITS):
        places[split] = range(start, start + sizes[split])
        start += math.ceil(sizes[split] / part_rows) * part_rows
    return Layout(sources, places, cut, seed)
