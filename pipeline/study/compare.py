"""`prectr compare`: tune every arm alike, test it on several seeds, and say what differs."""

import statistics
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from prectr.pipeline.checkpoint.run_dir import REPORTS, SAMPLE, RunDir
from prectr.pipeline.config.resolver import resolve
from prectr.pipeline.config.stage import FINETUNE, PRETRAIN
from prectr.pipeline.config.validation import make_config
from prectr.pipeline.distributed.context import DistributedContext
from prectr.pipeline.errors import UserError
from prectr.pipeline.io import storage
from prectr.pipeline.jobs.evaluate import Result
from prectr.pipeline.jobs.inputs import Paths
from prectr.pipeline.metrics.auc import FEWEST_OF_A_CLASS, has_both_classes
from prectr.pipeline.metrics.paired import CONFIDENCE
from prectr.pipeline.metrics.score_sample import SAMPLE_ROWS, ScoreSample
from prectr.pipeline.metrics.scored import Metrics, by_label
from prectr.pipeline.report.comparison_report import report_comparison, verdict
from prectr.pipeline.report.diagnostics import diagnose
from prectr.pipeline.study.arms import CONTROL, Arm, make_groups
from prectr.pipeline.study.interval import interval, rows_variance
from prectr.pipeline.study.search import Trial, check_space, confirm, count_trials, search
from prectr.pipeline.study.space import Space, check_trials, default_space, split_search
from prectr.pipeline.study.study_dir import Study, pretraining_kind, seconds_of, with_its_defaults

MAX_SEEDS, MAX_ARMS = 100, 500
Figures = dict[str, Any]


class Design(NamedTuple):
    """What to compare. An empty list stands for what the settings say."""

    models: Sequence[str] = ()
    objectives: Sequence[str] = ()
    label_fractions: Sequence[float] = ()
    seeds: int = 5
    trials: int = 8
    """The number of trials that tune each arm."""


class _Tested(NamedTuple):
    arm: Arm
    trials: list[Trial]
    runs: list[RunDir]
    backbones: list[RunDir | None]
    results: list[Result]


def compare(
    paths: Paths,
    overrides: Mapping[str, Any],
    out: str,
    design: Design,
    context: DistributedContext,
) -> Figures:
    fixed, searched = split_search(context.on_rank0(lambda: with_its_defaults(out, overrides)))
    groups = make_groups(fixed, design.models, design.objectives, design.label_fractions)
    arms = [arm for group in groups for arm in group]
    _check_design(design, len(arms), searched)
    for arm in arms:
        resolve(arm.overrides)  # A mistake shows before the data is prepared.
    first = make_config(fixed).seed
    seeds = range(first, first + design.seeds)
    with Study(out, context) as study:
        study.begin(paths, arms[0].overrides, REPORTS)
        _check_test_rows(study)
        spaces = {arm.name: _space(study, arm, searched) for arm in arms}
        trials = min(count_trials(space, design.trials)[0] for space in spaces.values())
        for arm in arms:
            check_space(study, arm.overrides, spaces[arm.name])
            study.clock.expect(arm.name, trials + len(seeds))
        pretrained = (arm.overrides for arm in arms if study.backbone(arm.overrides))
        for kind in set(map(pretraining_kind, pretrained)):
            study.clock.expect(kind, len(seeds))
        for name in REPORTS:
            context.on_rank0(partial(storage.remove, study.path(name)))
        tested = [
            [_run(study, arm, spaces[arm.name], trials, seeds) for arm in group] for group in groups
        ]

        def conclude() -> Figures:
            figures = {
                "seeds": list(seeds),
                "trials": trials,
                "test_rows": study.prepared.splits["test"].rows,
                "confidence": CONFIDENCE,
                "groups": [_group(study, group, len(arms) - len(groups)) for group in tested],
            }
            report_comparison(out, figures)
            return figures

        return context.on_rank0(conclude)


def _check_design(design: Design, arms: int, searched: Space) -> None:
    check_trials(design.trials)
    if not 2 <= design.seeds <= MAX_SEEDS:
        raise UserError(f"--seeds must lie between 2 and {MAX_SEEDS}. One seed shows no spread.")
    if arms > MAX_ARMS:
        raise UserError(f"A comparison may have {MAX_ARMS} arms, and this one has {arms:,}.")
    for key in searched:
        if not key.startswith("finetune.") or key in ("finetune.objective", "finetune.freeze"):
            raise UserError(
                f"compare cannot search {key}, but only finetuning settings that suit every arm."
                " Use `prectr tune`."
            )


