"""Permutation importance (Breiman, 2001): how much worse a model gets when a field is shuffled.

Scoring all rows once for each field would cost the square of the number of fields. So each field
is measured on the first rows of one order, in which the two classes take turns, and only the rows
that the shuffle changes are scored. A first round of few rows shows how far each field moves the
logits. The rest of the budget goes to those that move them most, whose figures are the noisiest.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prectr.pipeline.data.dataset import Dataset
from prectr.pipeline.metrics.auc import has_both_classes
from prectr.pipeline.metrics.paired import auc_gain, logloss_gain
from prectr.pipeline.metrics.review.permuted import Permutation, Twin
from prectr.pipeline.metrics.review.rows import SampledRows
from prectr.pipeline.metrics.score_sample import ScoreSample

MOST_ROWS = 1 << 14
"""The most rows that the budget gives one field."""
_FEWEST_SCORED = 32
_SMALLEST_BUDGET = 1 << 13
_TRAINED_FOR_EACH_SCORED = 8

Scorer = Callable[[Dataset], NDArray[np.float32]]
"""Returns the first label's logit for each row, in order."""


def budget_of(trained_rows: int) -> int:
    """Return how many rows may be scored after a training that went through so many."""
    return max(trained_rows // _TRAINED_FOR_EACH_SCORED, _SMALLEST_BUDGET)


def importances(
    split: Dataset,
    rows: SampledRows,
    sample: ScoreSample,
    score: Scorer,
    budget: int,
    rows_for_each: int | None = None,
    twins: Mapping[int, Twin] = {},
) -> list[dict[str, Any]]:
    """Return each field's figures, the largest rise in logloss first.

    With `rows_for_each`, every field is measured on so many rows, whatever the budget.
    """
    rows_for_each = rows_for_each and max(rows_for_each, _FEWEST_SCORED)
    random, places = np.random.default_rng(0), rows.places_in(sample)
    usable = np.flatnonzero(places >= 0)
    whole = sample.take(places[usable])
    if not has_both_classes(whole.clicked, whole.weight):
        return []
    weights = np.ones(len(usable)) if whole.weight is None else whole.weight
    order = _in_turns(whole.clicked, weights, random)[: rows_for_each or MOST_ROWS]
    if whole.weight is None:
        donors = random.permutation(len(usable))[: len(order)]
    else:  # A value must turn up as often as it does in the traffic.
        donors = random.choice(len(usable), len(order), p=weights / weights.sum())
    permutation = Permutation(split, rows.stored, usable[order], usable[donors], twins)
    base, changed = whole.take(order), permutation.changed_rows()
    logits = [np.empty(0, np.float32) for _ in changed]

    def extend(counts: Sequence[int]) -> None:
        """Score so many more of each field's changed rows."""
        more = [
            c[len(done) :][:count] for c, done, count in zip(changed, logits, counts, strict=True)
        ]
        if any(map(len, more)):
            ends = np.cumsum(list(map(len, more)))
            scored = np.split(score(permutation.dataset(more)), ends[:-1])
            logits[:] = map(np.append, logits, scored)

    if rows_for_each:
        extend([rows_for_each] * len(changed))
    else:
        extend([max(_FEWEST_SCORED, budget // 4 // len(changed))] * len(changed))
        pairs = list(zip(changed, logits, strict=True))
        moves = [
            np.square(found - base.logit[c[: len(found)]]).sum() / max(len(found), 1)
            for c, found in pairs
        ]
        left = max(budget - sum(map(len, logits)), budget // 2)
        extend(_shared_out(left, np.array(moves), np.array([len(c) - len(f) for c, f in pairs])))
    totals = np.array([weights[~whole.clicked].sum(), weights[whole.clicked].sum()])
    found = [
        {"field": field.name, **_figures(base, of_field, scored, totals)}
        for field, of_field, scored in zip(split.schema.fields, changed, logits, strict=True)
        if not field.is_absent
    ]
    return sorted(found, key=lambda figures: -figures["logloss_rise"]["mean"])


def _in_turns(
    clicked: NDArray[np.bool_], weights: NDArray[np.float64], random: np.random.Generator
) -> NDArray[np.intp]:
    """Order the rows that weigh anything at random, with the classes in turn while both last."""
    classes = [random.permutation(np.flatnonzero(c & (weights > 0))) for c in (clicked, ~clicked)]
    turns = np.concatenate([np.arange(len(rows)) for rows in classes])
    return np.concatenate(classes)[turns.argsort(kind="stable")]


def _shared_out(budget: int, claims: NDArray[np.float64], room: NDArray[np.int64]) -> list[int]:
    """Share the budget by the claims. What a field has no room for goes to the others."""
    shares, left = [0] * len(claims), float(claims.sum())
    for field in np.argsort(-claims / np.maximum(room, 1), kind="stable"):
        if claims[field] > 0:
            # Whole blocks keep a rounding error in a logit from changing the rows.
            blocks = round(budget * claims[field] / max(left, claims[field]) / _FEWEST_SCORED)
            shares[field] = int(min(max(blocks, 0) * _FEWEST_SCORED, room[field]))
            budget, left = budget - shares[field], left - claims[field]
    return shares


def _figures(
    base: ScoreSample,
    changed: NDArray[np.intp],
    scored: NDArray[np.float32],
    totals: NDArray[np.float64],
) -> dict[str, Any]:
    """Compare the rows before the first changed one that was not scored."""
    count = int(changed[len(scored)]) if len(scored) < len(changed) else len(base.logit)
    base = base.take(np.arange(count))
    shuffled = base.logit.copy()
    shuffled[changed[: len(scored)]] = scored
    weights = np.ones(count) if base.weight is None else base.weight
    # Each class gets back the share that it has among all rows.
    weights = weights * (totals / np.bincount(base.clicked, weights))[base.clicked.astype(np.intp)]
    compared = base.logit, shuffled, base.clicked, weights
    drop = auc_gain(*compared)
    return {
        "rows": count,
        "logloss_rise": logloss_gain(*compared)._asdict(),
        "auc_drop": drop and drop._asdict(),
    }
