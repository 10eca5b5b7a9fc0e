"""The verbs that train or evaluate. Every rank runs them."""

import gc
import json
import logging
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import Any

from prectr.modules.batch import Batch
from prectr.modules.objective import ObjectiveOutput
from prectr.pipeline.checkpoint.run_dir import DATA, RESULT, SAMPLE, RunDir
from prectr.pipeline.checkpoint.weights import Weights, load_weights
from prectr.pipeline.config.defaults import Size, for_size
from prectr.pipeline.config.schema import (
    NO_PRETRAINING,
    Config,
    first_difference,
    make_config,
    overridden,
    typed,
)
from prectr.pipeline.data.dataset import Dataset, Prepared, open_splits
from prectr.pipeline.data.features.encoder import Encoder
from prectr.pipeline.data.prepare.preparation import Preparation
from prectr.pipeline.distributed.context import DistributedContext
from prectr.pipeline.errors import UserError
from prectr.pipeline.io import storage
from prectr.pipeline.metrics.gauc import GroupedAuc, grouping_field
from prectr.pipeline.metrics.score_sample import ScoreSampler
from prectr.pipeline.sharding.planner import Cluster, check_device
from prectr.pipeline.training.build import resolve, served
from prectr.pipeline.training.loop import run_stage
from prectr.pipeline.training.preflight import check_suitable
from prectr.pipeline.training.trainer import Trainer
from prectr.pipeline.training.warm_start import (
    WarmStart,
    inherited_settings,
    source_to_update,
    start_from,
)

logger = logging.getLogger(__name__)

Paths = Mapping[str, Sequence[str]]
"""Files by split, or one prepared folder as the `train` entry."""
Overrides = Mapping[str, Any]
"""What the user set, by dotted key."""
Result = dict[str, Any]


def fit(
    paths: Paths, overrides: Overrides, out: str, context: DistributedContext, tests: bool = True
) -> Result:
    """Prepare, pretrain, finetune and test. Stages that `out` has finished are not run again."""
    with RunDir(out) as run:
        config, splits = _set_up(run, paths, overrides, context, finetunes=True)
        pretrains = _pretrains(config)
        if pretrains and not context.on_rank0(lambda: run.finished("finetune")):
            _pretrain(run, config, splits, context)
        _finetune(run, config, splits, WarmStart(run, "pretrain") if pretrains else None, context)
        return _result(run, config, splits, context) if tests else {}


def pretrain(paths: Paths, overrides: Overrides, out: str, context: DistributedContext) -> None:
    if not _pretrains(make_config(overrides)):
        raise UserError("With pretrain.objective=none there is nothing to pretrain.")
    with RunDir(out) as run:
        _pretrain(run, *_set_up(run, paths, overrides, context, finetunes=False), context)
    logger.info(f"The pretrained backbone is in {out}.")


def finetune(
    paths: Paths,
    overrides: Overrides,
    pretrained: str,
    out: str,
    context: DistributedContext,
    tests: bool = True,
) -> Result:
    """Finetune and test another run's backbone, on new data or on that run's own."""
    source = WarmStart(RunDir(pretrained), "pretrain")
    context.on_rank0(lambda: source.run.require("pretrain"))
    paths = paths if paths.get("train") else {**paths, "train": [source.run.data]}
    return _fit_from(source, paths, overrides, out, context, tests)


def update(
    paths: Paths, overrides: Overrides, init_from: str, out: str, context: DistributedContext
) -> Result:
    """Go on from another run on new data, whose new values join its vocabulary."""
    source = context.on_rank0(lambda: source_to_update(init_from, overrides))
    kept = "model and optimizer" if source.continues else "backbone, under a new head"
    logger.info(f"Starting from {source.folder}, with its {kept}.")
    return _fit_from(source, paths, overrides, out, context, tests=True)


def _fit_from(
    source: WarmStart,
    paths: Paths,
    overrides: Overrides,
    out: str,
    context: DistributedContext,
    tests: bool,
) -> Result:
    overrides = context.on_rank0(lambda: inherited_settings(source, overrides, out))
    with RunDir(out) as run:
        config, splits = _set_up(run, paths, overrides, context, finetunes=True, source=source)
        _finetune(run, config, splits, source, context)
        return _result(run, config, splits, context) if tests else {}


