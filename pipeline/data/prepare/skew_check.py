"""Comparing the rows that are prepared with a stored encoder's, and profiling them for later."""

import logging
import threading
from collections import defaultdict
from collections.abc import Mapping, Sequence

import pyarrow as pa

from prectr.pipeline.data.dataset import Dataset
from prectr.pipeline.data.encoding.encoder import Encoded, Encoder
from prectr.pipeline.data.encoding.profile import ColumnProfile, Profile
from prectr.pipeline.data.encoding.vocabulary import flat
from prectr.pipeline.data.prepare.pieces import Piece
from prectr.pipeline.data.skew.ambiguity import AmbiguityCheck
from prectr.pipeline.data.skew.monitor import SkewMonitor, enforce, place_of
from prectr.pipeline.data.skew.reference import blended
from prectr.pipeline.data.skew.tally import Tally
from prectr.pipeline.distributed.group import RankGroup

logger = logging.getLogger(__name__)

_PROFILED_GROUPS = 16


class SkewCheck:
    """Sees every chunk of one preparation, on any thread. `stored` is the earlier encoder."""

    def __init__(
        self, stored: Encoder | None, paths: Mapping[str, Sequence[str]], allow_skew: bool
    ) -> None:
        self._stored, self._paths, self._allow_skew = stored, paths, allow_skew
        self._splits = {file: split for split in reversed(list(paths)) for file in paths[split]}
        self._tallies, self._lock = defaultdict[str, Tally](Tally), threading.Lock()
        self._monitor = SkewMonitor(stored) if stored else None
        self.columns: dict[str, ColumnProfile] = {}
        """What later rows are compared with: the result of `finish`, in any attempt."""

    def add(
        self, piece: Piece, cells: Sequence[pa.Array], encoded: Encoded, encoder: Encoder
    ) -> None:
        split = self._splits.get(piece.origin.spans[0].file, "train")
        if self._monitor or split == "train":
            ambiguities = (
                AmbiguityCheck(encoder).of_chunk(encoded, cells) if encoder.is_stored else {}
            )
            tally = Tally.of(encoder, encoded, cells, encoder.names, ambiguities)
            # Finetuning reads what a file lacks as empty, and so may the rows that are scored.
            masked = () if any(map(any, piece.classes)) else piece.lacking
            for column in filter(lambda column: column.name in masked, encoder.columns):
                del tally.columns[column.name], tally.fields[column.field_names[0]]
            if not encoder.is_stored:  # What is unknown to a grown vocabulary is only rare.
                for counts in tally.fields.values():
                    counts[1] = 0
            with self._lock:
                self._tallies[split].add(tally)

    def finish(self, encoder: Encoder, group: RankGroup) -> dict[str, ColumnProfile]:
        """Judge all the files of each split together, and return the `columns`.

        A change that was allowed is the new normal. Every rank calls this.
        """
        shares, tallies, changed = (
            group.all_gather(self._tallies),
            defaultdict[str, Tally](Tally),
            set(),
        )
        for split, files in self._paths.items():
            for share in shares:
                tallies[split].add(share[split])
            if self._monitor:
                findings = self._monitor.findings(tallies[split])
                for warning in enforce(findings, place_of(files), self._allow_skew):
                    logger.warning(warning)
                if split == "train":
                    changed = {name for name, found in findings.items() if found.is_change}
        columns = dict(self._monitor.columns) if self._monitor else {}
        columns = {name: columns[name] for name in encoder.names if name in columns}
        for name, tally in tallies["train"].columns.items():
            new, rows = tally.profile(), tally.counts["rows"]
            if self._stored and name in columns and name not in changed:
                new = blended(columns[name], new, rows / (rows + self._stored.rows))
            columns[name] = new
        return columns

    def profile(self, encoder: Encoder, valid: Dataset | None) -> Profile:
        shares = _shares(valid) if valid else encoder.profile or Profile.of_training(encoder.schema)
        return shares.model_copy(update={"columns": self.columns})


def _shares(valid: Dataset) -> Profile:
    """Count unknown and missing values in row groups from all over the validation rows."""
    groups = valid.groups[:: len(valid.groups) // _PROFILED_GROUPS + 1]
    fields = len(valid.schema.fields)
    chunks = ([flat(ids).to_numpy() for ids in valid.read(g).columns[:fields]] for g in groups)
    return Profile.of(sum(group.rows for group in groups), chunks)
