"""The verbs that train or evaluate. Every rank runs them."""

import gc
import json
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import Any

from prectr.modules.batch import Batch
from prectr.modules.objective import Outcome
from prectr.pipeline import storage
from prectr.pipeline.config import (
    NO_PRETRAINING,
    Config,
    first_difference,
    make_config,
    overridden,
    typed,
)
from prectr.pipeline.console import say
from prectr.pipeline.data.dataset import Prepared, Rows, open_splits
from prectr.pipeline.data.encoder import Encoder
from prectr.pipeline.data.prepare import Preparation
from prectr.pipeline.defaults import Size, for_size
from prectr.pipeline.errors import UserError
from prectr.pipeline.grouping import GroupedAuc, grouping_field
from prectr.pipeline.inheritance import Source, inherited_settings, source_to_update, start_from
from prectr.pipeline.models import resolve, served
from prectr.pipeline.planning import Cluster, check_device
from prectr.pipeline.run import DATA, RESULT, SAMPLE, Run
from prectr.pipeline.sample import Sampler
from prectr.pipeline.stages import run_stage
from prectr.pipeline.suitability import check_suitable
from prectr.pipeline.trainer import Trainer
from prectr.pipeline.weights import Weights, load_weights
from prectr.pipeline.world import World

Paths = Mapping[str, Sequence[str]]
"""Files by split, or one prepared folder as the `train` entry."""
Given = Mapping[str, Any]
"""What the user set, by dotted key."""
Result = dict[str, Any]


def fit(paths: Paths, given: Given, out: str, world: World, tests: bool = True) -> Result:
    """Prepare, pretrain, finetune and test. Stages that `out` has finished are not run again."""
    with Run(out) as run:
        config, splits = _set_up(run, paths, given, world, finetunes=True)
        pretrains = _pretrains(config)
        if pretrains and not world.once(lambda: run.finished("finetune")):
            _pretrain(run, config, splits, world)
        _finetune(run, config, splits, Source(run, "pretrain") if pretrains else None, world)
        return _result(run, config, splits, world) if tests else {}


def pretrain(paths: Paths, given: Given, out: str, world: World) -> None:
    if not _pretrains(make_config(given)):
        raise UserError("With pretrain.objective=none there is nothing to pretrain.")
    with Run(out) as run:
        _pretrain(run, *_set_up(run, paths, given, world, finetunes=False), world)
    say(f"The pretrained backbone is in {out}.")


def finetune(
    paths: Paths, given: Given, pretrained: str, out: str, world: World, tests: bool = True
) -> Result:
    """Finetune and test another run's backbone, on new data or on that run's own."""
    source = Source(Run(pretrained), "pretrain")
    world.once(lambda: source.run.require("pretrain"))
    paths = paths if paths.get("train") else {**paths, "train": [source.run.data]}
    return _fit_from(source, paths, given, out, world, tests)


def update(paths: Paths, given: Given, init_from: str, out: str, world: World) -> Result:
    """Go on from another run on new data, whose new values join its vocabulary."""
    source = world.once(lambda: source_to_update(init_from, given))
    kept = "model and optimizer" if source.continues else "backbone, under a new head"
    say(f"Starting from {source.folder}, with its {kept}.")
    return _fit_from(source, paths, given, out, world, tests=True)


def _fit_from(
    source: Source, paths: Paths, given: Given, out: str, world: World, tests: bool
) -> Result:
    given = world.once(lambda: inherited_settings(source, given, out))
    with Run(out) as run:
        config, splits = _set_up(run, paths, given, world, finetunes=True, source=source)
        _finetune(run, config, splits, source, world)
        return _result(run, config, splits, world) if tests else {}


def evaluate(folder: str, files: Sequence[str], given: Given, world: World) -> Result:
    """A finished run's metrics on labelled files, or on its own valid and test rows."""
    run = Run(folder)
    run.require("finetune")
    config = make_config(overridden(run.config.flat(), given))
    if not files or prepared_folder({"train": files}):
        data = files[0] if files else run.data
        check_labelled(data)
        return _test(run, config, open_splits(data), world)
    settings = config.data.model_copy(update={"split_by": None})
    with tempfile.TemporaryDirectory(prefix="prectr-") as scratch:

        def encode() -> str:
            Preparation({"test": files}, settings, True, Encoder.load(folder)).write(scratch)
            return scratch

        return _test(run, config, open_splits(world.once(encode, per_host=True)), world)


def _pretrains(config: Config) -> bool:
    return config.pretrain.objective != NO_PRETRAINING


def prepared_folder(paths: Paths) -> str | None:
    every = [path for group in paths.values() for path in group]
    prepared = [path for path in every if Prepared.is_in(path)]
    if prepared and len(every) > 1:
        raise UserError(f"{prepared[0]} is a prepared folder, with its own splits. Give it alone.")
    return prepared[0] if prepared else None


def _data_settings(flat: Given) -> dict[str, Any]:
    return {key: value for key, value in flat.items() if key.startswith("data.")}


def load_prepared(data: str, given: Given, start: Weights | None = None) -> Prepared:
    """Unless the user's settings, or the weights to start from, ask for other data."""
    prepared = Prepared.load(data)
    stored = _data_settings(prepared.request)
    asked = {k: v for k, v in _data_settings(make_config(given).flat()).items() if k in given}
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


