"""How often each field was out of vocabulary or missing in the validation rows."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from prectr.modules.schema import MISSING, UNKNOWN, Schema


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
        counts = [field.counts for field in schema.fields]
        return cls(
            rows=schema.rows,
            unknown=[
                (c[UNKNOWN] + (c[UNKNOWN + 1 :] == 1).sum()) / max(1, c.sum()) for c in counts
            ],
            missing=[c[MISSING] / max(1, c.sum()) for c in counts],
        )


def tally(ids: NDArray[np.int32]) -> tuple[int, int, int]:
    """Count a field's ids, those that are out of vocabulary, and those that are missing."""
    return len(ids), int(np.count_nonzero(ids == UNKNOWN)), int(np.count_nonzero(ids == MISSING))
