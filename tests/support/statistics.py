"""Target statistics of rows that are at hand, and what they should be by loops."""

import math
from dataclasses import replace

import torch

from prectr.modules.schema import UNKNOWN
from prectr.modules.side_inputs.statistics import TargetStatistics
from prectr.pipeline.distributed.group import SINGLE_PROCESS
from prectr.pipeline.training.side_inputs import tallies
from prectr.pipeline.training.side_inputs.crosses import choose_crosses
from prectr.pipeline.training.side_inputs.folds import Folds
from prectr.pipeline.training.side_inputs.keys import choose_places


def added(state, schema, samples, folds=None):
    places = choose_places(state, schema, samples)
    return tallies.added(state, places, folds or Folds(), samples, SINGLE_PROCESS)


def first_tallies(sample, schema, unlabelled=(), crosses=None, folds=None):
    labels = schema.labels or ("click",) * len(sample.weights)
    state = tallies.uncounted(
        crosses or choose_crosses(sample, schema),
        replace(schema, labels=labels),
        bool(unlabelled),
    )
    return added(state, schema, [sample, *unlabelled], folds)


def inputs(state, ids, numbers=None, moments=None):
    layer = TargetStatistics(state, 4, 2)
    folds = None if numbers is None else layer.folds(numbers, moments)
    return layer.inputs(layer.tallies_of(torch.from_numpy(ids).long(), folds), folds)


def by_loops(sample, cross, row, label, seen):
    """A row's three inputs from the rows that it has `seen`, without the centre."""
    weights, clicks = sample.weights[label], sample.clicks[label]
    rate = (sum(clicks[seen]) + 0.5) / (sum(weights[seen]) + 1)
    own = [sample.ids[field, row] for field in cross]
    alike = [n for n in seen if [sample.ids[f, n] for f in cross] == own and UNKNOWN not in own]
    count, clicked = sum(weights[alike]), sum(clicks[alike])
    odds = (clicked + 8 * rate) / (count - clicked + 8 * (1 - rate))
    return [
        (clicked - count * rate) / (count + 1) / math.sqrt(rate * (1 - rate)),
        math.log(odds * (1 - rate) / rate),
        math.log1p(count) / 2,
    ]
