"""Multi-valued columns, libFM and MovieLens, from files that the tests write."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import QUICK, read_scores, write_csv
from support.logs import decoded

from prectr.pipeline.data.encoding.columns import MAX_BAG
from prectr.pipeline.data.encoding.encoder import Encoder

pytestmark = pytest.mark.usefixtures("no_report")
CELLS = ["b|a", "a", "", " c | a|", "a|a|7.0", "|", "b|7|rare"]
BAGS = [["a", "b"], ["a"], [None], ["a", "c"], ["7", "a", "a"], [None], ["7", "b", "?"]]


@pytest.fixture
def stored(prectr, tmp_path):
    """Prepares a file, and gives its tokens by field, with None for missing and ? for unknown."""

    def run(path, *more):
        out = tmp_path / f"{path.name}-prepared"
        prectr("prepare", path, "--out", out, *more)
        return decoded(out), Encoder.load(str(out)).schema

    return run


@pytest.mark.parametrize("spelling", ["|", ";", "::", "parquet"])
def test_bags(stored, tmp_path, spelling):
    cells, path, more = [*CELLS, "c"], tmp_path / "rows", []
    if spelling == "parquet":
        lists = [cell.split("|") if cell else None for cell in cells]
        lists[5] = []
        pq.write_table(pa.table({"tags": lists, "k": ["k"] * 8}), path)
    else:
        write_csv(path, [["tags", "k"], *([cell.replace("|", spelling), "k"] for cell in cells)])
        more = [] if spelling == "|" else [f"data.columns.tags=bag:{spelling}"]
    found, schema = stored(path, *more)
    assert found["tags"] == [*BAGS, ["c"]]
    assert schema.fields[0].counts.tolist() == [2, 1, 2, 5, 2, 2]
    assert schema.rows == 8


def test_a_key_of_two_parts_is_no_bag(stored, tmp_path):
    path = write_csv(tmp_path / "rows.csv", [["k", "place"], *[["k", "a|1"], ["k", "b|1"]] * 2])
    assert stored(path)[0]["place"] == ["a|1", "b|1"] * 2


def test_a_bag_s_order_does_not_change_its_score(prectr, refused, tmp_path):
    rows = [[i % 2, CELLS[i % 7], i % 5] for i in range(700)]
    data, run = write_csv(tmp_path / "a.csv", [["y", "tags", "k"], *rows]), tmp_path / "run"
    prectr("fit", data, "--label", "y", "--out", run, *QUICK)
    new = ["a|b", "b|a", "a", "a|a", "never|seen", ""]
    command = ["predict", run, tmp_path / "new.csv", "--out", tmp_path / "scores.csv"]
    write_csv(tmp_path / "new.csv", [["tags", "k"], *([cell, 1] for cell in new * 1000)])
    prectr(*command)
    scores = read_scores(tmp_path / "scores.csv").reshape(1000, 6)
    assert scores[-1] == pytest.approx(scores[0][[1, 0, 3, 2, 4, 5]], abs=1e-6)
    assert abs(scores[0, 0] - scores[0, 2]) > 1e-5
    write_csv(tmp_path / "new.csv", [["tags", "k"], ["a|" * (MAX_BAG + 1), 1]])
    assert '"tags" has a cell of 4,097 values' in refused(*command)


LIBFM = "".join(f"{(-1, 1)[i // 2 % 2]} {i % 3}:1 {10 + i % 7}:1 20:1\n" for i in range(200))


@pytest.mark.parametrize(
    "text",
    [
        LIBFM,
        "\ufeff" + LIBFM.replace("\n", " \r\n"),
        "\n" + LIBFM.replace(" ", "\t").replace("\n", "\n\n"),
        LIBFM.replace(":1", ":1.0").replace("\n1 ", "\n+1  "),
    ],
    ids=range(4),
)
def test_libfm(stored, tmp_path, text):
    (tmp_path / "rows").write_text(text)
    assert stored(tmp_path / "rows", "--label", "label")[0] == {
        "label": [i // 2 % 2 for i in range(200)],
        "field1": [str(i % 3) for i in range(200)],
        "field2": [str(10 + i % 7) for i in range(200)],
        "field3": ["20"] * 200,
    }


@pytest.mark.parametrize("line", ["1 1:1 11:1", "1 1:1 11:1 20:1 21:1", "1 1:1 11:0.5 20:1", "x"])
def test_bad_libfm(refused, tmp_path, line):
    (tmp_path / "rows").write_text(f"{LIBFM}{line}\n")
    reason = refused("prepare", tmp_path / "rows", "--preset", "ml-tag", "--out", tmp_path / "out")
    assert "row 201 is not a label and 3 pairs" in reason


@pytest.fixture
def movielens(tmp_path):
    folder = tmp_path / "ml"
    folder.mkdir()
    ratings = (f"{i % 3 + 1}::{i % 2 + 1}::{i % 5 + 1}::978300760\n" for i in range(300))
    (folder / "ratings.dat").write_text("".join(ratings))
    (folder / "users.dat").write_text("\ufeff1::F::1::10::01234\n2::M::56::16::70072\n")
    (folder / "movies.dat").write_text(
        '2::"Café": A (1999)::War|Drama\n1::B (1990)::War\n', "latin-1"
    )
    (folder / "README").write_text("About these files.\n")
    return folder


def test_movielens(stored, movielens):
    found, _ = stored(movielens, "--preset", "ml-1m")
    assert list(found) == [
        "label",
        "user_id",
        "movie_id",
        "gender",
        "age",
        "occupation",
        "zip",
        "genres",
    ]
    assert found["label"] == [0, 0, 0, 1, 1] * 60
    assert found["zip"] == ["01234", "70072", None] * 100
    assert found["genres"] == [["War"], ["Drama", "War"]] * 150


def test_movielens_depends_on_all_its_files(prectr, refused, movielens, tmp_path):
    command = ["prepare", movielens / "ratings.dat", "--preset", "ml-1m", "--out"]
    prectr(*command, tmp_path / "out")
    (movielens / "users.dat").write_text("1::F::1::10::01234\n2::M\n")
    assert "holds other prepared data" in refused(*command, tmp_path / "out")
    assert "users.dat, line 2: ragged row" in refused(*command, tmp_path / "new")
    (movielens / "users.dat").unlink()
    assert "Put users.dat and movies.dat beside it" in refused(*command, tmp_path / "new")