def _space(study: Study, arm: Arm, searched: Space) -> Space:
    """Return an arm's search space, without the settings of other arms' objectives."""
    if not searched:
        return default_space(
            study.config(arm.overrides).flat(), list(arm.overrides), pretraining=False
        )
    first_values = {key: values[0] for key, values in searched.items()}
    settings = resolve(arm.overrides | first_values).config.flat()
    return {key: values for key, values in searched.items() if key in settings}


def _check_test_rows(study: Study) -> None:
    test = study.prepared.splits["test"]
    fewest = min(test.positives, test.rows - test.positives)
    if test.tally and test.tally.weight is None:  # Some rows may lack the first label.
        fewest = int(min(test.classes[0]))
    if fewest * min(1, SAMPLE_ROWS / test.rows) < FEWEST_OF_A_CLASS:
        raise UserError(
            f"Only {fewest:,} of {test.rows:,} test rows are of one class, which is too few to"
            " compare on. Give more rows, or --test."
        )


def _run(study: Study, arm: Arm, space: Space, trials: int, seeds: range) -> _Tested:
    done = search(study, arm.name, arm.overrides, space, *count_trials(space, trials))
    chosen = confirm(study, arm.name, arm.overrides, done, seeds[1])
    tested = _Tested(arm, done, [], [], [])
    for seed in seeds:
        overrides = arm.overrides | chosen | {"seed": seed}
        run, result = study.tested(arm.name, f"{arm.name}, seed {seed}", overrides)
        tested.runs.append(run)
        tested.backbones.append(study.backbone(overrides))
        tested.results.append(result)
    return tested


def _spread(values: list[float]) -> Figures:
    return {"mean": statistics.mean(values), "std": statistics.stdev(values), "seeds": values}


def _group(study: Study, group: list[_Tested], comparisons: int) -> Figures:
    scratch = group[0]
    arms = [_arm(study, tested) for tested in group]
    for tested, figures in zip(group[1:], arms[1:], strict=True):
        figures |= _gain(tested, scratch, 0, comparisons)
        if group[-1].arm.objective == CONTROL and tested is not group[-1] and tested.backbones[0]:
            figures["over_control"] = _gain(tested, group[-1], 0, comparisons)["gain"]
        for number, of_label in enumerate(figures.get("labels", {}).values()):
            of_label |= _gain(tested, scratch, number, comparisons)
    return {
        "model": scratch.arm.model,
        "label_fraction": scratch.arm.label_fraction,
        "labelled_rows": round(study.prepared.splits["train"].rows * scratch.arm.label_fraction),
        "verdict": verdict(arms),
        "arms": arms,
    }


def _metrics(tested: _Tested, split: str, label: int) -> list[Metrics]:
    """Return one label's metrics for each seed."""
    return [by_label(result[split])[label] for result in tested.results]


def _gain(tested: _Tested, scratch: _Tested, label: int, comparisons: int) -> Figures:
    """Return one label's gain over training from scratch, unless a class has too few rows."""
    samples, base = (
        [ScoreSample.load(run.path(SAMPLE), label) for run in arm.runs] for arm in (tested, scratch)
    )
    clicked, weights = base[0].clicked, base[0].weight
    if label and not has_both_classes(clicked, weights):
        return {}
    of_sample = rows_variance(
        [sample.logit for sample in samples], [sample.logit for sample in base], clicked, weights
    )
    after, before = (_metrics(arm, "test", label) for arm in (tested, scratch))
    gains = [new["auc"] - old["auc"] for new, old in zip(after, before, strict=True)]
    gain = interval(gains, of_sample * len(clicked) / before[0]["rows"], comparisons)
    return {"gain": gain._asdict(), "verdict": gain.verdict}


def _spreads(tested: _Tested, label: int) -> Figures:
    figures: Figures = {"gain": None, "verdict": None}
    for split in ("valid", "test"):
        seeds = _metrics(tested, split, label)
        for name, value in seeds[0].items():
            if value is not None and not name.endswith("rows"):
                figures[f"{split}_{name}"] = _spread([metrics[name] for metrics in seeds])
    return figures


def _arm(study: Study, tested: _Tested) -> Figures:
    pretraining = statistics.mean(seconds_of(run, PRETRAIN) for run in tested.backbones)
    labels = {name: _spreads(tested, number) for number, name in enumerate(study.prepared.labels)}
    return {
        "objective": tested.arm.objective,
        **_spreads(tested, 0),
        **({"labels": labels} if labels else {}),
        "seconds": pretraining + statistics.mean(seconds_of(run, FINETUNE) for run in tested.runs),
        "pretrain_seconds": pretraining,
        "settings": resolve(tested.runs[0].settings).config.flat(),
        "trials": [
            {"settings": trial.chosen, **trial.score.model_dump()} for trial in tested.trials
        ],
        "runs": [run.folder.removeprefix(study.path("")) for run in tested.runs],
        "first_seed": diagnose(tested.runs[0], tested.backbones[0]),
    }
