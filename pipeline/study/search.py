"""Choosing settings by validation AUC.

Optuna keeps no file. Its sampler is seeded and the study remembers each trial's score, so a
search that is run again retraces its steps at once, and then goes on.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import optuna

from prectr.pipeline.config.keys import typed
from prectr.pipeline.config.resolver import resolve
from prectr.pipeline.config.validation import make_config
from prectr.pipeline.errors import UserError
from prectr.pipeline.study.space import Range, Space, combinations
from prectr.pipeline.study.study_dir import Score, Study

_RANDOM_TRIALS = 8
"""So many trials are random before the sampler learns from scores.

With one space and seed, all arms try the same ones.
"""


class Trial(NamedTuple):
    chosen: dict[str, Any]
    score: Score


def check_space(study: Study, fixed: Mapping[str, Any], space: Space) -> None:
    """Refuse, before any training, a value that cannot run or a setting that does nothing."""
    start = {**fixed, **{key: values[0] for key, values in space.items()}}
    study.check(start)
    for key, values in space.items():
        variants = [{**start, key: value} for value in values]
        for variant in variants[1:]:
            study.check(variant)
        if not any(key in resolve(variant).config.flat() for variant in variants):
            stage = key.partition(".")[0]
            raise UserError(f"{key} has no effect with this {stage}.objective. Choose another.")


def search(
    study: Study, name: str, fixed: Mapping[str, Any], space: Space, trials: int, whole: bool
) -> list[Trial]:
    """Run the trials, and return them with the best first.

    They are the `whole` grid, or else the settings as they are and then Optuna's proposals.
    """
    done: list[Trial] = []

    def run(chosen: dict[str, Any]) -> float:
        title = f"{name}, trial {len(done) + 1} of {trials}: {_words(chosen)}"
        trial = Trial(chosen, study.trial(name, title, {**fixed, **chosen}))
        best, beaten = sorted([min(done or [trial], key=_rank), trial], key=_rank)
        if beaten.score.run != best.score.run:
            study.discard(beaten.score)
        done.append(trial)
        return -_rank(trial)

    if whole:
        for values in itertools.product(*space.values()):
            run(dict(zip(space, values, strict=True)))
    else:
        run({})
        for chosen, tell in itertools.islice(_proposals(space, fixed), trials - 1):
            tell(run(chosen))
    if all(trial.score.auc is None for trial in done):
        raise UserError(f"Every trial of {name} diverged. Lower finetune.lr or pretrain.lr.")
    return sorted(done, key=_rank)


def confirm(
    study: Study, name: str, fixed: Mapping[str, Any], done: Sequence[Trial], seed: int
) -> dict[str, Any]:
    """Choose between the best trial and the untuned settings, by their AUC summed over two seeds.

    The best of many trials may owe its lead to its seed, so both run again on another.
    """
    finalists = [done[0], *(trial for trial in done[1:] if not trial.chosen)]
    if len(finalists) == 1:
        return done[0].chosen
    study.clock.expect(name, len(finalists))
    results = []
    for first in finalists:
        title = f"{name}, again on seed {seed}: {_words(first.chosen)}"
        overrides = {**fixed, **first.chosen, "seed": seed}
        second = Trial(first.chosen, study.trial(name, title, overrides))
        results.append((_rank(first) + _rank(second), second))
    (_, best), (_, beaten) = sorted(results, key=itemgetter(0))
    if beaten.score.run != best.score.run:
        study.discard(beaten.score)
        if beaten.chosen:
            study.discard(done[0].score)
    return best.chosen


def _words(chosen: Mapping[str, Any]) -> str:
    words = " ".join(f"{key}={typed(value)}" for key, value in chosen.items())
    return words or "the settings as given"


def count_trials(space: Space, wanted: int) -> tuple[int, bool]:
    """Return how many trials there will be, and whether they are the whole grid."""
    return int(min(wanted, combinations(space))), combinations(space) <= wanted


def _rank(trial: Trial) -> float:
    return -(trial.score.auc or 0.0)


def _proposals(
    space: Space, fixed: Mapping[str, Any]
) -> Iterator[tuple[dict[str, Any], Callable[[float], object]]]:
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    seed = make_config(fixed).seed % 2**32
    sampler = optuna.samplers.TPESampler(n_startup_trials=_RANDOM_TRIALS, seed=seed)
    optimizer = optuna.create_study(direction="maximize", sampler=sampler)
    while True:
        trial = optimizer.ask()
        chosen = {key: _suggest(trial, key, values) for key, values in space.items()}
        yield chosen, partial(optimizer.tell, trial)


def _suggest(trial: optuna.Trial, key: str, values: Range | list[Any]) -> Any:
    if not isinstance(values, Range):
        return values[trial.suggest_categorical(key, range(len(values)))]
    low, high = values
    if isinstance(low, int) and isinstance(high, int):
        return trial.suggest_int(key, low, high, log=values.is_logarithmic)
    drawn = trial.suggest_float(key, low, high, log=values.is_logarithmic)
    return min(max(float(f"{drawn:.3g}"), low), high)
