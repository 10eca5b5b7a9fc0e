"""The data that a job was given: raw files or a prepared folder, and the checks that it passes."""

import logging
from collections.abc import Collection, Mapping, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from prectr.pipeline.config.changes import first_difference
from prectr.pipeline.config.loading import Overrides
from prectr.pipeline.config.schema import Config
from prectr.pipeline.config.validation import make_config
from prectr.pipeline.data.dataset import Dataset, Prepared
from prectr.pipeline.data.prepare.preparation import Preparation
from prectr.pipeline.errors import UserError, quoted
from prectr.pipeline.io import outputs

if TYPE_CHECKING:  # Importing torch would add seconds to `prepare`.
    from prectr.pipeline.checkpoint.manifests import Weights

logger = logging.getLogger(__name__)

_STRAY_SHARE = 0.1

Paths = Mapping[str, Sequence[str]]
"""Files by split, with any `events`, or one prepared folder as the `train` entry."""
Splits = Mapping[str, Dataset]


def prepared_folder(paths: Paths) -> str | None:
    """Return the prepared folder among the paths, or None if they are raw files."""
    every = [path for of_split in paths.values() for path in of_split]
    prepared = [path for path in every if Prepared.is_in(path)]
    if prepared and len(every) > 1:
        raise UserError(f"{prepared[0]} is a prepared folder, with its own splits. Give it alone.")
    return prepared[0] if prepared else None


def raw_inputs(
    paths: Paths, preparation: Preparation, out: str, written: Collection[str]
) -> list[str]:
    """Return the raw files, unless writing the names `written` in `out` would harm any of them."""
    files = [file for of_split in preparation.paths.values() for file in of_split]
    files += preparation.events
    named = {path for of_split in paths.values() for path in of_split}
    outputs.check_not_replaced(files, out, written)
    outputs.check_still_found(named, files, out)
    return files


def config_files(overrides: Mapping[str, Any]) -> set[str]:
    """Return the files that any of the settings were read from."""
    origins = Overrides(overrides).origins.values()
    return {origin.name for origin in origins if origin.is_stored}


def data_settings(flat: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in flat.items() if key.startswith("data.")}


def load_prepared(
    data: str, overrides: Mapping[str, Any], start: "Weights | None" = None
) -> Prepared:
    """Open a prepared folder, unless the settings or the starting weights ask for other data."""
    prepared = Prepared.load(data)
    stored, spelt_alike = data_settings(prepared.request), make_config(overrides).flat()
    asked = {key: value for key, value in data_settings(spelt_alike).items() if key in overrides}
    if start and prepared.fingerprint != start.fingerprint:
        raise UserError(
            f"{data} has another vocabulary than the run to start from. Give raw files."
        )
    if changed := first_difference(stored, stored | asked):
        raise UserError(f"{data} is already prepared: {changed}. Give the raw files.")
    return prepared


def check_labelled(data: str) -> None:
    if not Prepared.load(data).labelled:
        raise UserError(f"{data} has no labels. Give labelled files, and --label.")


def check_funnel(train: Dataset, config: Config) -> None:
    """Refuse labels of which ESMM rules many out, and warn of a few, in a sample of the rows."""
    if config.finetune.head != "esmm":
        return
    labels = next(train.targets()).labels
    for number, (earlier, later) in enumerate(pairwise(map(quoted, train.schema.labels))):
        positive = labels[:, number + 1] == 1
        if (alone := labels[positive, number] == 0).any():
            fault = (
                f"{alone.mean():.1%} of the rows with {later} have no {earlier}, though"
                " finetune.head=esmm takes each label to follow the one before it. Check the order"
                " of the labels, or choose another head."
            )
            if alone.mean() > _STRAY_SHARE:
                raise UserError(fault)
            logger.warning(fault)


def check_label_fraction(train: Dataset, fraction: float) -> None:
    rows, seen = train.share(fraction), set()
    for labels, weights, _ in rows.targets():
        first = labels[:, 0] if weights is None else labels[weights > 0, 0]
        seen |= {value for value in (0, 1) if value in first}
        if len(seen) == 2:
            return
    raise UserError(
        f"finetune.label_fraction={fraction} leaves one class, in {len(rows):,} training rows."
        " Raise it."
    )
