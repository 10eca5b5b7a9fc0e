"""`pretrain.objective=auto`: whether a run pretrains, or holds a trial to find out.

Pretraining can only add what the labelled rows do not teach. Where nearly every row has a label and
there are many, it costs several times as much as training from scratch and gains nothing, so it is
left out at once. Elsewhere both ways train, and the validation rows decide.
"""

import logging
from collections.abc import Mapping
from typing import Any

from prectr.pipeline.checkpoint.run_dir import Choice, RunDir, RunManifest
from prectr.pipeline.config.defaults import DataSize, blends
from prectr.pipeline.config.loading import Overrides
from prectr.pipeline.config.resolver import Resolution
from prectr.pipeline.config.schema import AUTO, NO_PRETRAINING, OBJECTIVE, Config, normal_name
from prectr.pipeline.config.stage import FINETUNE, PRETRAIN
from prectr.pipeline.config.validation import make_config
from prectr.pipeline.jobs.inputs import Splits

logger = logging.getLogger(__name__)

FEW_LABELS = 10_000
"""Fewer labelled rows than this get a trial, even if no row lacks a label."""
MANY_UNLABELLED = 0.5
"""The unlabelled rows for each labelled one from which there is a trial."""


def is_automatic(overrides: Mapping[str, Any]) -> bool:
    """Tell whether the settings leave it to `fit` whether to pretrain."""
    if OBJECTIVE in overrides:
        is_frozen = make_config(overrides).finetune.freeze != "none"
        return normal_name(overrides[OBJECTIVE]) == AUTO and not is_frozen
    return not any(key.startswith("pretrain.") or key == "finetune.freeze" for key in overrides)


def stored_choice(run: RunDir) -> Choice | None:
    return RunManifest.load(run.folder).choice if RunManifest.is_in(run.folder) else None


def kept_choice(run: RunDir, overrides: Mapping[str, Any]) -> Choice | None:
    """Return the choice that a resume goes on with. Naming RFD calls an unfinished trial off."""
    choice = stored_choice(run)
    return choice if choice and (choice.objective or is_automatic(overrides)) else None


def as_chosen(overrides: Mapping[str, Any], choice: Choice | None) -> Overrides:
    """Name the objective that was chosen. Until there is one, the settings are those of RFD."""
    return Overrides(overrides) | (
        {OBJECTIVE: choice.objective} if choice and choice.objective else {}
    )


def choose(run: RunDir, settings: Resolution, splits: Splits, gpus: int) -> Choice | None:
    """Store what the data's size says, unless the run has saved work, and return the choice.

    Saved work without a choice is that of a run which named RFD, or had it by default.
    """
    manifest = RunManifest.load(run.folder)
    if not run.begun_stages():
        size = DataSize.of(splits, gpus)
        objective, reason = by_size(settings.config, size)
        sized = settings.with_data(size, [PRETRAIN]).config
        if objective is None and blends(sized):  # A blend holds its own trial.
            objective = sized.pretrain.objective
        if not any(field.is_corrupted for field in splits["train"].schema.fields):
            objective = NO_PRETRAINING
            reason = "the data has only vectors, which RFD cannot replace"
        pretraining = {
            key: value
            for key, value in sized.flat().items()
            if key.startswith("pretrain.") or key == "tables.shared"
        }
        manifest.choice = Choice(objective=objective, reason=reason, pretraining=pretraining)
        manifest.save(run.folder)
    if manifest.choice:
        announce(manifest.choice)
    return manifest.choice


def by_size(config: Config, size: DataSize) -> tuple[str | None, str]:
    """Return the objective, unless only a trial can tell, and the reason."""
    labelled = size.rows(config, FINETUNE)
    unlabelled = size.rows(config, PRETRAIN) - labelled
    rows = f"{labelled:,} training rows have a label and {unlabelled:,} have none"
    if labelled < FEW_LABELS or unlabelled >= MANY_UNLABELLED * labelled:
        return None, rows
    return NO_PRETRAINING, f"{rows}, and with so many labels pretraining seldom pays"


def announce(choice: Choice) -> None:
    if choice.objective is None:
        outcome = "tries both rfd and none, and lets the validation rows decide"
    else:
        outcome = f"chose {choice.objective}"
    logger.info(f"{OBJECTIVE}={AUTO} {outcome}: {choice.reason}.")
