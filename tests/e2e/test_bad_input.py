"""Each mistake gets exit status 2 and one line that names its cause, before training starts."""

import gzip
import json
import os
import shutil

import pytest
from support import QUICK, read_csv, snapshot, write_csv

from prectr.launch.cli import main

pytestmark = pytest.mark.usefixtures("no_report")


def change(rows, row, column, value):
    rows[row][column] = value
    return rows


def one_day(rows):
    return [rows[0], *([row[0], "01/02/2024", *row[2:]] for row in rows[1:])]


BAD_FILES = {
    "is empty": lambda rows: [],
    "has a header but no rows": lambda rows: rows[:1],
    'no label column "click". Its columns are "clicked"': lambda r: change(r, 0, 0, "clicked"),
    "line 2: ragged row: expected 11 cells, found 3": lambda rows: [
        rows[0],
        rows[1][:3],
        *rows[2:],
    ],
    "line 8: ragged row: expected 11 cells, found more": lambda rows: [
        *rows[:7],
        rows[7] * 2,
        *rows[8:],
    ],
    "line 2005: ragged row": lambda rows: [*rows, rows[1][:10]],
    'row 811: label "maybe" is not binary': lambda rows: change(rows, 811, 0, "maybe"),
    'row 5: label "2" is not binary': lambda rows: change(rows, 5, 0, "2"),
    "has no row with a label": lambda rows: [rows[0], *(["", *row[1:]] for row in rows[1:])],
    '"site" has a cell of 300,000 bytes': lambda r: change(
        r, 99, r[0].index("site"), "x" * 300_000
    ),
    "both -1 and 0": lambda rows: change(rows, 5, 0, "-1"),
    "train split has one class": lambda rows: [row for row in rows if row[0] != "1"],
    "too few to split": lambda rows: rows[:6],
    'two columns are named "user"': lambda rows: change(rows, 0, 3, "User"),
    "The limit is 2,000": lambda rows: [row * 200 for row in rows[:3]],
}


@pytest.fixture
def fit(refused, tmp_path):
    return lambda *more: refused("fit", "--label", "click", "--out", tmp_path / "out", *more)


@pytest.mark.parametrize("cause", BAD_FILES)
def test_bad_file(fit, log, tmp_path, cause):
    assert cause in fit(write_csv(tmp_path / "bad.csv", BAD_FILES[cause](read_csv(log))))


BAD_FOR_A_SET_ROLE = {
    'row 5: "#DIV/0!" in column "price" is not a number': lambda r: change(r, 5, 10, "#DIV/0!"),
    'row 5: "today" in column "time" is not a time': lambda rows: change(rows, 5, 1, "today"),
}


@pytest.mark.parametrize("cause", BAD_FOR_A_SET_ROLE)
def test_a_set_role_refuses_what_an_inferred_one_warns_of(prectr, fit, log, tmp_path, cause):
    path = write_csv(tmp_path / "bad.csv", BAD_FOR_A_SET_ROLE[cause](read_csv(log)))
    assert cause in fit(path, "data.columns.price=number", "data.columns.time=time")
    assert cause in prectr("prepare", path, "--label", "click", "--out", tmp_path / "data").err


def test_a_date_that_could_be_read_two_ways_is_refused_in_any_role(fit, log, tmp_path):
    path = write_csv(tmp_path / "bad.csv", one_day(read_csv(log)))
    for role in ([], ["data.columns.time=time"]):
        assert "could be day or month first" in fit(path, *role)


def test_a_comma_is_refused_where_no_other_cell_tells_its_meaning(fit, log, tmp_path):
    header, *rows = read_csv(log)
    rows = [[*row[:10], f"{1 + n % 9},{n % 1000:03}"] for n, row in enumerate(rows)]
    path = write_csv(tmp_path / "bad.csv", [header, *rows])
    assert "thousands or decimals" in fit(path, "data.columns.price=number")


