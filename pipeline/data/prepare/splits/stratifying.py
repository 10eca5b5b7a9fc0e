"""A stratified split mends a random one that left a split without rows of the rare class.

Only the rare rows move, each by trading places with another row. The splits keep their sizes, and
a random split that has both classes everywhere stays as it is.
"""

import logging
from collections.abc import Sequence

import numpy as np

from prectr.pipeline.data.prepare.pieces import Piece
from prectr.pipeline.data.prepare.splits.layout import TRAIN, Layout, Numbers, moved, permute
from prectr.pipeline.data.targets import label_matrix
from prectr.pipeline.distributed.group import RankGroup
from prectr.pipeline.errors import quoted

logger = logging.getLogger(__name__)

_RARE_UP_TO = 1000
"""The chance that a tenth of the rows holds none of so many is below 1e-45."""


def stratified(
    layout: Layout, pieces: Sequence[Piece], labels: Sequence[str], group: RankGroup
) -> Layout:
    """Return a layout in which every split has both classes of each label, if the rows allow one.

    The rarest label moves last, since a move for one label can take a row from another.
    """
    if not layout.cut:
        return layout
    pieces = [piece for piece in pieces if piece.split == "train"]
    classes = np.sum([piece.classes for piece in pieces], axis=0)
    for number in np.argsort(-classes.min(1), kind="stable").tolist():
        named = f"{quoted(labels[number])} as " if len(labels) > 1 else "the label "
        layout = _stratified_by(number, named, layout, pieces, group)
    return layout


def _stratified_by(
    number: int, named: str, layout: Layout, pieces: Sequence[Piece], group: RankGroup
) -> Layout:
    rows = layout.sources["train"]
    count, label = min((sum(p.classes[number][value] for p in pieces), value) for value in (0, 1))
    names = (*layout.cut, "train")
    sizes = np.array([len(layout.places[name]) for name in names])
    if not len(names) <= count <= _RARE_UP_TO or sizes.min() < 2:
        return layout

    def rare_rows(piece: Piece) -> Numbers:
        labels = label_matrix(piece.targets())[piece.splits() == TRAIN, number]
        return np.flatnonzero(labels == label) + piece.starts[TRAIN]

    holding = [piece for piece in pieces if piece.classes[number][label]]
    shuffled = permute(np.hstack(group.map_sharded(rare_rows, holding)), rows, layout.seed)
    rare = np.sort(moved(shuffled, layout.moves))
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
        f"Only {count:,} rows have {named}{label}, so the split is stratified: {shares}. Metrics"
        " that rest on so few rows are noisy."
    )
    old = np.hstack([rare, np.setdiff1d(targets, rare)])
    new = np.hstack([targets, np.setdiff1d(rare, targets)])
    order = old.argsort()
    moves = old[order], new[order]
    if layout.moves:
        either = np.union1d(layout.moves[0], old)
        moves = either, moved(moved(either, layout.moves), moves)
    return layout._replace(moves=moves)
