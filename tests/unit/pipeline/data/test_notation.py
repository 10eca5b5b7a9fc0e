"""Numbers, times, lists and codes are read as people write them."""

import itertools
import math
import unicodedata
import warnings
from datetime import UTC, datetime, timedelta, timezone

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from support import write_csv

import prectr as library
from prectr.pipeline.data.encoding.encoder import Encoder
from prectr.pipeline.data.encoding.vocabulary import Vocabulary
from prectr.pipeline.data.prepare import fitting
from prectr.pipeline.data.roles.inference import decide
from prectr.pipeline.data.roles.sample import Sample
from prectr.pipeline.errors import UserError
from prectr.pipeline.migrations.values import Version1Column
from prectr.pipeline.serving.encoding import ChunkEncoder

AMOUNTS = np.random.default_rng(0).lognormal(7, 2, 400).round(2).tolist()
MOMENTS = [
    datetime(2024, 3, 1, tzinfo=UTC) + timedelta(minutes=int(minutes))
    for minutes in np.random.default_rng(0).integers(0, 40_000, 200)
]
SWAPPED = str.maketrans(",.", ".,")


@pytest.fixture
def fit(monkeypatch):
    """Decides a column's rules, and returns them with what was warned of."""

    def run(cells, name="x", role=None, buckets=32):
        said = []
        monkeypatch.setattr("prectr.pipeline.data.roles.inference.logger.warning", said.append)
        column = decide(Sample.of(name, pa.array(list(map(str, cells)))), role, None, buckets)
        return column, " ".join(said)

    return run


@pytest.mark.parametrize(
    ("write", "scale"),
    [
        ("{:,.2f}".format, 1),
        (lambda n: f"{n:,.2f}".translate(SWAPPED), 1),
        (lambda n: f"{n:,.2f} €".replace(",", "\u202f").replace(".", ","), 1),
        (lambda n: f"CHF {n:,.2f}".replace(",", "'"), 1),
        ("${:,.2f}".format, 1),
        ("-${}".format, -1),
        ("({:,.2f})".format, -1),
        ("{}%".format, 0.01),
    ],
)
def test_written_numbers(fit, write, scale):
    column, said = fit(cells := list(map(write, AMOUNTS)))
    assert (column.role, said) == ("number", "")
    assert list(map(column.parse, cells)) == pytest.approx([scale * n for n in AMOUNTS])
    assert column.parse("12.5") == 12.5


@pytest.mark.parametrize("mark", ".,")
def test_a_mark_that_could_go_either_way_follows_the_other_cells(fit, mark):
    amounts = [round(n) for n in AMOUNTS if n < 900_000]
    column, said = fit(cells := [f"{n:,}".replace(",", mark) for n in amounts])
    assert list(map(column.parse, cells)) == amounts
    assert not said
    column, said = fit(cells, role=f"number:{mark}")
    assert (column.parse(f"1{mark}196"), said) == (1.196, "")
    column, said = fit([f"{n / 1000:.3f}" for n in amounts])
    assert (column.parse("1.196"), said) == (1.196, "")


@pytest.mark.parametrize("frequent", [[0], [-999], [10**9], [1000, 0, 99]])
def test_a_frequent_value_takes_one_bucket_and_the_others_share_the_rest(fit, frequent):
    others = [*AMOUNTS, *[-9.99] * 8]
    column, _ = fit([*others, *frequent * 9000], buckets=16)
    assert not any(edge and abs(edge) < np.finfo(np.float32).tiny for edge in column.edges)
    buckets = np.searchsorted(column.edges, others, "right")
    alone = np.searchsorted(column.edges, frequent, "right")
    assert len(set(alone) - set(buckets)) == len(frequent)
    assert len(set(buckets)) == 16 - len(frequent) == len(column.edges) + 1 - len(frequent)
    assert np.bincount(buckets).max() < 2 * len(others) / 13


@pytest.mark.parametrize("distinct", [20, 400])
def test_a_float32_has_one_bucket_in_both_its_spellings(fit, distinct):
    narrow = np.float32(AMOUNTS[:distinct])
    short, wide = [float(str(n)) for n in narrow], narrow.tolist()
    for trained in (short, wide):
        edges = fit(trained)[0].edges
        assert (
            np.searchsorted(edges, short, "right") == np.searchsorted(edges, wide, "right")
        ).all()


