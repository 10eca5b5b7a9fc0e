"""Giving the rows that share an outcome one random number, whether they are copies or a group."""

from functools import partial
from typing import NamedTuple

from prectr.pipeline.config.schema import DataSettings
from prectr.pipeline.data.prepare.pieces import Piece
from prectr.pipeline.data.prepare.splits.copies import Copies, find_copies, mark_copies
from prectr.pipeline.data.prepare.splits.excerpt import Excerpt
from prectr.pipeline.data.prepare.splits.groups import find_groups, groups_of
from prectr.pipeline.data.prepare.splits.keys import as_fraction
from prectr.pipeline.data.prepare.splits.log import Floats, Log, PerRow


class Sharing(NamedTuple):
    numbers: PerRow | None
    """Each row's number, or None if no rows share an outcome."""
    copies: Copies | None
    balanced: list[str]
    """The inputs whose values each have a fixed share of clicks."""
    notes: list[str]


def find_sharing(log: Log, settings: DataSettings, excerpt: Excerpt | None) -> tuple[Log, Sharing]:
    """Search the log if there is an `excerpt` of it. Certain copies are marked in its pieces."""
    asked, seed, notes, balanced = settings.split_group, settings.split_seed, [], list[str]()
    groups = groups_of(asked, "as data.split_group asks") if asked else None
    copies = find_copies(log, excerpt) if excerpt and asked != "" else None
    # Weights or a rate that the user gave may already make up for the copies.
    if copies and copies.are_certain and not (settings.weight or settings.negative_rate):
        log, count = mark_copies(log, copies)
        notes.append(f"{count:,} rows are copies, which stay with their first and weigh nothing.")
    elif copies:
        notes.append("Many rows are copies, so rows with the same inputs stay together.")
    if excerpt and asked is None:
        groups, balanced = find_groups(log, excerpt)
    of_copies = copies and partial(copies.keys, log)
    keys_of = groups.reader(log) if groups else of_copies
    if not keys_of:
        return log, Sharing(None, None, balanced, notes)

    def numbers(piece: Piece) -> Floats:
        return as_fraction(keys_of(piece), seed)

    # A run of neighbours and its copy have different numbers, of which both take the lower.
    shared = log.least("group", of_copies, numbers) if groups and of_copies else numbers
    return log, Sharing(shared, copies, balanced, notes + ([groups.text] if groups else []))
