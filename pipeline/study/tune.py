"""`prectr tune`: a search that ends in a file of settings."""

from collections.abc import Iterator, Mapping
from typing import Any

import tomli_w

from prectr.pipeline.config.keys import nest, typed
from prectr.pipeline.config.resolver import resolve
from prectr.pipeline.distributed.context import DistributedContext
from prectr.pipeline.io import outputs, storage
from prectr.pipeline.jobs.inputs import Paths, config_files
from prectr.pipeline.observability.console import aligned, duration
from prectr.pipeline.study.search import check_space, count_trials, search
from prectr.pipeline.study.space import (
    MAX_TRIALS,
    check_trials,
    combinations,
    default_space,
    split_search,
)
from prectr.pipeline.study.study_dir import BEST, TRIALS, Study, pretraining_kind, with_its_defaults

DEFAULT_TRIALS = 20


def tune(
    paths: Paths,
    overrides: Mapping[str, Any],
    out: str,
    context: DistributedContext,
    trials: int | None = None,
    grid: str | None = None,
) -> dict[str, Any]:
    fixed, space = split_search(context.on_rank0(lambda: with_its_defaults(out, overrides)), grid)
    config = resolve(fixed).config
    if space and combinations(space) <= MAX_TRIALS:
        trials = trials or int(combinations(space))
    trials = check_trials(trials or DEFAULT_TRIALS)
    outputs.check_not_replaced(config_files(overrides), out, (BEST, TRIALS))
    with Study(out, context) as study:
        study.begin(paths, fixed, (BEST, TRIALS))
        space = space or default_space(study.config(fixed).flat(), list(fixed), pretraining=True)
        count, whole = count_trials(space, trials)
        check_space(study, fixed, space)
        study.clock.expect("tuning", count)
        if config.pretrains:
            shaping = {
                key: values for key, values in space.items() if not key.startswith("finetune.")
            }
            study.clock.expect(pretraining_kind(fixed), count_trials(shaping, count)[0])
        done = search(study, "tuning", fixed, space, count, whole)
        best = fixed | done[0].chosen
        resolved = resolve(best).config.flat()
        settings = nest({key: resolved[key] for key in best if key in resolved})
        found = {
            "format_version": 1,
            "trials": [{"settings": trial.chosen, **trial.score.model_dump()} for trial in done],
        }
        context.on_rank0(lambda: storage.write_json(study.path(TRIALS), found))
        heading = (
            f"# The best of {count} trials, with a validation AUC of {done[0].score.auc:.4f}.\n"
        )
        context.on_rank0(
            lambda: storage.write_text(study.path(BEST), heading + tomli_w.dumps(settings))
        )
    return found


def as_text(found: dict[str, Any], out: str) -> Iterator[str]:
    keys = list(dict.fromkeys(key for trial in found["trials"] for key in trial["settings"]))
    rows = (
        [
            "diverged" if trial["auc"] is None else f"{trial['auc']:.4f}",
            duration(trial["seconds"]),
            *(typed(trial["settings"].get(key, "as given")) for key in keys),
        ]
        for trial in found["trials"]
    )
    yield from aligned([["Valid AUC", "Finetuning", *keys], *rows])
    yield f"\nThe best settings are in {storage.join(out, BEST)}. Give it to `fit` as --config."
