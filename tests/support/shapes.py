"""Logs with the structures that mislead a split. A seed draws the rows, and never the effects."""

import numpy as np
import pandas as pd
from scipy.special import expit

START = pd.Timestamp("2025-05-05")
_EFFECTS = np.random.default_rng(2025).normal(size=(4, 40_000))


def _clicks(random, logits):
    return (random.random(len(logits)) < expit(logits)).astype(int)


def independent(seed, rows=12_000, visitors=1500, ads=400, slots=12):
    random = np.random.default_rng([1, seed])
    visitor, ad, slot = (random.integers(size, size=rows) for size in (visitors, ads, slots))
    logits = -1.1 + 0.6 * _EFFECTS[0, visitor] + 0.8 * _EFFECTS[1, ad] + 0.4 * _EFFECTS[2, slot]
    names = {"visitor": [f"v{n}" for n in visitor], "ad": [f"a{n}" for n in ad]}
    return pd.DataFrame(names | {"slot": slot, "click": _clicks(random, logits)})


def dense(seed, rows=6000):
    """So few combinations that nearly every row is alike another."""
    return independent(seed, rows, visitors=12, ads=15, slots=3)


def exported_twice(log, share=1.0):
    return pd.concat([log, log[: round(share * len(log))]], ignore_index=True)


def oversampled(log, times=4):
    return log.loc[log.index.repeat(np.where(log["click"], times, 1))].reset_index(drop=True)


def slates(seed, rows=12_000, shown=5):
    """Exactly one of the ads of each slate is clicked."""
    random, count = np.random.default_rng([2, seed]), rows // shown
    ads = np.argsort(random.random((count, 150)))[:, :shown]
    chosen = (0.7 * _EFFECTS[1, ads] + random.gumbel(size=ads.shape)).argmax(1)
    return pd.DataFrame(
        {
            "page": [f"p{seed}-{n}" for n in np.arange(count).repeat(shown)],
            "visitor": [f"v{n}" for n in random.integers(250, size=count).repeat(shown)],
            "ad": [f"a{n}" for n in ads.ravel()],
            "click": (np.arange(shown) == chosen[:, None]).ravel().astype(int),
        }
    )


def baskets(seed, rows=6000, size=3):
    """The rows of a basket share one label."""
    log = independent(seed, rows)
    log["click"] = log["click"].to_numpy()[::size].repeat(size)
    return log.assign(cart=[f"c{seed}-{n // size}" for n in range(rows)])


def stories(seed, days=range(18), per_day=700):
    """Twelve stories appear each day. They live for three days, and fade."""
    random, day = np.random.default_rng([3, seed]), np.repeat(days, per_day)
    age, reader = random.integers(3, size=len(day)), random.integers(250, size=len(day))
    story = 12 * (day + 2 - age) + random.integers(12, size=len(day))
    seconds = np.sort(86_400 * day + random.integers(86_400, size=len(day)))
    logits = -0.5 - 0.7 * age + _EFFECTS[3, story] + 0.5 * _EFFECTS[0, reader]
    return pd.DataFrame(
        {
            "shown": START + pd.to_timedelta(seconds, "s"),
            "visitor": [f"v{n}" for n in reader],
            "story": [f"s{n}" for n in story],
            "click": _clicks(random, logits),
        }
    )


def regulars(seed, rows=12_000):
    """Visitors who come often click less, so a count of their rows tells of the label."""
    random, weights = np.random.default_rng([4, seed]), 1 / (np.arange(25_000) + 25)
    visitor = random.choice(len(weights), rows, p=weights / weights.sum())
    ad = random.integers(150, size=rows)
    logits = -1 + 0.55 * (np.log(visitor + 25) - 7) + 0.5 * _EFFECTS[1, ad]
    names = {"visitor": [f"v{n}" for n in visitor], "ad": [f"a{n}" for n in ad]}
    return pd.DataFrame(names | {"click": _clicks(random, logits)})


def moods(seed, rows=20_000, visitors=300):
    """Each visitor's appetite drifts, so clicks that are near in time tell of each other."""
    random, log = np.random.default_rng([5, seed]), independent(seed, rows, visitors, ads=80)
    visitor, ad = (log[name].str[1:].astype(int).to_numpy() for name in ("visitor", "ad"))
    appetite, logits = random.normal(0, 1.2, visitors), np.empty(rows)
    for row, (who, change) in enumerate(zip(visitor, random.normal(0, 0.5, rows), strict=True)):
        logits[row] = appetite[who] = 0.9 * appetite[who] + change
    clicks = _clicks(random, logits - 1 + 0.5 * _EFFECTS[1, ad])
    return log.assign(click=clicks, step=np.arange(rows)).drop(columns="slot")


def shuffled(log, seed=0):
    return log.sample(frac=1, random_state=seed).reset_index(drop=True)


def saved(log, path):
    if path.suffix == ".parquet":
        log.to_parquet(path, index=False)
    else:
        log.to_csv(path, index=False)
    return path
