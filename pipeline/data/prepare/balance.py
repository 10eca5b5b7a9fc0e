"""What the balance of the classes in the written splits tells, and when it is refused."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence

from prectr.pipeline.config.schema import DataSettings
from prectr.pipeline.data.dataset import Split
from prectr.pipeline.errors import UserError, quoted

logger = logging.getLogger(__name__)

_SAME_RATIO = 0.15
"""Two ratios count as the same if their logarithms differ by less than this."""


def describe(split: Split, labels: Sequence[str]) -> str:
    """Say which share of a split is positive, for each label."""
    shares = [
        f"{positives / (negatives + positives):.1%} positive" + f" for {label}" * (len(labels) > 1)
        for label, (negatives, positives) in zip(labels, split.classes, strict=False)
        if negatives + positives
    ]
    by_weight = " by weight" if split.tally and split.tally.weight is not None else ""
    return ", ".join(shares) + by_weight if shares else "unlabelled"


def check_classes(
    splits: Mapping[str, Split], labels: Sequence[str], way_out: Callable[[str], str]
) -> None:
    """Refuse a split that lacks a class. Rows that are only evaluated need the first label's."""
    for name, split in splits.items():
        if name == "unlabelled":
            continue
        if len(labels) == 1 and split.positives in (0, split.rows):
            raise UserError(
                f"The {name} split has one class: all its {split.rows:,} labels are"
                f" {min(split.positives, 1)}. It needs both clicked and unclicked rows."
                f" {way_out(name)}."
            )
        for number, classes in enumerate(split.classes):
            if all(classes):
                continue
            lacking = "positive" if classes[0] else "negative" if classes[1] else "labelled"
            cause = f"The {name} split has no {lacking} row for {quoted(labels[number])}"
            if number and "train" not in splits:
                logger.warning(f"{cause}, so that label gets no metrics.")
            elif len(labels) == 1:
                raise UserError(f"{cause} that weighs more than 0. Check data.weight.")
            else:
                raise UserError(
                    f"{cause}, or none that weighs more than 0. {way_out(name)}. To name one"
                    f" label's positive values, give data.positive={labels[number]}:VALUE."
                )


def with_negative_rates(
    splits: Mapping[str, Split], settings: DataSettings, from_files: Sequence[str]
) -> dict[str, Split]:
    """Mark the splits that are down-sampled. Those `from_files` were not cut from training files.

    Teams often down-sample only their training files. Correcting the others as well would make
    every score wrong by the rate, so their odds of a click decide which kind they are.
    """
    rate, marked = settings.negative_rate, dict(splits)
    if rate is None or rate == 1:
        return marked
    train = splits.get("train")
    for name, split in splits.items():
        if train and name in from_files and _odds(split) < _odds(train) * math.sqrt(rate):
            logger.warning(
                f"The {name} rows have {_odds(train) / _odds(split):.3g} times as many negatives"
                f" for each positive as the training rows, so they are taken for whole traffic, and"
                f" data.negative_rate={rate:g} is not applied to them."
            )
        elif name != "unlabelled":
            marked[name] = split.model_copy(update={"negative_rate": rate})
    return marked


def check_corrected_once(train: Split, settings: DataSettings) -> None:
    """Refuse weights that by themselves seem to make up for the dropped negatives."""
    rate, negatives = settings.negative_rate, train.rows - train.positives
    if not (settings.weight and rate and negatives) or -math.log(rate) < _SAME_RATIO:
        return
    heavier = train.positives / negatives / _odds(train)
    if abs(math.log(heavier * rate)) < _SAME_RATIO:
        raise UserError(
            f"By {quoted(settings.weight)}, a negative row weighs {heavier:.3g} times as much as a"
            f" positive one, so data.negative_rate={rate:g} would correct scores twice. Leave out"
            " one of the two settings."
        )


def _odds(split: Split) -> float:
    negatives, positives = split.classes[0]
    return positives / negatives