def test_bad_bytes(fit, log, tmp_path):
    text = log.read_bytes()
    for name, content, cause in [
        ("wide.csv", text.decode().encode("utf-16"), "not UTF-8"),
        ("latin.csv", text + text.splitlines()[1].replace(b"site", b"caf\xe9"), "not UTF-8"),
        ("cut.csv.gz", gzip.compress(text)[:-3000], "cut.csv.gz"),
        ("cut.parquet", b"PAR1" + text, "cut.parquet"),
        ("quote.csv", text.replace(b",site", b',"site', 1), "quote"),
    ]:
        (tmp_path / name).write_bytes(content)
        assert cause in fit(tmp_path / name)


def test_one_class_in_a_given_split(fit, log, fresh_log, tmp_path):
    path = write_csv(tmp_path / "test.csv", [row for row in read_csv(fresh_log) if row[0] != "0"])
    assert "test split has one class" in fit(log, "--test", path)


@pytest.mark.parametrize(
    ("argument", "cause"),
    [
        ("absent.csv", "absent.csv: no such file"),
        ("tape://logs/a.csv", "no iopath handler"),
        ("finetune.epoch=2", "Did you mean finetune.epochs?"),
        ("epochs=2", "Did you mean finetune.epochs or pretrain.epochs?"),
        ("modle.name=dnn", "Did you mean model.name?"),
        ("model.droput=0", "Did you mean model.dropout?"),
        ("pretrain.corupt_ratio=0.1", "Did you mean pretrain.corrupt_ratio?"),
        ("model=dnn", "Did you mean model.name?"),
        ("model.name=dcn2", "dcn, dcnv2, ipnn"),
        ("pretrain.objective=next_item", "needs a sequence"),
        ("finetune.objective=click_next_item", "needs a sequence"),
        ("finetune.freeze=both finetune.objective=click_next_item", "acts on the embeddings alone"),
        ("pretrain.objective=label_rfd finetune.label_fraction=0.5", "would leak"),
        ("pretrain.objective=click", "scarf, next_item, label_rfd, label_mfp, none, auto"),
        ("finetune.objective=rfd", "Choose from click, cl4ctr"),
        ("finetune.freez=both", "Did you mean finetune.freeze?"),
        ("pretrain.replacement=global", "field_frequency"),
        ("model.name=fm model.hidden=8", "fm has no setting model.hidden"),
        ("model.name=lr finetune.objective=cl4ctr", "one number for each feature"),
        ("model.name=transformer model.heads=5", "does not divide a width of 16"),
        ("model.name=finalmlp model.first_context=99", "has field 99"),
        ("finetune.freeze=interaction pretrain.objective=none", "would keep random weights"),
        ("finetune.freeze=embeddings finetune.objective=cl4ctr", "acts on the embeddings alone"),
        ("pretrain.replacement=global_uniform tables.shared=false", "must lie in one table"),
        ("model.hidden=9999999,9999999", "Choose a smaller model"),
        ("pretrain.objective=mfp pretrain.noise_samples=99999999999", "Lower pretrain.noise_s"),
        ("model.name=absent.nets:Net", "No module named 'absent'"),
        ("model.name=json:Net", "has no attribute 'Net'"),
        ("model.name=json:JSONDecoder", "not a subclass"),
        ("batch_size=0", "batch_size cannot be"),
        ("finetune.lr=nan", "finetune.lr cannot be"),
        ("finetune.label_fraction=0.0001", "leaves one class"),
        ("data.drop=usr", 'no column "usr"'),
        ("data.columns.site=number", 'row 1: "site-'),
        ("data.columns.site=text", "Choose category"),
        ("data.columns.time=time:%Q", "not a strptime format"),
        ("--config=absent.toml", "absent.toml: no such file"),
        ("--lable=y", "Unknown argument --lable"),
    ],
)
def test_bad_argument(fit, log, argument, cause):
    assert cause in fit(log, *argument.split())


def test_prepare_checks_every_setting(refused, log, tmp_path):
    assert "Did you mean" in refused("prepare", log, "--out", tmp_path, "finetune.epoch=2")


def test_a_ragged_first_row_without_a_header(refused, tmp_path):
    path = write_csv(tmp_path / "day.txt", [[0] * 38, *[[1] * 40] * 20], delimiter="\t")
    reason = refused("prepare", path, "--preset", "criteo", "--out", tmp_path / "out")
    assert "line 1: ragged row: expected 40 or 39 cells, found 38" in reason


