"""A study's folder: one prepared data set, and runs that are named by a digest of their settings.

So no work is done twice, and a changed command never finds another's result. Every rank makes
the same calls.
"""

import hashlib
import json
import logging
import os
import re
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any, ClassVar

from prectr.pipeline.checkpoint.manifests import BlendScore, Weights
from prectr.pipeline.checkpoint.run_dir import DATA, REPORTS, RESULT, RUN, RunDir, RunManifest
from prectr.pipeline.config.changes import first_difference, is_finetuning_only, on_resume
from prectr.pipeline.config.defaults import DataSize, blends
from prectr.pipeline.config.loading import Overrides
from prectr.pipeline.config.resolver import resolve
from prectr.pipeline.config.schema import BLEND, Config, OnResume
from prectr.pipeline.config.stage import FINETUNE, PRETRAIN, Stage
from prectr.pipeline.config.validation import make_config
from prectr.pipeline.data.dataset import Prepared, open_splits
from prectr.pipeline.data.prepare.parts import PREPARED_FILES
from prectr.pipeline.data.prepare.preparation import Preparation
from prectr.pipeline.distributed.context import DistributedContext
from prectr.pipeline.errors import Diverged, UserError
from prectr.pipeline.io import drafts, outputs, storage
from prectr.pipeline.io.lock import locked
from prectr.pipeline.io.manifest import Manifest
from prectr.pipeline.io.record import RECORD, recording
from prectr.pipeline.jobs import train
from prectr.pipeline.jobs.evaluate import Result
from prectr.pipeline.jobs.inputs import (
    Paths,
    check_label_fraction,
    check_labelled,
    load_prepared,
    prepared_folder,
    raw_inputs,
)
from prectr.pipeline.metrics.gauc import find_grouping
from prectr.pipeline.migrations.adoption import adopt
from prectr.pipeline.migrations.runs import former_defaults
from prectr.pipeline.report.diagnostics import stage_lines
from prectr.pipeline.sharding.planner import Cluster
from prectr.pipeline.study.eta import EtaEstimator
from prectr.pipeline.training.preflight import check_suitable

logger = logging.getLogger(__name__)

BEST, TRIALS = "best.toml", "trials.json"
_BACKBONES, _RUNS, _SCORES = "backbones", "runs", "scores"


class _StudyManifest(Manifest):
    FILE: ClassVar[str] = "study.json"
    inputs: dict[str, Any]


_FILES = (BEST, TRIALS, *REPORTS, _StudyManifest.FILE, RunManifest.FILE)
_STUDY = outputs.FolderKind(".prectr-study", (DATA, _BACKBONES, _RUNS, _SCORES, *_FILES))


class Score(Manifest):
    """What stays of a trial when its weights are gone."""

    FILE: ClassVar[str] = "score.json"
    run: str
    """The name of the trial's run folder."""
    auc: float | None
    """The AUC is the best epoch's, on validation rows. It is None if the loss was not finite."""
    logloss: float | None
    seconds: float
    """The seconds that finetuning took."""


