"""A synthetic click log of any size.

Users have tastes that steer the items and sites they meet; an item has a category, a brand and a
price; a user has a country and a usual device. Clicks follow a hidden function of single values
and of pairs. Every trait is a hash of its id, so memory depends on neither rows nor features.
"""

from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from prectr.pipeline.data.learnt import mixed
from prectr.pipeline.data.table_writer import check_format, table_writer
from prectr.pipeline.errors import UserError

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]

MIN_FEATURES, MAX_FEATURES = 20, 10**12
_CHUNK_ROWS = 1 << 18
_AUC_BINS = 1 << 20
_TASTES = 8
_CONTENT = 8
_START, _SECONDS = np.datetime64("2024-01-01T00:00:00"), 14 * 86_400
_SMALL_FIELDS = {
    "category": 40,
    "brand": 2000,
    "site": 1000,
    "country": 50,
    "device": 200,
    "slot": 6,
}


def long_tail(uniform: Floats, size: int) -> Ints:
    """Draw ranks below `size`. Rank r has probability ln((r + 2) / (r + 1)) / ln(size + 1)."""
    return np.minimum((size + 1.0) ** uniform, size).astype(np.int64) - 1


@dataclass(frozen=True)
class _Log:
    rows: int
    features: int
    seed: int
    ranking: bool = False

    @property
    def sizes(self) -> dict[str, int]:
        small = {name: max(2, min(n, self.features // 25)) for name, n in _SMALL_FIELDS.items()}
        rest = self.features - sum(small.values())
        return {"user": rest - rest // 3, "item": rest // 3, **small}

    def trait(self, name: str, ids: Ints) -> Floats:
        """Return a uniform number that is fixed for each id (SplitMix64)."""
        salt = np.random.SeedSequence([self.seed, *name.encode()]).generate_state(1, np.uint64)
        x = ids.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + salt
        uniform: Floats = (mixed(x) >> np.uint64(11)) / 2.0**53
        return uniform

    def effect(self, name: str, ids: Ints) -> Floats:
        """Return a bell-shaped number of variance 1 that is fixed for each id."""
        return (self.trait(f"{name}+", ids) - self.trait(f"{name}-", ids)) * 6**0.5

    def chunk(self, start: int) -> tuple[pa.Table, Floats]:
        """Generate the rows from `start` on, with their true click probabilities."""
        rows, sizes = min(_CHUNK_ROWS, self.rows - start), self.sizes
        random = np.random.default_rng([self.seed, start]).random

        def draw(field: str) -> Ints:
            return long_tail(random(rows), sizes[field])

        def attribute(field: str, of_ids: Ints) -> Ints:
            return long_tail(self.trait(field, of_ids), sizes[field])

        def to_taste(field: str, share: float) -> Ints:
            shift = np.where(random(rows) < share, taste * sizes[field] // _TASTES, 0)
            return (draw(field) + shift) % sizes[field]

        user = draw("user")
        taste = (self.trait("taste", user) * _TASTES).astype(np.int64)
        item = to_taste("item", 0.7)
        device = np.where(random(rows) < 0.8, attribute("device", user), draw("device"))
        ids = {
            "user": user,
            "item": item,
            "category": attribute("category", item),
            "brand": attribute("brand", item),
            "site": to_taste("site", 0.5),
            "country": attribute("country", user),
            "device": np.where(random(rows) < 0.03, -1, device),  # -1 is not recorded.
            "slot": draw("slot"),
        }
        seconds = (start + np.arange(rows)) * _SECONDS // self.rows
        price = np.round(np.exp(3 + self.effect("price", item)), 2)

        logit = -1.2 - 0.15 * ids["slot"] - 0.2 * np.log(price / 20)
        logit += 0.25 * np.sin(seconds // 3600 * np.pi / 12)
        for field in ("user", "item", "category", "brand", "site", "country", "device"):
            logit += 0.3 * self.effect(field, ids[field])
        pairs = ((taste, ids["category"]), (user, item), (ids["site"], ids["device"]))
        for number, (left, right) in enumerate(pairs * 2):  # Each has two latent factors.
            logit += 0.3 * self.effect(f"left{number}", left) * self.effect(f"right{number}", right)
        probability = 1 / (1 + np.exp(-logit))

        columns = {"click": (random(rows) < probability).astype(np.int8), "time": _START + seconds}
        for field, values in ids.items():
            text = pa.array(values, mask=values < 0).cast(pa.string())
            numeric = field in ("user", "item", "slot")
            columns[field] = values if numeric else pc.binary_join_element_wise(field, text, "-")
        columns["price"] = price
        if self.ranking:
            columns |= self._ranking_columns(user, item, columns["click"], random(rows))
        return pa.table(columns), probability

    def _ranking_columns(
        self, user: Ints, item: Ints, clicked: NDArray[np.int8], uniform: Floats
    ) -> dict[str, Any]:
        """Return a conversion that follows a click, a sample weight, and a content vector."""
        traits = np.stack([self.effect(f"content{n}", item) for n in range(_CONTENT)], axis=1)
        logit = -1 + 0.5 * self.effect("buyer", user) + 0.5 * traits[:, 0] - 0.5 * traits[:, 1]
        floats = pa.array(traits.round(3).ravel()).cast(pa.string())
        joined = pc.binary_join(
            pa.ListArray.from_arrays(np.arange(len(item) + 1) * _CONTENT, floats), ", "
        )
        return {
            "buy": clicked * (uniform < 1 / (1 + np.exp(-logit))),
            "weight": np.round(0.5 + 1.5 * self.trait("weight", user), 2),
            # Every format can hold a list that is written out.
            "content": pc.binary_join_element_wise("[", joined, "]", ""),
        }


def synthesise(
    out: str, rows: int, features: int, seed: int, ranking: bool = False
) -> float | None:
    """Write a log, and return the AUC of its true probabilities, or None if it has one class."""
    if rows < 1 or seed < 0 or not MIN_FEATURES <= features <= MAX_FEATURES:
        raise UserError(
            f"--rows must be positive, --seed not negative, and --features from {MIN_FEATURES}"
            f" to {MAX_FEATURES:,}."
        )
    check_format(out)
    chunks = map(_Log(rows, features, seed, ranking).chunk, range(0, rows, _CHUNK_ROWS))
    first = next(chunks)
    histogram = np.zeros((2, _AUC_BINS))
    with table_writer(out, first[0].schema) as write:
        for table, probability in chain([first], chunks):
            write(table)
            bins = (probability * (_AUC_BINS - 1)).astype(np.int64)
            np.add.at(histogram, (table["click"].to_numpy(), bins), 1)
    negatives, positives = histogram
    pairs = negatives.sum() * positives.sum()
    return float(positives @ (negatives.cumsum() - negatives / 2) / pairs) if pairs else None