def test_values_far_from_the_training_range_are_counted(fit):
    column, _ = fit([*[0] * 90_000, *range(1, 500), 1e12], "spend")
    assert (column.low, 480 < column.high < 500) == (0, True)
    served = [0, 900, 50_000, -50_000, math.nan]
    assert column.count_far(served) == column.count_far(np.array(served)) == 2
    assert not {"low", "high"} & column.rules().keys()
    column, _ = fit(MOMENTS)
    assert column.count_far([column.parse(day) for day in ("2026-01-01", "1970-01-20")]) == 1


@pytest.mark.parametrize(
    ("spelling", "hours"),
    [
        ("%Y-%m-%d %H:%M:%S %z", -8),
        ("%Y-%m-%dT%H:%M:%S.%f%z", 5.5),
        ("%Y-%m-%d %I:%M:%S %p", 0),
        ("%Y-%m-%d %H:%M PDT", -7),
        ("%m/%d/%Y, %I:%M\u202f%p", 0),
        ("%d/%b/%Y:%H:%M:%S %z", 2),
        ("%a, %d %b %Y %H:%M:%S GMT", 0),
        ("%B %d, %Y at %I:%M%p", 0),
        ("%Y%m%d%H%M", 0),
    ],
)
def test_written_times(fit, spelling, hours):
    zone = timezone(timedelta(hours=hours))
    cells = [moment.astimezone(zone).strftime(spelling) for moment in MOMENTS]
    column, said = fit(cells, "shown_at")
    assert (column.role, said) == ("time", "")
    assert list(map(column.parse, cells)) == [moment.timestamp() for moment in MOMENTS]


@pytest.mark.parametrize("spelling", ["%m/%d/%Y", "%Y%m%d", "%d.%m.%Y", "%Y-%m-%d"])
def test_a_far_date_is_a_time(fit, spelling):
    cells = [moment.strftime(spelling) for moment in (*MOMENTS, *[datetime(9999, 12, 31)] * 5)]
    column, _ = fit(cells, "expiry_date")
    assert column.parsed_tokens(cells[-1], column.parse(cells[-1])) == ("5", "31", "0", "0")


def test_any_epoch_unit_gives_the_same_times(fit):
    seconds = [int(moment.timestamp()) for moment in MOMENTS]
    for trained, served in itertools.product((1, 10**3, 10**6, 10**9), repeat=2):
        column, _ = fit([n * trained for n in seconds], "ts")
        assert [column.parse(str(n * served)) for n in seconds[:9]] == seconds[:9]
    births, _ = fit(range(-(10**11), 10**11, 10**9), role="time:epoch_ms")
    assert births.parse("1700000000") == 1_700_000


@pytest.mark.parametrize("role", [None, "time"])
def test_day_or_month_first_is_refused_unless_the_hours_show_a_log(fit, role):
    with pytest.raises(UserError, match=r"day or month first.*'data.columns.x=time:%m/%d/%Y'"):
        fit([f"{day:02}/03/2024" for day in range(1, 13)], role=role)
    for spelling in ("%d/%m/%Y", "%m/%d/%Y"):
        cells = [moment.strftime(f"{spelling} %H:%M") for moment in MOMENTS if moment.day < 13]
        assert fit(cells, role=role)[0].time_format == spelling


def test_a_comma_that_no_cell_explains_is_refused_for_a_role_that_was_set(fit):
    cells = [f"{n:,}" for n in range(1000, 90_000, 777)]
    assert fit(cells)[0].parse("1,250") == 1250
    with pytest.raises(UserError, match="thousands or decimals"):
        fit(cells, role="number")


def lists_of(write):
    random = np.random.default_rng(0)
    return [write(random.integers(999, size=random.integers(1, 6)).tolist()) for _ in range(300)]


@pytest.mark.parametrize("write", [str, np.array, lambda ids: list(map(str, ids))])
def test_a_list_in_brackets_is_a_bag(fit, write):
    column, _ = fit(cells := list(map(str, lists_of(write))))
    assert list(map(column.bag, cells)) == lists_of(lambda ids: sorted(map(str, ids)))
    assert column.bag("""["a, b", 'it\\'s', None, "\\u00e9"]""") == ["a, b", "it's", "é"]


