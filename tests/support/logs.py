"""A small seeded click log, and what a prepared folder made of it holds."""

import csv
import io
import random

import pyarrow.parquet as pq

from prectr.pipeline.data.encoding.encoder import Encoder

NAMES = ["click", "user", "site", "price"]


def log_rows(count=300, seed=0):
    draw = random.Random(seed)
    return [
        [
            str(int(draw.random() < 0.4)),
            f"u{draw.randrange(12)}",
            draw.choice(["news", "café", "a, b", 'the "best"', "click"]),
            f"{draw.randrange(1, 90)}.25",
        ]
        for _ in range(count)
    ]


def as_csv(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n", **dialect}).writerows(rows)
    return text.getvalue().encode()


def decoded(folder):
    """Return the labels and each field's tokens in source order. None is missing, ? unknown."""
    encoder = Encoder.load(str(folder))
    rows = pq.read_table(list(folder.glob("*/part-*"))).sort_by("row").to_pydict()
    found = {"label": rows["label"]}
    for index, field in enumerate(encoder.schema.fields):
        names = [None, "?", *encoder.vocabularies[index].values.to_pylist()]
        found[field.name] = [
            [names[i] for i in ids] if field.is_jagged else names[ids] for ids in rows[f"f{index}"]
        ]
    return found
