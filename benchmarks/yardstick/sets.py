"""The data sets: what `prectr fit` is told about each, and how the trees read the same files."""

import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pandas as pd
import pyarrow.parquet as pq

from prectr.pipeline.config.presets import PRESETS

SPLITS = ("train", "valid", "test")


def run_prectr(*arguments: str | Path) -> None:
    command = [sys.executable, "-m", "prectr", *map(str, arguments)]
    finished = subprocess.run(command, capture_output=True, text=True)
    if finished.returncode:
        raise RuntimeError(f"{' '.join(command)} failed:\n{finished.stderr}")


@dataclass(frozen=True)
class DataSet:
    files: Sequence[Path]
    """One file, which prectr splits, or the training, validation and test files."""
    label: str
    read: Callable[[Path], pd.DataFrame] = pd.read_csv
    options: Sequence[str] = ()
    drop: Sequence[str] = ()
    numbers: Sequence[str] | None = ()
    """The trees take these columns as numbers, and the others as categories. With None, every
    numeric column is a number but for the `codes`."""
    codes: Sequence[str] = ()
    history_of: str | None = None
    """Each user's earlier values of this column, with their labels, are made into histories."""

    def arguments(self, folder: Path) -> list[str | Path]:
        """Return the arguments of `fit` and `prepare`. Any histories are built in the folder."""
        train, *held_out = self._files(folder)
        flags = [f"--{split}={file}" for split, file in zip(SPLITS[1:], held_out, strict=False)]
        dropped = [f"data.drop={','.join(self.drop)}"] if self.drop else []
        return [train, *flags, "--label", self.label, *self.options, *dropped]

    def splits(self, folder: Path) -> list[pd.DataFrame]:
        """Return the very rows that prectr trains, validates and tests on."""
        dropped = [*self.drop, *["seq_no_history"] * bool(self.history_of)]
        frames = [self.read(file).drop(columns=dropped) for file in self._files(folder)]
        if len(frames) > 1:
            return frames
        prepared = folder / "prepared"
        run_prectr("prepare", "--out", prepared, *self.arguments(folder))
        rows = (pq.read_table(prepared / split, columns=["row"])["row"] for split in SPLITS)
        return [frames[0].iloc[numbers.to_numpy()] for numbers in rows]

    def _files(self, folder: Path) -> Sequence[Path]:
        if not self.history_of:
            return self.files
        built = [folder / "histories" / file.name for file in self.files]
        if not all(file.exists() for file in built):
            by = "--by=user_id", "--order=seq_no", f"--of={self.history_of},{self.label}"
            run_prectr("history", *self.files, *by, "--out", folder / "histories")
        return built


def _read_avazu(file: Path) -> pd.DataFrame:
    rows = pd.read_csv(file, dtype={"hour": str}).drop(columns="id")
    return rows.assign(hour=pd.to_datetime(rows["hour"], format="%y%m%d%H"))


def _read_ml_1m(folder: Path) -> pd.DataFrame:
    def read(name: str, *columns: str) -> pd.DataFrame:
        options = {"sep": "::", "engine": "python", "encoding": "latin-1"}
        return pd.read_csv(folder / f"{name}.dat", names=columns, **options)

    rows = (
        read("ratings", "user_id", "movie_id", "label", "timestamp")
        .merge(read("users", "user_id", "gender", "age", "occupation", "zip"), how="left")
        .merge(read("movies", "movie_id", "title", "genres"), how="left")
    )
    return rows.assign(label=rows["label"] > 3).drop(columns=["timestamp", "title"])


def _read_ebnerd(file: Path) -> pd.DataFrame:
    rows = pd.read_parquet(file)
    cells = rows.pop("hist_article_ids").fillna("")
    lists = {cell: [int(item) for item in cell.replace("|", " ").split()] for cell in set(cells)}
    return rows.assign(article_id_history=cells.map(lists.get))


def public_sets(root: Path) -> dict[str, DataSet]:
    """Describe the public data sets, which lie in the folders of these names below `root`."""

    def three(name: str, suffix: str = "parquet") -> list[Path]:
        return [root / name / f"{split}.{suffix}" for split in SPLITS]

    criteo, safedriver = PRESETS["criteo"], PRESETS["safedriver"].roles
    return {
        "criteo": DataSet(
            [root / "criteo/train.txt.gz"],
            "label",
            partial(pd.read_csv, sep="\t", names=criteo.layouts[0]),
            ["--preset=criteo"],
            numbers=[name for name, role in criteo.roles.items() if role == "log"],
        ),
        "avazu": DataSet([root / "avazu/train.csv.gz"], "click", _read_avazu, ["--preset=avazu"]),
        "bank": DataSet(
            [root / "bank/bank-full.csv.gz"],
            "y",
            partial(pd.read_csv, sep=";"),
            drop=["duration"],
            numbers=None,
        ),
        "safedriver": DataSet(
            [root / "safedriver/train.csv.gz"],
            "target",
            options=["--preset=safedriver"],
            drop=["id"],
            numbers=None,
            codes=[name for name in safedriver if name.endswith("_cat")],
        ),
        "ml-1m": DataSet(
            [root / "ml-1m"], "label", _read_ml_1m, ["--preset=ml-1m"], numbers=["age"]
        ),
        "ml-tag": DataSet([root / "ml-tag/rows.csv.gz"], "label", options=["--preset=ml-tag"]),
        "frappe": DataSet(three("frappe", "csv.gz"), "label"),
        "census-kdd": DataSet(
            three("census-kdd"),
            "income_50k",
            pd.read_parquet,
            drop=["instance_weight", "never_married"],
            numbers=None,
            codes=["det_ind_code", "det_occ_code"],
        ),
        "ebnerd": DataSet(
            [root / "ebnerd/impressions.parquet"],
            "click",
            _read_ebnerd,
            ["data.split_by=impression_time", "data.columns.hist_article_ids=sequence:article_id"],
            drop=["impression_id", "session_id"],
            numbers=["n_inview", "age"],
        ),
        "ml-1m-full": DataSet(
            three("ml-1m-full"),
            "label",
            pd.read_parquet,
            drop=["seq_no"],
            numbers=["age", "year"],
            history_of="movie_id",
        ),
        "kuairand": DataSet(
            three("kuairand"),
            "long_view",
            pd.read_parquet,
            drop=["seq_no", "is_like"],
            numbers=None,
            codes=[
                *("user_id", "video_id", "author_id", "music_id", "music_type"),
                *(f"onehot_feat{number}" for number in range(18)),
            ],
            history_of="video_id",
        ),
    }


def users_table(description: str) -> tuple[str, DataSet]:
    """Read `FILE:LABEL[:CODE,...]`, where the codes are numeric columns that hold categories."""
    file, label, *codes = description.split(":")
    named = codes[0].split(",") if codes else []
    return Path(file).stem, DataSet([Path(file)], label, numbers=None, codes=named)
