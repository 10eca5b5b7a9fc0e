"""A study's folder: one prepared data set, and runs that are named by a digest of their settings.

So no work is done twice, and a changed command never finds another's result. Every rank makes
the same calls.
"""

import hashlib
import json
import os
import re
import time
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any, ClassVar

from prectr.pipeline import jobs, storage
from prectr.pipeline.config import NO_PRETRAINING, Config, first_difference, make_config
from prectr.pipeline.console import say
from prectr.pipeline.data.dataset import Prepared, open_splits
from prectr.pipeline.data.prepare import Preparation
from prectr.pipeline.defaults import Size
from prectr.pipeline.errors import Diverged, UserError
from prectr.pipeline.grouping import grouping_field
from prectr.pipeline.lock import locked
from prectr.pipeline.models import resolve, sized
from prectr.pipeline.planning import Cluster
from prectr.pipeline.report.diagnostics import stage_lines
from prectr.pipeline.run import DATA, FREE, REPORTS, RESULT, Record, Run
from prectr.pipeline.study.clock import Clock
from prectr.pipeline.suitability import check_suitable
from prectr.pipeline.weights import Weights
from prectr.pipeline.world import World

BEST, TRIALS = "best.toml", "trials.json"
_BACKBONES, _RUNS, _SCORES = "backbones", "runs", "scores"


class _Record(storage.Manifest):
    FILE: ClassVar[str] = "study.json"
    inputs: dict[str, Any]


class Score(storage.Manifest):
    """What stays of a trial when its weights are gone."""

    FILE: ClassVar[str] = "score.json"
    run: str
    """The name of its folder."""
    auc: float | None
    """On the validation rows, at the best epoch. None if the loss was not finite."""
    logloss: float | None
    seconds: float
    """Of finetuning."""