def _set_up(
    run: Run,
    paths: Paths,
    given: Given,
    world: World,
    finetunes: bool,
    source: Source | None = None,
) -> tuple[Config, dict[str, Rows]]:
    """All that comes before training, and so every check of the user's input."""
    defaults = world.once(run.kept_defaults)
    config = resolve(make_config({**defaults, **given}))
    check_device(config.tables, world.device.type)
    if not config.finetune.epochs and not (source and source.continues):
        raise UserError("finetune.epochs=0 needs --init-from, and a finished model of this label.")
    start = world.once(lambda: Weights.load(source.folder)) if source else None
    inputs = {"starting weights": sorted(start.digests.values())} if start else {}
    if data := world.once(lambda: prepared_folder(paths) or ""):
        prepared = world.once(lambda: load_prepared(data, given, start))
        given = {**given, **_data_settings(prepared.request)}
        config = resolve(make_config({**defaults, **given}))
        world.once(lambda: run.begin(config, inputs | prepared.request, storage.absolute(data)))
    else:
        data, encoder = run.path(DATA), Encoder.load(source.run.folder) if source else None
        grows = bool(source and source.grows)
        preparation = Preparation(paths, config.data, finetunes, encoder, world, grows)
        inputs |= preparation.request
        world.once(lambda: run.begin(config, inputs, DATA))
        if not preparation.is_in(data):
            preparation.write(data)
    splits, cluster = open_splits(data), Cluster.of(world)
    runs = {"pretrain": _pretrains(config) and not source, "finetune": finetunes}
    settled = world.once(run.settled)
    new = [stage for stage in runs if runs[stage] and stage not in settled]
    fresh = for_size(make_config(given), Size.of(splits), new)
    if chosen := [f"{key}={typed(value)}" for key, value in fresh.items() if key not in given]:
        say(f"Chosen for {len(splits['train']):,} training rows: {' '.join(chosen)}")
    config = resolve(make_config({**defaults, **fresh, **given}))
    world.once(lambda: run.adopt(config, defaults | fresh))

    def check() -> None:
        if finetunes:
            check_labelled(data)
            check_label_fraction(splits["train"], config.finetune.label_fraction)
            grouping_field(config, splits["train"].schema)
        stages = [stage for stage in runs if runs[stage] and not run.finished(stage)]
        check_suitable(config, stages, splits["train"].schema, cluster)
        if not run.finished("pretrain") and not run.finished("finetune"):
            Encoder.copy(data, run.folder)

    world.once(check)
    return config, splits


def check_label_fraction(train: Rows, fraction: float) -> None:
    rows, seen = train.share(fraction), set()
    for labels in rows.labels():
        seen |= {labels.min(), labels.max()}
        if len(seen) == 2:
            return
    raise UserError(
        f"finetune.label_fraction={fraction} leaves one class, in {len(rows):,} training rows."
        " Raise it."
    )


def _is_done(run: Run, stage: str, world: World) -> bool:
    done = world.once(lambda: run.finished(stage))
    if done:
        say(f"{stage}: already finished in {run.folder}")
    return done


def _new_trainer(config: Config, stage: str, rows: Rows, world: World) -> Trainer:
    gc.collect()  # the last stage's tables lie in reference cycles, and both may not fit
    return Trainer(config, stage, rows.schema, len(rows), world)


def _pretrain(run: Run, config: Config, splits: Mapping[str, Rows], world: World) -> None:
    if not _is_done(run, "pretrain", world):
        rows = splits["train"] + splits["unlabelled"] if "unlabelled" in splits else splits["train"]
        run_stage(
            _new_trainer(config, "pretrain", rows, world), rows, splits.get("valid"), run.folder
        )


def _finetune(
    run: Run, config: Config, splits: Mapping[str, Rows], source: Source | None, world: World
) -> None:
    if not _is_done(run, "finetune", world):
        train = splits["train"].share(config.finetune.label_fraction)
        trainer = _new_trainer(config, "finetune", train, world)
        if source:
            start_from(source, trainer, run.folder, train.schema)
        if source and source.continues:
            before = trainer.evaluate(splits["valid"])["auc"]
            say(f"finetune: valid_auc {before:.4f} before the first step")
        run_stage(trainer, train, splits["valid"], run.folder, config.finetune.patience)


def _result(run: Run, config: Config, splits: Mapping[str, Rows], world: World) -> Result:
    path = run.path(RESULT)
    if not world.once(lambda: storage.exists(path)):
        epoch = Weights.load(run.path("finetune")).epoch
        sampler = Sampler(splits["test"])
        tested = _test(run, config, splits, world, sampler)
        sampler.save(run.path(SAMPLE), world)
        tested = {"format_version": 1, **tested, "best_epoch": epoch}
        world.once(lambda: storage.write_json(path, tested))
    result: Result = world.once(lambda: json.loads(storage.read_text(path)))
    return result


def _test(
    run: Run,
    config: Config,
    splits: Mapping[str, Rows],
    world: World,
    sampler: Sampler | None = None,
) -> Result:
    """The saved model is the one measured."""
    field = grouping_field(config, splits["test"].schema)
    trainer = _new_trainer(served(config), "finetune", splits["test"], world)
    fingerprint = splits["test"].schema.fingerprint
    world.each(lambda: load_weights(trainer.model, run.path("finetune"), fingerprint))

    def measure(split: str) -> dict[str, float]:
        with closing(GroupedAuc(field, world)) as grouped:

            def watch(batch: Batch, outcome: Outcome) -> None:
                grouped.add(batch, outcome)
                if sampler and split == "test":
                    sampler.add(batch, outcome)

            return trainer.evaluate(splits[split], watch) | grouped.result()

    return {split: measure(split) for split in ("valid", "test") if split in splits}
