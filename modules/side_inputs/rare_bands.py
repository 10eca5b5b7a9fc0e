"""Coarse tallies for large fields, most of whose values are rare and have no embedding.

Bands of the clicked share would treat one row without a click as they treat four. These are bands
of the smoothed click rate, which is what ranks such values. Each still holds tallies of several
counts of rows, so nobody can read a tally from its band.
"""

import math
from functools import cache
from itertools import pairwise
from statistics import fmean

import torch
from torch import Tensor

from prectr.modules.side_inputs.coarsening import ROW_BANDS, coarse_tallies

_PRIOR_ROWS = 4
_NARROWEST, _APART = 0.05, 0.002
"""A band's least width and the least gap to the next, in deviations of one row's label."""


def coarse_values(tallies: Tensor, rates: Tensor) -> Tensor:
    """Round [ids, ..., sums, labels] tallies. The last of the [..., labels] rates is of all."""
    coarse = coarse_tallies(tallies, rates)
    for label, rate in enumerate(rates.view(-1, rates.shape[-1])[-1].tolist()):
        lifts = tallies[..., 1, label] / (tallies[..., 0, label] + _PRIOR_ROWS)
        for rows, counts in ROW_BANDS.items():
            edges, middles = map(torch.tensor, _bands(rate, counts))
            is_in = coarse[..., 0, label] == rows
            banded = middles[torch.bucketize(lifts[is_in], edges)]
            coarse[..., 1, label][is_in] = banded * (rows + _PRIOR_ROWS)
    return coarse


@cache
def _bands(rate: float, counts: range) -> tuple[list[float], list[float]]:
    """Cut the smoothed excess rates that these counts of rows allow. Return edges and middles."""
    unit, lifts, seen = math.sqrt(rate * (1 - rate)), list[list[float]]([[]]), set[int]()
    tallies = ((clicks, rows) for rows in counts for clicks in range(rows + 1))
    for lift, rows in sorted(((k - n * rate) / (n + _PRIOR_ROWS), n) for k, n in tallies):
        band = lifts[-1]
        if len(seen) > 1 and lift - band[0] > _NARROWEST * unit and lift - band[-1] > _APART * unit:
            lifts.append([])
            seen.clear()
        lifts[-1].append(lift)
        seen.add(rows)
    if len(seen) == 1:
        last = lifts.pop()
        lifts[-1] += last
    return [(low[-1] + high[0]) / 2 for low, high in pairwise(lifts)], list(map(fmean, lifts))
