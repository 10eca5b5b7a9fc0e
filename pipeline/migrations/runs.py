"""Going on from the runs of earlier releases, which had other defaults and no record of rows."""

from collections.abc import Iterable, Mapping
from typing import Any

from prectr.pipeline.checkpoint.run_dir import RunDir, RunManifest
from prectr.pipeline.config.stage import FINETUNE
from prectr.pipeline.data import learnt
from prectr.pipeline.io import storage


def former_defaults(runs: Iterable[str]) -> dict[str, Any]:
    """Return the settings that a study's runs took by default, where the default was another."""
    # A run that calibrates is newer, and may list a named model among its defaults.
    return {
        key: manifest.defaults[key]
        for manifest in map(RunManifest.load, filter(RunManifest.is_in, runs))
        if (key := "finetune.reuse" if manifest.calibrates else "model.name") in manifest.defaults
    }


def repeats_unrecorded_rows(source: RunDir, request: Mapping[str, Any]) -> bool:
    """Tell whether a model without a record of its rows is given one of its files again."""
    old = RunManifest.load(source.folder).inputs.get("train files", ())
    has_record = storage.exists(storage.join(source.stage_path(FINETUNE), learnt.FILE))
    return (
        not has_record
        and source.finished(FINETUNE)
        and bool({*old} & {*request.get("train files", ())})
    )


def former_split(source: RunDir, request: Mapping[str, Any]) -> dict[str, str]:
    """Return the settings that split such a model's own files as they were, where they differ.

    Only that split holds out rows that the model has not learnt.
    """
    is_same = RunManifest.load(source.folder).inputs.get("train files") == request.get(
        "train files"
    )
    if not (is_same and repeats_unrecorded_rows(source, request)):
        return {}
    return {name: "" for name in ("split_by", "split_group") if f"data.{name}" not in request}
