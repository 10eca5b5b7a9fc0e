"""A trace of any built-in model, with shared or padded bags, scores as `prectr predict` does."""

import numpy as np
import pytest
import torch
from torch.profiler import profile

from prectr.modules.fields.base import Field
from prectr.modules.fields.multi_hot import MultiHotField
from prectr.modules.fields.number import NumberField
from prectr.modules.fields.sequence import SequenceField
from prectr.modules.inference.backbone import WholeTable, table_widths
from prectr.modules.inference.model import InferenceModel
from prectr.modules.interactions import INTERACTIONS
from prectr.modules.schema import Schema
from prectr.modules.sequence_encoders import SEQUENCE_ENCODERS
from prectr.pipeline.config.registry import build_embedder
from prectr.pipeline.config.resolver import resolve
from prectr.pipeline.data.encoding.ids import Bags, Ids
from prectr.pipeline.serving.batches import Footprint, batches, random_ids
from prectr.pipeline.serving.engines import footprint_of, scores, traced
from prectr.pipeline.serving.loading import new_interaction

COUNTS = np.ones(9, np.int64)
FIELDS = (
    MultiHotField("tags", COUNTS),
    NumberField("price", COUNTS, buckets=7),
    Field("item", COUNTS),
    SequenceField("item_history", COUNTS, length=5, history=0, target=2),
    Field("user", COUNTS),
)
CASES = [
    *(({"model.name": name}, FIELDS) for name in INTERACTIONS),
    *(({"model.sequence_encoder": name}, FIELDS) for name in SEQUENCE_ENCODERS),
    ({}, FIELDS[:1] * 2),
]


def build(settings, fields):
    torch.manual_seed(0)
    config, schema = resolve(settings).config, Schema(fields, "test", 100)
    interaction = new_interaction(config, schema)
    tables = {
        name: WholeTable(torch.randn(schema.features, width) / 4, None)
        for name, width in table_widths(config.model.table_width, interaction).items()
    }
    network = InferenceModel(schema, tables, interaction, build_embedder(config, schema))
    return network.eval().requires_grad_(False), schema


@pytest.mark.parametrize(("settings", "fields"), CASES, ids=[str(case[0]) for case in CASES])
def test_a_trace_scores_as_the_network_does(settings, fields):
    network, schema = build(settings, fields)
    engine = traced(network, schema)
    for rows, shared in ((1, False), (14, False), (6, True)):
        ids, repeats = random_ids(schema, rows, shared), rows if shared else 1
        bags = [Bags(np.tile(bag.ids, repeats), np.tile(bag.lengths, repeats)) for bag in ids.bags]
        expected = scores(network, Ids(ids.single, bags, ids.dense))
        np.testing.assert_allclose(engine(ids), expected, atol=1e-6, rtol=0)
        np.testing.assert_allclose(scores(network, ids), expected, atol=1e-6, rtol=0)


def test_long_histories_are_scored_in_bounded_memory():
    fields = (Field("item", COUNTS), SequenceField("item_history", COUNTS, 400, 0, 0))
    network, schema = build({"model.sequence_encoder": "hstu"}, fields)
    ids = random_ids(schema, 80)
    footprint_of(network)
    with profile(profile_memory=True) as profiled:
        found = scores(network, ids)
    events = profiled.profiler.kineto_results.events()
    changes = sorted((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]")
    assert 16 << 20 < np.cumsum([size for _, size in changes]).max() < 80 << 20
    apart = [scores(network, row) for row in batches(ids, Footprint(row=1 << 40))]
    np.testing.assert_allclose(found, np.concatenate(apart), atol=1e-6)