class Study(ExitStack):
    """As a context, it releases the folder that `begin` took."""

    def __init__(self, folder: str, world: World) -> None:
        super().__init__()
        self.folder, self.world, self.clock = folder, world, Clock()
        self._timed: set[str] = set()

    def path(self, *names: str) -> str:
        return storage.join(self.folder, *names)

    def begin(self, paths: jobs.Paths, given: jobs.Given) -> None:
        world, config = self.world, resolve(make_config(given))
        ready = world.once(lambda: jobs.prepared_folder(paths) or "")
        self.data = ready or self.path(DATA)
        if ready:
            inputs = world.once(lambda: jobs.load_prepared(ready, given)).request
            world.once(lambda: self._take(inputs))
        else:
            preparation = Preparation(paths, config.data, True, team=world)
            inputs = preparation.request
            world.once(lambda: self._take(inputs))
            if not preparation.is_in(self.data):
                preparation.write(self.data)
        world.once(lambda: jobs.check_labelled(self.data))
        self.prepared, splits = Prepared.load(self.data), open_splits(self.data)
        self._train, self._size, self._cluster = splits["train"], Size.of(splits), Cluster.of(world)

    def config(self, given: jobs.Given) -> Config:
        return sized(given, self._size)

    def _take(self, inputs: dict[str, Any]) -> None:
        self.enter_context(locked(self.folder))
        if storage.names_in(self.path(_RUNS)) or storage.names_in(self.path(_BACKBONES)):
            old = _Record.load(self.folder).inputs if _Record.is_in(self.folder) else inputs
            if changed := first_difference(old, inputs):
                raise UserError(
                    f"{self.folder} holds a study of other data ({changed}). Choose another --out."
                )
        own = (DATA, _BACKBONES, _RUNS, _SCORES, BEST, TRIALS, *REPORTS, _Record.FILE)
        storage.claim(self.folder, (*own, Record.FILE), marker=".prectr-study")
        _Record(inputs=inputs).save(self.folder)

    def check(self, given: jobs.Given) -> None:
        config, schema = self.config(given), self._train.schema
        stages = ["pretrain"] * (config.pretrain.objective != NO_PRETRAINING) + ["finetune"]

        def check() -> None:
            jobs.check_label_fraction(self._train, config.finetune.label_fraction)
            grouping_field(config, schema)
            check_suitable(config, stages, schema, self._cluster)

        self.world.once(check)

    def backbone(self, given: jobs.Given) -> Run | None:
        """The run that these settings pretrain in, which all their finetunings share."""
        if make_config(given).pretrain.objective == NO_PRETRAINING:
            return None
        return Run(self.path(_BACKBONES, _name(self.config(given), "pretrain")))

    def trial(self, kind: str, title: str, given: jobs.Given) -> Score:
        """It never reads a test row."""
        name = _name(self.config(given), "finetune")
        folder = self.path(_SCORES, name)
        if self.world.once(lambda: Score.is_in(folder)):
            score = self.world.once(lambda: Score.load(folder))
            self._pretrained(given, 0)
            self.clock.finish(kind, score.seconds)
            return score
        try:
            run, _ = self._run(kind, title, given, tests=False)
            score = self.world.once(lambda: _score(run))
            say(f"validation AUC {score.auc:.4f}")
        except Diverged:
            say("The loss is not finite, so this trial is lost.")
            score = Score(run=name, auc=None, logloss=None, seconds=0)
        self.world.once(lambda: score.save(folder))
        return score

    def tested(self, kind: str, title: str, given: jobs.Given) -> tuple[Run, jobs.Result]:
        return self._run(kind, title, given, tests=True)

    def discard(self, score: Score) -> None:
        """A beaten trial's run, unless a comparison has tested it."""
        run = Run(self.path(_RUNS, score.run))

        def remove() -> None:
            if not storage.exists(run.path(RESULT)):
                # Without its manifest, what a crash leaves is an unfinished run.
                storage.remove(storage.join(run.path("finetune"), Weights.FILE))
                storage.remove(run.folder)

        self.world.once(remove)

    def _run(
        self, kind: str, title: str, given: jobs.Given, tests: bool
    ) -> tuple[Run, jobs.Result]:
        say(f"\n{title} ({self.clock})")
        paths, world, backbone = {"train": [self.data]}, self.world, self.backbone(given)
        run = Run(self.path(_RUNS, _name(self.config(given), "finetune")))
        if backbone:
            start = time.monotonic()
            if not world.once(lambda: backbone.finished("pretrain")):
                jobs.pretrain(paths, _for_pretraining(given), backbone.folder, world)
            self._pretrained(given, time.monotonic() - start)
        start = time.monotonic()
        if backbone:
            result = jobs.finetune(paths, given, backbone.folder, run.folder, world, tests)
        else:
            result = jobs.fit(paths, given, run.folder, world, tests)
        self._finished(kind, run, "finetune", time.monotonic() - start)
        return run, result

    def _pretrained(self, given: jobs.Given, seconds: float) -> None:
        backbone = self.backbone(given)
        if backbone and backbone.folder not in self._timed:
            self._timed.add(backbone.folder)
            self._finished(pretraining_kind(given), backbone, "pretrain", seconds)

    def _finished(self, kind: str, run: Run, stage: str, seconds: float) -> None:
        """A resumed job took longer than it did just now."""
        self.clock.finish(kind, max(seconds, self.world.once(lambda: seconds_of(run, stage))))


def pretraining_kind(given: jobs.Given) -> str:
    config = make_config(given)
    return f"pretraining {config.model.name} by {config.pretrain.objective}"


def seconds_of(run: Run | None, stage: str) -> float:
    lines = stage_lines(run, stage) if run else []
    return float(lines[-1]["seconds"]) if lines else 0.0


def _for_pretraining(given: jobs.Given) -> dict[str, Any]:
    return {k: v for k, v in given.items() if not k.startswith(("finetune.", "metrics."))}


def _name(config: Config, stage: str) -> str:
    flat: Mapping[str, Any] = config.flat()
    flat = _for_pretraining(flat) if stage == "pretrain" else flat
    counted = {key: value for key, value in flat.items() if not key.startswith((*FREE, "data."))}
    digest = hashlib.sha256(json.dumps(counted, sort_keys=True).encode()).hexdigest()[:12]
    parts = flat["model.name"], flat["pretrain.objective"], flat.get("finetune.objective")
    return re.sub(r"\W+", "-", "-".join(filter(None, (*parts, f"seed{flat['seed']}", digest))))


def _score(run: Run) -> Score:
    epochs = [line for line in stage_lines(run, "finetune") if "valid_auc" in line]
    best = max(epochs, key=lambda line: line["valid_auc"])
    return Score(
        run=os.path.basename(run.folder),
        auc=best["valid_auc"],
        logloss=best["valid_logloss"],
        seconds=epochs[-1]["seconds"],
    )
