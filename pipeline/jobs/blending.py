"""The last step of a run with sources, which blends their probes with its own model.

Training never sees a source, so the own model is exactly that from scratch, and is the control.
"""

import logging
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from prectr.modules.side_inputs.key_index import State
from prectr.pipeline.checkpoint.manifests import BlendScore, Shares, Weights
from prectr.pipeline.config.registry import find_head
from prectr.pipeline.config.resolver import pretrains_on_labels
from prectr.pipeline.data.dataset import Dataset
from prectr.pipeline.data.encoding.sources import source_folder, unshared_fields
from prectr.pipeline.jobs.setup import Job
from prectr.pipeline.metrics.auc import auc
from prectr.pipeline.metrics.paired import logloss_gain
from prectr.pipeline.metrics.score_sample import ScoreSample, ScoreSampler
from prectr.pipeline.training.blending.components import principal_components
from prectr.pipeline.training.blending.folds import folds_of, held_out_quarters, subset
from prectr.pipeline.training.blending.indicators import choose_indicators
from prectr.pipeline.training.blending.ridge import Ridge, fit_ridge
from prectr.pipeline.training.blending.sources import Blend, Sources
from prectr.pipeline.training.blending.stacking import stack
from prectr.pipeline.training.side_inputs.levels import first_levels
from prectr.pipeline.training.trainer import Trainer

logger = logging.getLogger(__name__)

PROBED_ROWS = 1 << 17
_SAMPLED_ROWS = 1 << 12
_OF_INDICATORS = (100, 30, 10, 3, 1)
"""Under a weaker penalty, a value without a click among few rows would rule clicks out."""


class _Labelled(NamedTuple):
    """Some rows that have one label, with the logit of each model."""

    logits: NDArray[np.float64]
    clicked: NDArray[np.bool_]
    weights: NDArray[np.float64]


