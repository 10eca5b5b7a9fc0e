"""How often each field was out of vocabulary or missing in the validation rows."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from prectr.modules.fields.counts import summary_of
from prectr.modules.schema import FIRST_VALUE, MISSING, UNKNOWN, Schema


class Profile(BaseModel, frozen=True):
    """A profile is what served rows are held against. It has a share for each field."""

    rows: int
    unknown: list[float]
    missing: list[float]

    @classmethod
    def of(cls, rows: int, chunks: Iterable[Sequence[NDArray[np.int32]]]) -> "Profile":
        """Count chunks of so many rows in all, each of which has every field's ids."""
        values, unknown, missing = np.sum([list(map(tally, chunk)) for chunk in chunks], 0).T
        return cls(
            rows=rows, unknown=(unknown / values).tolist(), missing=(missing / values).tolist()
        )

    @classmethod
    def of_training(cls, schema: Schema) -> "Profile":
        """Estimate a profile from the training counts, for an encoder that stores none.

        A value that training saw once would have been new to it, had its row been held out.
        """
        unknown, missing = [], []
        for field in schema.fields:
            (total, _, once), special = summary_of(field.counts), field.counts[:FIRST_VALUE]
            once -= int(np.count_nonzero(special == 1))
            unknown.append((special[UNKNOWN] + once) / max(1, total))
            missing.append(special[MISSING] / max(1, total))
        return cls(rows=schema.rows, unknown=unknown, missing=missing)


def tally(ids: NDArray[np.int32]) -> tuple[int, int, int]:
    """Count a field's ids, those that are out of vocabulary, and those that are missing."""
    return len(ids), int(np.count_nonzero(ids == UNKNOWN)), int(np.count_nonzero(ids == MISSING))