class Study(ExitStack):
    """Run trials in one folder. As a context, it releases the lock that `begin` took."""

    def __init__(self, folder: str, context: DistributedContext) -> None:
        super().__init__()
        self.folder, self.context, self.clock = folder, context, EtaEstimator()
        self._timed: set[str] = set()

    def path(self, *names: str) -> str:
        return storage.join(self.folder, *names)

    def begin(self, paths: Paths, overrides: Mapping[str, Any], results: Sequence[str]) -> None:
        """Take the folder and prepare the data, for a command that will write `results` in it."""
        self._record = self.enter_context(recording(self.folder))
        context, config = self.context, resolve(overrides).config
        ready = context.on_rank0(lambda: prepared_folder(paths) or "")
        self.data = ready or self.path(DATA)
        if ready:
            inputs = context.on_rank0(lambda: load_prepared(ready, overrides)).request
            context.on_rank0(lambda: self._take(inputs, [], results))
        else:
            preparation = Preparation(
                paths, config.data, True, group=context, for_metrics=config.metrics.columns
            )
            inputs = preparation.request
            files = context.on_rank0(
                lambda: raw_inputs(paths, preparation, self.folder, _STUDY.names)
            )
            context.on_rank0(lambda: self._take(inputs, files, results))
            if not preparation.is_in(self.data):
                context.on_rank0(
                    lambda: outputs.check_free(self._record, self.data, PREPARED_FILES)
                )
                preparation.write(self.data)
            else:
                preparation.clear_leftovers(self.data)
        context.on_rank0(lambda: check_labelled(self.data))
        self.prepared, splits = Prepared.load(self.data), open_splits(self.data)
        self._train, self._cluster = splits["train"], Cluster.of(context)
        self._size = DataSize.of(splits, context.gpus)

    def config(self, overrides: Mapping[str, Any]) -> Config:
        return resolve(overrides).with_data(self._size).config

    def _take(
        self, inputs: dict[str, Any], raw_files: Sequence[str], results: Sequence[str]
    ) -> None:
        self.enter_context(locked(self.folder))
        has_runs = any(storage.names_in(self.path(name)) for name in (_RUNS, _BACKBONES))
        if has_runs and _StudyManifest.is_in(self.folder):
            old = _StudyManifest.load(self.folder).inputs
            if changed := first_difference(old, inputs):
                raise UserError(
                    f"{self.folder} holds a study of other data ({changed}). Choose another --out."
                )
        outputs.claim(self.folder, _STUDY, adopt, raw_files)
        folders = (f"{name}/" for name in (_BACKBONES, _RUNS, _SCORES))
        outputs.check_free(self._record, self.folder, (_StudyManifest.FILE, *folders, *results))
        _StudyManifest(inputs=inputs).save(self.folder)

    def check(self, overrides: Mapping[str, Any]) -> None:
        config, schema = self.config(overrides), self._train.schema

        def check() -> None:
            check_label_fraction(self._train, config.finetune.label_fraction)
            find_grouping(config, schema, self.data)
            check_suitable(config, config.stages, schema, self._cluster)

        self.context.on_rank0(check)

    def backbone(self, overrides: Mapping[str, Any]) -> RunDir | None:
        """Return the run that these settings pretrain in, which all their finetunings share."""
        if not make_config(overrides).pretrains:
            return None
        return RunDir(self.path(_BACKBONES, _name(self.config(overrides), PRETRAIN)))

    def trial(self, kind: str, title: str, overrides: Mapping[str, Any]) -> Score:
        """Train with these settings, or recall their score. A trial never reads a test row."""
        name = _name(self.config(overrides), FINETUNE)
        folder = self.path(_SCORES, name)
        if self.context.on_rank0(lambda: Score.is_in(folder)):
            score = self.context.on_rank0(lambda: Score.load(folder))
            self._pretrained(overrides, 0)
            self.clock.finish(kind, score.seconds)
            return score
        try:
            run, _ = self._run(kind, title, overrides, tests=False)
            score = self.context.on_rank0(lambda: _score(run))
            logger.info(f"validation AUC {score.auc:.4f}")
        except Diverged:
            logger.info("The loss is not finite, so this trial is lost.")
            score = Score(run=name, auc=None, logloss=None, seconds=0)
        self.context.on_rank0(lambda: score.save(folder))
        return score

    def tested(self, kind: str, title: str, overrides: Mapping[str, Any]) -> tuple[RunDir, Result]:
        return self._run(kind, title, overrides, tests=True)

    def discard(self, score: Score) -> None:
        """Delete a beaten trial's run, unless a comparison has tested it."""
        run = RunDir(self.path(_RUNS, score.run))

        def remove() -> None:
            if score.run not in storage.names_in(self.path(_RUNS)):
                return
            is_linked = self._record.link_on_way_to(run.folder)
            if not is_linked and not storage.exists(run.path(RESULT)):
                _delete_run(run)

        self.context.on_rank0(remove)

    def _run(
        self, kind: str, title: str, overrides: Mapping[str, Any], tests: bool
    ) -> tuple[RunDir, Result]:
        logger.info(f"\n{title} ({self.clock})")
        paths, context, backbone = {"train": [self.data]}, self.context, self.backbone(overrides)
        run = RunDir(self.path(_RUNS, _name(self.config(overrides), FINETUNE)))
        if backbone:
            start = time.monotonic()
            if not context.on_rank0(lambda: backbone.finished(PRETRAIN)):
                train.pretrain(paths, _for_pretraining(overrides), backbone.folder, context)
            self._pretrained(overrides, time.monotonic() - start)
        start = time.monotonic()
        overrides = Overrides(overrides) | {"finetune.refit": False}  # A study only measures.
        if backbone:
            result = train.finetune(
                paths, overrides, backbone.folder, run.folder, context, tests, as_fit=True
            )
        else:
            result = train.fit(paths, overrides, run.folder, context, tests)
        self._finished(kind, run, FINETUNE, time.monotonic() - start)
        return run, result

    def _pretrained(self, overrides: Mapping[str, Any], seconds: float) -> None:
        backbone = self.backbone(overrides)
        if backbone and backbone.folder not in self._timed:
            self._timed.add(backbone.folder)
            self._finished(pretraining_kind(overrides), backbone, PRETRAIN, seconds)

    def _finished(self, kind: str, run: RunDir, stage: Stage, seconds: float) -> None:
        """Tell the clock of a finished job, which took longer than `seconds` if it was resumed."""
        self.clock.finish(kind, max(seconds, self.context.on_rank0(lambda: seconds_of(run, stage))))