def evaluate(
    folder: str, files: Sequence[str], overrides: Overrides, context: DistributedContext
) -> Result:
    """A finished run's metrics on labelled files, or on its own valid and test rows."""
    run = RunDir(folder)
    run.require("finetune")
    config = make_config(overridden(run.config.flat(), overrides))
    if not files or prepared_folder({"train": files}):
        data = files[0] if files else run.data
        check_labelled(data)
        return _test(run, config, open_splits(data), context)
    settings = config.data.model_copy(update={"split_by": None})
    with tempfile.TemporaryDirectory(prefix="prectr-") as scratch:

        def encode() -> str:
            Preparation({"test": files}, settings, True, Encoder.load(folder)).write(scratch)
            return scratch

        return _test(run, config, open_splits(context.on_rank0(encode, per_host=True)), context)


def _pretrains(config: Config) -> bool:
    return config.pretrain.objective != NO_PRETRAINING


def prepared_folder(paths: Paths) -> str | None:
    every = [path for group in paths.values() for path in group]
    prepared = [path for path in every if Prepared.is_in(path)]
    if prepared and len(every) > 1:
        raise UserError(f"{prepared[0]} is a prepared folder, with its own splits. Give it alone.")
    return prepared[0] if prepared else None


def _data_settings(flat: Overrides) -> dict[str, Any]:
    return {key: value for key, value in flat.items() if key.startswith("data.")}


def load_prepared(data: str, overrides: Overrides, start: Weights | None = None) -> Prepared:
    """Unless the user's settings, or the weights to start from, ask for other data."""
    prepared = Prepared.load(data)
    stored = _data_settings(prepared.request)
    asked = {
        k: v for k, v in _data_settings(make_config(overrides).flat()).items() if k in overrides
    }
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
    run: RunDir,
    paths: Paths,
    overrides: Overrides,
    context: DistributedContext,
    finetunes: bool,
    source: WarmStart | None = None,
) -> tuple[Config, dict[str, Dataset]]:
    """All that comes before training, and so every check of the user's input."""
    defaults = context.on_rank0(run.kept_defaults)
    config = resolve(make_config({**defaults, **overrides}))
    check_device(config.tables, context.device.type)
    if not config.finetune.epochs and not (source and source.continues):
        raise UserError("finetune.epochs=0 needs --init-from, and a finished model of this label.")
    start = context.on_rank0(lambda: Weights.load(source.folder)) if source else None
    inputs = {"starting weights": sorted(start.digests.values())} if start else {}
    if data := context.on_rank0(lambda: prepared_folder(paths) or ""):
        prepared = context.on_rank0(lambda: load_prepared(data, overrides, start))
        overrides = {**overrides, **_data_settings(prepared.request)}
        config = resolve(make_config({**defaults, **overrides}))
        context.on_rank0(
            lambda: run.begin(config, inputs | prepared.request, storage.absolute(data))
        )
    else:
        data, encoder = run.path(DATA), Encoder.load(source.run.folder) if source else None
        grows = bool(source and source.grows)
        preparation = Preparation(paths, config.data, finetunes, encoder, context, grows)
        inputs |= preparation.request
        context.on_rank0(lambda: run.begin(config, inputs, DATA))
        if not preparation.is_in(data):
            preparation.write(data)
    splits, cluster = open_splits(data), Cluster.of(context)
    runs = {"pretrain": _pretrains(config) and not source, "finetune": finetunes}
    settled = context.on_rank0(run.settled)
    new = [stage for stage in runs if runs[stage] and stage not in settled]
    fresh = for_size(make_config(overrides), Size.of(splits), new)
    if chosen := [f"{key}={typed(value)}" for key, value in fresh.items() if key not in overrides]:
        logger.info(f"Chosen for {len(splits['train']):,} training rows: {' '.join(chosen)}")
    config = resolve(make_config({**defaults, **fresh, **overrides}))
    context.on_rank0(lambda: run.adopt(config, defaults | fresh))

    def check() -> None:
        if finetunes:
            check_labelled(data)
            check_label_fraction(splits["train"], config.finetune.label_fraction)
            grouping_field(config, splits["train"].schema)
        stages = [stage for stage in runs if runs[stage] and not run.finished(stage)]
        check_suitable(config, stages, splits["train"].schema, cluster)
        if not run.finished("pretrain") and not run.finished("finetune"):
            Encoder.copy(data, run.folder)

    context.on_rank0(check)
    return config, splits