class Blender:
    """Fit each label's probe on the rows of `train`. An update goes on from the blend `before`.

    The sources' logits, or in an update their old probes, are the *known* inputs. A probe starts
    from them, and each is a model in the blend too.
    """

    def __init__(self, job: Job, train: Dataset, before: Blend | None) -> None:
        self._job, self._before, context = job, before, job.context
        self._started = time.monotonic()
        self._sources = Sources(job.run, job.config, train.schema, context)
        self._train = train = train.share(min(1, PROBED_ROWS / len(train)))
        probes, scales = context.on_rank0(self._starting_probes)
        sample = self._sources.views(train.share(min(1, _SAMPLED_ROWS / len(train))), probes)
        self._known, self._indicators = probes[0]["weight"].shape[1], len(scales)
        # A probe's inputs are the known logits, the indicators and the components, in this order.
        self._probes: list[State] = []
        for probe, matrix in zip(
            probes, context.on_rank0(lambda: principal_components(sample)), strict=True
        ):
            is_own = len(self._probes) == len(self._sources.frozen) and len(scales)
            indicators = scales.diag() if is_own else torch.zeros(len(matrix), len(scales))
            weight = torch.cat([_padded(probe["weight"], len(matrix)), indicators, matrix], dim=1)
            self._probes.append(probe | {"weight": weight})
        self._inputs = self._sources.probed(train, self._probes)
        self._folds = context.on_rank0(lambda: folds_of(train))
        self._ridges, self._are_telling = context.on_rank0(self._fit_ridges)

    def _starting_probes(self) -> tuple[Sequence[State], Tensor]:
        """Return probes that add up to the known logits, and the scales of new indicators."""
        if self._before:
            return self._before.probes, torch.zeros(0)
        run, sources = self._job.run.folder, self._sources
        if 0 in sources.schemas:
            ranks = first_levels(source_folder(run, 0), sources.schemas[0])
        else:
            ranks = first_levels(self._train.folder, self._train.schema)
        first = {f"ranks.{name}": ranks[name] for name in ranks}
        first["weight"], others = torch.eye(sources.frozen[0].logits), list[State]()
        if len(sources.stored) > 1 and (older := Blend.load(sources.stored[0].folder(run))):
            first["weight"], others = older.scale.diag(), list(older.probes)
            if len(others) == len(sources.stored):
                its = others.pop()
                first |= its | {"weight": torch.cat([first["weight"], its["weight"]])}
        own, scales = choose_indicators(self._train, unshared_fields(run))
        return [first, *others, *([own | {"weight": first["weight"][:0]}] if own else [])], scales

    def _fit_ridges(self) -> tuple[list[Ridge], list[bool]]:
        """Return each label's probe, and whether the sources tell it anything beyond chance."""
        parts = list(self._train.targets())
        stored = torch.from_numpy(np.concatenate([part.labels for part in parts]))
        traffic = [np.ones(len(of[0])) if of[2] is None else of[2] for of in parts]
        ridges, are_telling, folds = [], [], torch.from_numpy(self._folds)
        for labels in find_head(self._job.config).completed(stored).T.numpy():
            weights = _in_rows(labels > 0, np.concatenate(traffic) * (labels >= 0))
            targets = torch.tensor(np.array([labels > 0, weights]), dtype=torch.float32)
            fit, fixed = partial(fit_ridge, targets[0], targets[1], folds), torch.ones(self._known)
            # The indicators get a penalty of their own, which is chosen first.
            blind = fit(
                self._inputs[:, self._known :][:, : self._indicators], fixed[:0], _OF_INDICATORS
            )
            fixed = pad(fixed, (0, self._indicators), value=blind.penalty)
            ridges.append(fit(self._inputs, fixed))
            compared = (ridge.out_of_fold.numpy() for ridge in (ridges[-1], blind))
            gain = logloss_gain(next(compared), next(compared), labels > 0, weights)
            # Vectors alone must gain a standard error. A source of labels has the benefit of doubt.
            are_telling.append(gain.mean > (0 if self._known else (gain.high - gain.mean) / 2))
        return ridges, are_telling

    def shares(
        self,
        valid: Dataset,
        scores: Sequence[ScoreSample],
        train_again: Callable[[Dataset], Trainer],
    ) -> list[Shares]:
        """Weigh the models by the validation rows, on which the own model has these `scores`.

        Where those are few, quarters of the training rows join them. That takes an own model
        without each quarter, and sources that have not learnt those rows.
        """
        context, known = self._job.context, self._known
        # The validation rows may be many, so each gets its few logits, and not the components.
        outputs = [_padded(torch.eye(known), self._inputs.shape[1])]
        outputs += [ridge.weights[:, None] for ridge in self._ridges]
        logits = self._sources.probed(valid, self._followed_by(torch.cat(outputs, dim=1)))
        rows = [
            [self._labelled(own, logits[:, known + label] + self._ridges[label].intercept, logits)]
            for label, own in enumerate(scores)
        ]
        rarer = min(scores[0].clicked.sum(), (~scores[0].clicked).sum())
        if not (self._before or any(self._are_telling)):
            logger.info("reuse: the source tells nothing about the label, and gets no weight.")
        is_settled = self._may_know_rows() or not any(self._are_telling)
        quarters = [] if is_settled else held_out_quarters(self._folds, int(rarer))
        if quarters:
            logger.info(
                "reuse: the validation rows are few, so the blend is also weighed on"
                f" {np.any(quarters, 0).mean():.0%} of the training rows, out of fold."
            )
        for quarter in quarters:
            held_out = subset(self._train, quarter)
            sampler = ScoreSampler(held_out)
            trainer = train_again(subset(self._train, ~quarter))
            trainer.evaluate(replace(held_out, hiding=None), sampler.add)
            chosen = torch.from_numpy(quarter)
            for label, own in enumerate(sampler.gathered(context)):
                own = own._replace(logit=_scaled_like(own.logit, scores[label].logit))
                probe = self._ridges[label].out_of_fold[chosen]
                rows[label].append(self._labelled(own, probe, self._inputs[chosen]))
        return context.on_rank0(lambda: list(map(self._stacked, range(len(rows)), rows)))

    def _may_know_rows(self) -> bool:
        """Tell whether any model but the own one may have learnt from the training rows' labels."""
        sources = self._sources
        shared = [one for n, one in enumerate(sources.stored) if n not in sources.schemas]
        knows_shared = any(
            one.is_supervised or pretrains_on_labels(self._job.config) for one in shared
        )
        return bool(self._before) or knows_shared or self._train.splitting.is_known_to_sources

    def _labelled(self, own: ScoreSample, probe: Tensor, inputs: Tensor) -> _Labelled:
        logits = np.c_[own.logit, probe[own.number], inputs[own.number, : self._known]]
        weights = np.ones(len(logits)) if own.weight is None else own.weight
        return _Labelled(logits.astype(np.float64), own.clicked, weights.astype(np.float64))

    def _stacked(self, label: int, parts: Sequence[_Labelled]) -> Shares:
        logits, clicked, weights = map(np.concatenate, zip(*parts, strict=True))
        prior = None
        if self._before:
            prior = np.r_[self._before.scale[label], 0, np.eye(self._known)[label]]
        elif not (len(logits) and self._are_telling[label]):
            return Shares(own=1, probe=0, known=[0] * self._known, intercept=0)
        own, probe, *known, intercept = stack(logits, clicked, _in_rows(clicked, weights), prior)
        return Shares(own=own, probe=probe, known=known, intercept=intercept)

    def _followed_by(self, matrix: Tensor) -> list[State]:
        return [probe | {"weight": probe["weight"] @ matrix} for probe in self._probes]

    def _blend(self, shares: Sequence[Shares]) -> Blend:
        """Fold the shares and the components into one linear map of each source's views."""
        columns, biases = [], []
        for share, ridge in zip(shares, self._ridges, strict=True):
            known = _padded(torch.tensor(share.known)[:, None], len(ridge.weights))[:, 0]
            columns.append(share.probe * ridge.weights + known)
            biases.append(share.intercept + share.probe * ridge.intercept)
        # The shares were fitted to logits that are corrected for the rate of negatives.
        biases[0] += (shares[0].own - 1) * math.log(self._job.config.data.negative_rate or 1)
        probes = self._followed_by(torch.stack(columns, dim=1))
        blend = Blend(torch.tensor([share.own for share in shares]), torch.tensor(biases), probes)
        return self._job.context.on_rank0(lambda: blend)

    def finished(
        self,
        folder: str,
        kept: Weights,
        shares: Sequence[Shares],
        rows: Dataset,
        scores: Sequence[ScoreSample],
    ) -> tuple[Weights, list[ScoreSample]]:
        """Store the blend with the kept weights, and turn the own model's scores into its."""
        blend = self._blend(shares)
        offsets = (self._sources.probed(rows, blend.probes) + blend.bias).numpy()
        offsets[:, 0] -= (shares[0].own - 1) * math.log(self._job.config.data.negative_rate or 1)
        blended = [
            own._replace(logit=share.own * own.logit + offsets[own.number, label])
            for label, (own, share) in enumerate(zip(scores, shares, strict=True))
        ]
        kept = blend.saved(folder, kept, self._job.context)
        return kept.model_copy(update={"shares": tuple(shares)}), blended

    def save_score(self, folder: str, valid: ScoreSample) -> None:
        losses = np.logaddexp(0, np.where(valid.clicked, -valid.logit, valid.logit))
        score = BlendScore(
            auc=auc(valid.logit, valid.clicked, valid.weight),
            logloss=float(np.average(losses, weights=valid.weight)),
            seconds=time.monotonic() - self._started,
        )
        self._job.context.on_rank0(lambda: score.save(folder))


def _scaled_like(logits: NDArray[np.float32], others: NDArray[np.float32]) -> NDArray[np.float32]:
    """After few steps, two runs of one model may differ several times in their logits' scale."""
    if min(len(logits), len(others)) < 2 or not logits.std():
        return logits
    return np.asarray((logits - logits.mean()) * (others.std() / logits.std()) + others.mean())


def _padded(matrix: Tensor, rows: int) -> Tensor:
    return pad(matrix, (0, 0, 0, rows - len(matrix)))


def _in_rows(clicked: NDArray[np.bool_], weights: NDArray[np.float64]) -> NDArray[np.float64]:
    """Scale weights so that a row of the lighter class weighs 1, as a prior is worth so many."""
    classes = [of for rows in (clicked, ~clicked) if len(of := weights[rows & (weights > 0)])]
    return weights / (min(classes, key=np.sum).mean() if classes else 1)