def _delete_run(run: RunDir) -> None:
    """Delete prectr's files in a run. If a user's files stay, so do the marker and the record."""
    with recording(run.folder) as record:
        if record.header() is None and storage.exists(run.path(RUN.marker)):
            adopt(record)
            record.begin()
        # Without its manifest, what a crash leaves is an unfinished run.
        record.remove(storage.join(run.stage_path(FINETUNE), Weights.FILE))
        drafts.sweep(run.folder)
        # The run's manifest goes after its stages, which cannot be resumed without it.
        names = sorted(storage.names_in(run.folder), key=lambda name: name == RunManifest.FILE)
        for name in names:
            if name not in (RUN.marker, RECORD):
                record.remove(run.path(name))
        if set(storage.names_in(run.folder)) <= {RUN.marker, RECORD}:
            record.remove(run.path(RUN.marker))
            record.erase()


def with_its_defaults(folder: str, overrides: Mapping[str, Any]) -> Overrides:
    """Add what a study's runs took by default, where the default was another then."""
    runs = (
        storage.join(folder, kind, name)
        for kind in (_BACKBONES, _RUNS)
        for name in storage.names_in(storage.join(folder, kind))
    )
    return Overrides(former_defaults(runs)) | overrides


def pretraining_kind(overrides: Mapping[str, Any]) -> str:
    config = make_config(overrides)
    return f"pretraining {config.model.name} by {config.pretrain.objective}"


def seconds_of(run: RunDir | None, stage: Stage) -> float:
    lines = stage_lines(run, stage) if run else []
    blend = _blend_score(run) if run and stage.supervised else None
    return float(lines[-1]["seconds"]) + (blend.seconds if blend else 0) if lines else 0.0


def _blend_score(run: RunDir) -> BlendScore | None:
    folder = run.stage_path(FINETUNE)
    return BlendScore.load(folder) if BlendScore.is_in(folder) else None


def _for_pretraining(overrides: Mapping[str, Any]) -> dict[str, Any]:
    return {k: v for k, v in overrides.items() if not is_finetuning_only(k)}


def _name(config: Config, stage: Stage) -> str:
    flat: Mapping[str, Any] = config.flat()
    flat = flat if stage.supervised else _for_pretraining(flat)
    counted = {
        key: value
        for key, value in flat.items()
        if on_resume(key) is not OnResume.FREE and not key.startswith(("data.", "finetune.reuse"))
    }
    if stage.supervised and config.pretrains and blends(config):
        counted["finetune.reuse"] = BLEND
    digest = hashlib.sha256(json.dumps(counted, sort_keys=True).encode()).hexdigest()[:12]
    parts = flat["model.name"], flat["pretrain.objective"], flat.get("finetune.objective")
    return re.sub(r"\W+", "-", "-".join(filter(None, (*parts, f"seed{flat['seed']}", digest))))


def _score(run: RunDir) -> Score:
    epochs = [line for line in stage_lines(run, FINETUNE) if "valid_auc" in line]
    best = max(epochs, key=lambda line: line["valid_auc"])
    blend = _blend_score(run)
    return Score(
        run=os.path.basename(run.folder),
        auc=blend.auc if blend and blend.auc else best["valid_auc"],
        logloss=blend.logloss if blend else best["valid_logloss"],
        seconds=seconds_of(run, FINETUNE),
    )