def test_a_word_among_numbers_names_the_setting(fit):
    column, said = fit(cells := [*AMOUNTS, *["free"] * 900])
    assert (column.role, column.words) == ("number", ("free",))
    assert "x=category" in said
    assert fit(cells, role="bag:space")[0].bag("2 10") == ["10", "2"]


def test_an_inferred_role_never_refuses_its_file(prectr, refused, tmp_path, monkeypatch):
    monkeypatch.setattr(fitting, "SAMPLE_ROWS", 50)
    rows = [[i % 2, AMOUNTS[i], MOMENTS[i]] for i in range(200)]
    train = write_csv(tmp_path / "a.csv", [["y", "x", "at"], *rows, [1, "V57", "soon"]])
    valid = write_csv(tmp_path / "b.csv", [["y", "x", "at"], *[[0, "?", "?"], [1, "?", "?"]] * 20])
    command = "prepare", train, "--valid", valid, "--label", "y", "--out"
    printed = prectr(*command, tmp_path / "data").err
    assert 'row 201: "V57" in column "x" is not a number, and counts as unknown' in printed
    assert "data.columns.at=category" in printed
    assert pd.read_parquet(tmp_path / "data" / "valid")["f0"].tolist() == [1] * 40
    assert "row 201" in refused(*command, tmp_path / "never", "data.columns.x=number")


@pytest.fixture
def encoder_of(prectr, tmp_path):
    def run(**columns):
        pd.DataFrame(columns).to_csv(tmp_path / "a.csv", index=False)
        prectr("prepare", tmp_path / "a.csv", "--out", tmp_path / "data", "data.min_count=1")
        return library.load_encoder(tmp_path / "data")

    return run


@pytest.mark.parametrize("trained", [(0, 1), (False, True), ("No", "Yes"), ("N", "Y")])
def test_a_flag_is_known_in_any_spelling(encoder_of, trained):
    encoder = encoder_of(flag=trained * 2, sex=["F", "M"] * 2)
    for served in ((0, 1), (0.0, 1.0), (False, True), ("FALSE", "yes"), ("f", "t")):
        rows = [{"flag": value, "sex": value} for value in served]
        assert encoder.encode(rows)["ids"].tolist() == [[2, 1], [3, 1]]


def test_accents_are_known_however_they_are_composed(encoder_of):
    words = ["Zürich", "é", "한국", "が"]
    apart = [unicodedata.normalize("NFD", word) for word in words]
    encoder = encoder_of(a=words, b=apart)
    ids = encoder.encode(pd.DataFrame({"a": apart * 50, "b": words * 50}))["ids"]
    assert ids[:4].tolist() == [[2, 2], [3, 3], [5, 5], [4, 4]]


def test_lost_zeros_are_restored_or_named(encoder_of, tmp_path):
    encoder = encoder_of(even=["0108", "0007", "1200"], odd=["007", "7", "0123"])
    with warnings.catch_warnings(action="error"):
        expected = encoder.encode(pd.read_csv(tmp_path / "a.csv", dtype=str))["ids"]
    for rows in (slice(0, 1), slice(2, 3)):
        with pytest.warns(UserWarning, match='"odd" seems to have lost the leading zeros'):
            found = encoder.encode(pd.read_csv(tmp_path / "a.csv")[rows])["ids"]
        assert found[0, 0] == expected[rows][0, 0] > 1


@pytest.mark.parametrize(
    ("rules", "known", "served", "cause"),
    [
        ({"role": "category"}, ["0", "1"], "true", 'a flag that training spelt as "1"'),
        ({"role": "category"}, ["é"], "e\u0301", "accents"),
        ({"role": "category"}, ["0108"], "108", "leading zeros"),
        ({"role": "category"}, ["2.10"], "2.1", "trailing zeros"),
        ({"role": "time", "time_format": "epoch_s"}, [], "1700000000000", "to hold epoch_ms"),
    ],
)
def test_version_1_names_what_it_may_not_mend(rules, known, served, cause):
    column, said = Version1Column(name="x", **rules), []
    vocabulary = Vocabulary(pa.array(known, pa.large_string()), np.ones(2 + len(known)))
    encoder = Encoder([column], [vocabulary] * len(column.field_names), [], 1)
    assert ChunkEncoder(encoder).encode([[served]], "rows", said.append).ids.single[0, 0] == 1
    assert cause in said[0]
