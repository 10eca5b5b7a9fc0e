"""Holding the rows that are prepared against those that a stored encoder was fitted on."""

import logging
from collections.abc import Mapping, Sequence

import pyarrow as pa

from prectr.pipeline.data.dataset import Dataset
from prectr.pipeline.data.encoding.encoder import Encoded, Encoder
from prectr.pipeline.data.encoding.profile import Profile
from prectr.pipeline.data.prepare import review
from prectr.pipeline.data.prepare.origin import Origin
from prectr.pipeline.data.skew.ambiguity import Doubts
from prectr.pipeline.data.skew.monitor import SkewMonitor
from prectr.pipeline.distributed.group import RankGroup

logger = logging.getLogger(__name__)


class SkewCheck:
    """Sees every chunk of one preparation, on any thread. `stored` is the earlier encoder."""

    def __init__(
        self, stored: Encoder | None, paths: Mapping[str, Sequence[str]], allow_skew: bool
    ) -> None:
        self._stored, self._paths, self._allow_skew = stored, paths, allow_skew
        self._warnings: dict[str, str] = {}

    def add(
        self, origin: Origin, cells: Sequence[pa.Array], encoded: Encoded, encoder: Encoder
    ) -> None:
        if encoder.is_stored:
            doubts = {doubt: doubt for doubt in Doubts(encoder).of_chunk(encoded, list(cells))}
            for subject, finding in (doubts | SkewMonitor(encoder).add(encoded)).items():
                self._warnings.setdefault(subject, f"{origin.files}: {finding}")

    def finish(self, group: RankGroup) -> None:
        """Judge all the chunks together. Every rank calls this."""
        for warning in self._warnings.values():
            logger.warning(warning)

    def profile(self, encoder: Encoder, valid: Dataset | None) -> Profile | None:
        """Return what later rows are held against."""
        return review.profile_of(valid) if valid else encoder.profile