def test_only_a_plain_file_is_replaced(refused, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for out in (tmp_path / "pipe", tmp_path):
        assert "not a plain file" in refused("synth", "--rows", 9, "--out", out)


def test_no_label(refused, log, tmp_path):
    assert "--label" in refused("fit", log, "--out", tmp_path)


@pytest.mark.parametrize("verb", ["fit", "prepare", "predict", "synth"])
def test_unwritable_out(refused, log, run, verb):
    given = {"predict": [run, log], "synth": []}.get(verb, [log, "--label", "click"])
    assert "Cannot write" in refused(verb, *given, "--out", log / "inside a file")


@pytest.mark.parametrize(("verb", "name"), [("fit", "data"), ("prepare", "train")])
def test_a_folder_of_the_user_s_own_is_left_alone(refused, log, tmp_path, verb, name):
    (tmp_path / name).mkdir()
    shutil.copy(log, tmp_path / name)
    before = snapshot(tmp_path)
    assert "would replace" in refused(verb, log, "--label", "click", "--out", tmp_path)
    assert snapshot(tmp_path) == before


def test_an_earlier_result_is_neither_replaced_nor_served_stale(refused, log, run, tmp_path):
    before, command = snapshot(run), ["--label", "click", "--out", run, *QUICK]
    assert "finetune.epochs was 2, and is now 3" in refused(
        "fit", log, *command, "finetune.epochs=3"
    )
    changed = write_csv(tmp_path / log.name, change(read_csv(log), 5, 2, "9"))
    assert "other train files" in refused("fit", changed, *command)
    assert "no such file" in refused("fit", "absent.csv", *command)
    assert "other prepared data" in refused("prepare", changed, "--out", run / "data")
    assert snapshot(run) == before


def test_a_mended_command_can_reuse_its_out(fit, prectr, log, tmp_path):
    fit(log, "data.drop=usr")
    prectr("fit", log, "--label", "click", "--out", tmp_path / "out", "data.drop=user", *QUICK)
    assert (tmp_path / "out" / "result.json").exists()


def test_failed_predict_keeps_the_earlier_scores(refused, log, run, tmp_path):
    out, rows = tmp_path / "out" / "scores.csv", read_csv(log)
    out.parent.mkdir()
    out.write_text("earlier")
    for cause, bad in {
        "line 100152: ragged": [rows[0], *rows[1:] * 50, rows[1][:4]],
        'no column "price"': [row[:-1] for row in rows],
        "no rows": rows[:1],
    }.items():
        assert cause in refused("predict", run, write_csv(tmp_path / "bad.csv", bad), "--out", out)
    assert "also an input" in refused("predict", run, out, "--out", out)
    assert "not a run folder" in refused("predict", tmp_path, log, "--out", out)
    assert list(out.parent.iterdir()) == [out]
    assert out.read_text() == "earlier"


def test_damaged_or_newer_runs(refused, prectr, log, run, tmp_path):
    prectr("prepare", log, "--out", tmp_path / "other")
    newer = json.loads((run / "run.json").read_text()) | {"format_version": 99}
    vocabulary = "encoder/vocabulary.parquet"
    for index, (name, content, cause) in enumerate(
        [
            ("run.json", json.dumps(newer).encode(), "newer prectr"),
            ("finetune/weights.json", b"{", "damaged"),
            (next(run.glob("finetune/*/*.safetensors")).relative_to(run), b"short", "damaged"),
            (vocabulary, (tmp_path / "other" / vocabulary).read_bytes(), "other data"),
        ]
    ):
        copy = shutil.copytree(run, tmp_path / str(index))
        (copy / name).write_bytes(content)
        assert cause in refused("predict", copy, log, "--out", tmp_path / "scores.csv")


def test_a_loss_that_is_not_finite_stops_the_run(log, tmp_path, capsys):
    command = ["fit", str(log), "--label", "click", "--out", str(tmp_path), *QUICK]
    assert main([*command, "finetune.lr=1e30"]) == 2
    assert "finetune loss is not finite" in capsys.readouterr().err.splitlines()[-1]
    assert not (tmp_path / "result.json").exists()
    # The pretraining is kept for the mended command.
    assert main(command) == 0
    assert "pretrain: already finished" in capsys.readouterr().err