def check_label_fraction(train: Dataset, fraction: float) -> None:
    rows, seen = train.share(fraction), set()
    for labels in rows.labels():
        seen |= {labels.min(), labels.max()}
        if len(seen) == 2:
            return
    raise UserError(
        f"finetune.label_fraction={fraction} leaves one class, in {len(rows):,} training rows."
        " Raise it."
    )


def _is_done(run: RunDir, stage: str, context: DistributedContext) -> bool:
    done = context.on_rank0(lambda: run.finished(stage))
    if done:
        logger.info(f"{stage}: already finished in {run.folder}")
    return done


def _new_trainer(config: Config, stage: str, rows: Dataset, context: DistributedContext) -> Trainer:
    gc.collect()  # the last stage's tables lie in reference cycles, and both may not fit
    return Trainer(config, stage, rows.schema, len(rows), context)


def _pretrain(
    run: RunDir, config: Config, splits: Mapping[str, Dataset], context: DistributedContext
) -> None:
    if not _is_done(run, "pretrain", context):
        rows = splits["train"] + splits["unlabelled"] if "unlabelled" in splits else splits["train"]
        run_stage(
            _new_trainer(config, "pretrain", rows, context), rows, splits.get("valid"), run.folder
        )


def _finetune(
    run: RunDir,
    config: Config,
    splits: Mapping[str, Dataset],
    source: WarmStart | None,
    context: DistributedContext,
) -> None:
    if not _is_done(run, "finetune", context):
        train = splits["train"].share(config.finetune.label_fraction)
        trainer = _new_trainer(config, "finetune", train, context)
        if source:
            start_from(source, trainer, run.folder, train.schema)
        if source and source.continues:
            before = trainer.evaluate(splits["valid"])["auc"]
            logger.info(f"finetune: valid_auc {before:.4f} before the first step")
        run_stage(trainer, train, splits["valid"], run.folder, config.finetune.patience)


def _result(
    run: RunDir, config: Config, splits: Mapping[str, Dataset], context: DistributedContext
) -> Result:
    path = run.path(RESULT)
    if not context.on_rank0(lambda: storage.exists(path)):
        epoch = Weights.load(run.path("finetune")).epoch
        sampler = ScoreSampler(splits["test"])
        tested = _test(run, config, splits, context, sampler)
        sampler.save(run.path(SAMPLE), context)
        tested = {"format_version": 1, **tested, "best_epoch": epoch}
        context.on_rank0(lambda: storage.write_json(path, tested))
    result: Result = context.on_rank0(lambda: json.loads(storage.read_text(path)))
    return result


def _test(
    run: RunDir,
    config: Config,
    splits: Mapping[str, Dataset],
    context: DistributedContext,
    sampler: ScoreSampler | None = None,
) -> Result:
    """The saved model is the one measured."""
    field = grouping_field(config, splits["test"].schema)
    trainer = _new_trainer(served(config), "finetune", splits["test"], context)
    fingerprint = splits["test"].schema.fingerprint
    context.on_all_ranks(lambda: load_weights(trainer.model, run.path("finetune"), fingerprint))

    def measure(split: str) -> dict[str, float]:
        with closing(GroupedAuc(field, context)) as grouped:

            def watch(batch: Batch, output: ObjectiveOutput) -> None:
                grouped.add(batch, output)
                if sampler and split == "test":
                    sampler.add(batch, output)

            return trainer.evaluate(splits[split], watch) | grouped.result()

    return {split: measure(split) for split in ("valid", "test") if split in splits}
