"""Which columns count as plainly changed, with a stored profile and with an estimated one."""

import numpy as np
import pandas as pd
import pytest

from prectr.launch.cli import main
from prectr.pipeline.data.encoding.encoder import Encoder
from prectr.pipeline.data.skew.tally import Tally
from prectr.pipeline.serving.encoding import ChunkEncoder

ROLES = {
    **dict.fromkeys(("price", "dwell", "views", "serial", "rate", "stamp"), "number"),
    **dict.fromkeys(("user", "stars"), "category"),
    "bytes": "log",
}


def draw(rows, seed):
    random = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "user": random.integers(1, 500, rows),
            "stars": random.integers(1, 6, rows),
            "reach": random.lognormal(7, 1.3, rows).astype(int),
            "price": random.lognormal(2, 0.8, rows).round(2),
            "dwell": random.exponential(40, rows).astype(int) * (random.random(rows) < 0.6),
            "views": (random.pareto(0.9, rows) * 3).astype(int),
            "bytes": random.lognormal(9, 1, rows).astype(int),
            "serial": np.arange(rows) + 1,
            "rate": random.beta(1, 20, rows),
            "stamp": 1_700_000_000 + random.integers(10**6, size=rows),
            "time": 1_700_000_000 + random.integers(10**6, size=rows),
            "age": np.where(random.random(rows) < 0.2, np.nan, random.integers(18, 80, rows)),
            "tags": [
                "|".join(random.choice(list("abcdef"), n)) for n in random.integers(4, size=rows)
            ],
            "style": random.normal(1, 1, (rows, 4)).round(4).tolist(),
        }
    )


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("verdict")
    draw(6000, 0).to_parquet(folder / "log.parquet")
    roles = (f"data.columns.{name}={role}" for name, role in ROLES.items())
    assert main(["prepare", f"{folder}/log.parquet", "--out", f"{folder}/data", *roles]) == 0
    return f"{folder}/data"


@pytest.fixture(scope="module", params=["stored", "estimated"])
def changed(request, folder):
    encoder = Encoder.load(folder)
    if request.param == "estimated":
        encoder.profile = None
    chunks = ChunkEncoder(encoder)

    def verdict(rows, step=None):
        tally, step = Tally(), step or len(rows)
        for start in range(0, len(rows), step):
            columns = [rows[name][start : start + step].tolist() for name in encoder.names]
            chunks.encode(chunks.cells_of(columns, print), "rows", print, tally=tally)
        return {name for name, found in chunks.monitor.findings(tally).items() if found.is_change}

    verdict.is_estimated = request.param == "estimated"
    return verdict


@pytest.mark.parametrize("factor", [100, 1000, 60, 1 / 100, 1 / 1000])
@pytest.mark.parametrize("count", [150, 1500])
def test_another_unit_is_a_change(changed, factor, count):
    rows, names = draw(count, 1), {"reach", "price", "dwell", "stamp", "age", "stars"}
    names |= {"rate"} if count > 1000 else set()  # A few tiny rates may be the least of many.
    names |= {"bytes"} if changed.is_estimated else {"bytes", "views"}
    rows = rows.assign(**{name: rows[name] * factor for name in names})
    if not changed.is_estimated:
        rows["style"], names = (np.stack(rows["style"]) * factor).tolist(), {*names, "style"}
    assert changed(rows) == names


def test_units_that_were_rounded_or_measured_anew_are_changes(changed):
    rows, random = draw(2000, 2), np.random.default_rng(0)
    finer = {
        name: rows[name] * 1000 + random.integers(1000, size=2000) for name in ("reach", "stamp")
    }
    rows = rows.assign(**finer, price=rows["price"] * 10)
    assert changed(rows) | ({"reach"} if changed.is_estimated else set()) == {*finer, "price"}


@pytest.mark.parametrize("gap", [None, "null"])
def test_an_empty_column_of_any_role_is_a_change(changed, gap):
    names = {"user", "price", "time", "age", "tags"} | (set() if gap else {"style"})
    assert changed(draw(1000, 3).assign(**dict.fromkeys(names, gap))) == names


def test_ordinary_drift_is_none(changed):
    rows, random = draw(2000, 4), np.random.default_rng(0)
    for times in (3, 20, 1000):
        later = {
            "user": random.integers(100 * times, 500 * times, 2000),
            "serial": rows["serial"] + 6000 * times,
            "time": rows["time"] + 10**6 * times,
            "stamp": rows["stamp"] + 10**6 * times,
            "views": rows["views"] * min(times, 20),
            "price": rows["price"] * 3,
        }
        assert not changed(rows.assign(**later))


@pytest.mark.parametrize("count", [1, 30, 100, 350])
def test_the_ends_of_a_sorted_file_are_none(changed, count):
    rows = draw(8000, 5)
    for name in ("reach", "price", "dwell", "views", "bytes", "rate", "age", "user", "tags"):
        in_order = rows.sort_values(name)
        assert not changed(in_order[:count]), name
        assert not changed(in_order[-count:]), name


def test_one_user_s_candidates_are_none(changed):
    user = {"user": 90_000, "age": None, "tags": None, "reach": 4_000_000, "views": 50_000}
    assert not changed(draw(1000, 6).assign(**user))


def test_chunks_do_not_matter(changed):
    rows = draw(600, 7)
    special = rows.assign(price=rows["price"] * 100, user=None)
    for step in (None, 100, 7):
        assert not changed(pd.concat([special[:100], rows[100:]]), step)
        assert changed(special, step) == {"price", "user"}
