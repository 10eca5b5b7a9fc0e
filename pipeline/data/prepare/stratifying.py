"""A stratified split mends a random one that left a split without rows of the rare class.

Only the rare rows move, each by trading places with another row. The splits keep their sizes, and
a random split that has both classes everywhere stays as it is.
"""

import logging
from collections.abc import Sequence

import numpy as np

from prectr.pipeline.data.prepare.splitting import TRAIN, Layout, Numbers, permute
from prectr.pipeline.data.prepare.staging import Piece
from prectr.pipeline.distributed.group import RankGroup

logger = logging.getLogger(__name__)

_RARE_UP_TO = 1000
"""The chance that a tenth of the rows holds none of so many is below 1e-45."""


def stratified(layout: Layout, pieces: Sequence[Piece], group: RankGroup) -> Layout:
    """Return a layout in which every split has both classes, if the rows allow one."""
    if not layout.cut:
        return layout
    pieces = [piece for piece in pieces if piece.split == "train"]
    rows, positives = layout.sources["train"], sum(piece.positives for piece in pieces)
    count, label = min((positives, 1), (rows - positives, 0))
    names = (*layout.cut, "train")
    sizes = np.array([len(layout.places[name]) for name in names])
    if not len(names) <= count <= _RARE_UP_TO or sizes.min() < 2:
        return layout

    def rare_rows(piece: Piece) -> Numbers:
        labels = piece.read()["label"].drop_null().to_numpy()
        return np.flatnonzero(labels == label) + piece.starts[TRAIN]

    holding = [piece for piece in pieces if piece.positives != (0 if label else piece.sizes[TRAIN])]
    rare = np.sort(permute(np.hstack(group.map_sharded(rare_rows, holding)), rows, layout.seed))
    starts = sizes.cumsum() - sizes
    drawn = np.diff(rare.searchsorted([*starts, rows]))
    if ((drawn > 0) & (drawn < sizes)).all():
        return layout
    quotas = np.clip(np.rint(count * sizes / rows).astype(np.int64), 1, sizes - 1)
    quotas[-1] = count - quotas[:-1].sum()
    targets = np.hstack(
        [
            start + permute(np.arange(quota), int(size), layout.seed)
            for start, size, quota in zip(starts, sizes, quotas, strict=True)
        ]
    )
    shares = ", ".join(f"{quota:,} in {name}" for name, quota in zip(names, quotas, strict=True))
    logger.warning(
        f"Only {count:,} rows have the label {label}, so the split is stratified: {shares}. Metrics"
        " that rest on so few rows are noisy."
    )
    old = np.hstack([rare, np.setdiff1d(targets, rare)])
    new = np.hstack([targets, np.setdiff1d(rare, targets)])
    order = old.argsort()
    return layout._replace(moves=(old[order], new[order]))
