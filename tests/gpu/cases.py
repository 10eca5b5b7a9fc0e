"""Every model, objective, head and sequence encoder, as small cases that need no sharding."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import torch
from support import settings, stage_of
from support.statistics import first_tallies

from prectr.modules.fields.base import Field
from prectr.modules.fields.multi_hot import MultiHotField
from prectr.modules.fields.number import NumberField
from prectr.modules.fields.sequence import SequenceField
from prectr.modules.fields.vector import VectorField
from prectr.modules.heads import HEADS
from prectr.modules.inference.backbone import WholeTable, table_widths
from prectr.modules.inference.model import InferenceModel
from prectr.modules.interactions import INTERACTIONS
from prectr.modules.objectives import OBJECTIVES
from prectr.modules.pretraining.bags import from_columns
from prectr.modules.schema import Schema
from prectr.modules.sequence_encoders import SEQUENCE_ENCODERS
from prectr.pipeline.data.dataset import Dataset, write_rows
from prectr.pipeline.data.encoding.ids import Bags, Ids
from prectr.pipeline.training.activations import blank_batch
from prectr.pipeline.training.build import build_model
from prectr.pipeline.training.side_inputs import levels
from prectr.pipeline.training.side_inputs.sample import RowSample

ROWS, SIZE = 8, 9
_COUNTS = np.arange(1, SIZE + 1)
PLAIN = Schema(tuple(Field(f"c{number}", _COUNTS) for number in range(5)), "test", 100)
EVERY_KIND = Schema(
    (
        Field("item", _COUNTS),
        SequenceField("item_history", _COUNTS, length=3, history=0, target=0),
        MultiHotField("tags", _COUNTS),
        NumberField("price", _COUNTS, buckets=5),
        VectorField("content", _COUNTS, length=3),
    ),
    "test",
    100,
)
_NUMBERS = replace(PLAIN, fields=(*PLAIN.fields[:3], EVERY_KIND.fields[3]))
_LABELS = replace(PLAIN, labels=("click", "buy"))
_OTHERS = [name for table in OBJECTIVES.values() for name in table if name != "click"]

CASES = {
    **{name: ("click", PLAIN, {"model__name": name}) for name in INTERACTIONS},
    **{name: (name, EVERY_KIND if "next_item" in name else PLAIN, {}) for name in _OTHERS},
    "default with side inputs": ("click", _NUMBERS, {}),
    "rfd from all fields": ("rfd", PLAIN, {"pretrain__replacement": "global_uniform"}),
    "joint on every kind": ("joint", EVERY_KIND, {}),
    "cl4ctr on the table": (
        "cl4ctr",
        PLAIN,
        {"finetune__scope": "table", "finetune__mask": "feature", "finetune__encoder": "dnn"},
    ),
    "cl4ctr by dimension": (
        "cl4ctr",
        PLAIN,
        {"finetune__mask": "dimension", "finetune__encoder": "crossnet2"},
    ),
    **{f"head {name}": ("click", _LABELS, {"finetune__head": name}) for name in HEADS},
    **{
        f"sequences by {name}": ("click", EVERY_KIND, {"model__sequence_encoder": name})
        for name in SEQUENCE_ENCODERS
    },
}


def side_inputs(schema, folder):
    """Count target statistics on random rows, and rank the first field."""
    schema, random = (
        replace(PLAIN, fields=PLAIN.fields[: len(schema.fields)]),
        np.random.default_rng(0),
    )
    ids = random.integers(2, SIZE, size=(len(schema.fields), 400), dtype=np.int32)
    split = write_rows(str(folder), schema, map(pa.array, ids), pa.array(ids[0] % 2, pa.int8()))
    sample = RowSample.of(Dataset.of(str(folder), schema, split))
    counted = first_tallies(sample, schema)
    ranks = levels._state({0: np.arange(SIZE, dtype=np.int16)}, schema)
    return {f"statistics.{k}": v for k, v in counted.items()} | {
        f"ranks.{k}": v for k, v in ranks.items()
    }


def build(case, folder):
    """Return a case's model, whose tables hold nothing, and its schema."""
    objective, schema, given = CASES[case]
    stage = stage_of(objective)
    if "side inputs" not in case:  # One MLP is quicker than the default model's several.
        given = given if "model__name" in given else {"model__name": "dnn", **given}
    config = settings(**given, **{f"{stage}__objective": objective})
    side = side_inputs(schema, folder) if "side inputs" in case else None
    model = build_model(config, stage, schema, side)
    assert (model.side_inputs is not None) == ("side inputs" in case)
    return model, schema


def encoded_rows(schema):
    random = np.random.default_rng(0)
    lengths = np.arange(ROWS) % 3 + 1
    bags = [
        Bags(random.integers(SIZE, size=lengths.sum(), dtype=np.int32), lengths)
        for field in schema.fields
        if field.is_jagged
    ]
    single = random.integers(SIZE, size=(len(schema.single_valued), ROWS), dtype=np.int32)
    dense = random.random((ROWS, schema.dense_width), np.float32) if schema.dense_width else None
    return Ids(single, bags, dense)


def batch_of(schema):
    rows = encoded_rows(schema)
    bags = iter(rows.bags)
    lengths = [torch.tensor(next(bags).lengths) if f.is_jagged else None for f in schema.fields]
    return replace(
        blank_batch(schema, ROWS),
        features=from_columns(schema.keys, list(map(torch.tensor, rows.by_field(schema))), lengths),
        dense=None if rows.dense is None else torch.tensor(rows.dense),
        weights=torch.ones(ROWS, dtype=torch.float64),
        traffic_weights=torch.ones(ROWS, dtype=torch.float64),
    )


def for_scoring(model, schema):
    """Return a model that scores with a click model's layers, and random tables."""
    backbone = model.backbone
    widths = table_widths(backbone.tables.width, backbone.interaction)
    tables = {
        name: WholeTable(torch.randn(schema.features, n) / 10, None) for name, n in widths.items()
    }
    line = torch.tensor([1.1, 0.2], dtype=torch.float64)
    heads = model.objective.head if schema.labels else None
    parts = backbone.interaction, backbone.embedder, line, heads, model.side_inputs
    return InferenceModel(schema, tables, *parts).eval()
