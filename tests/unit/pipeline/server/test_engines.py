"""A trace of any built-in model, with shared or padded bags, scores as `prectr predict` does."""

import numpy as np
import pytest
import torch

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
from prectr.pipeline.serving.loading import new_interaction
from prectr.pipeline.serving.model import scores
from prectr.pipeline.serving.server.batches import batches, random_ids, scores_of
from prectr.pipeline.serving.server.engines import TorchEngine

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


@pytest.mark.parametrize(("settings", "fields"), CASES, ids=[str(case[0]) for case in CASES])
def test_a_trace_scores_as_the_network_does(settings, fields):
    torch.manual_seed(0)
    config, schema = resolve(settings).config, Schema(fields, "test", 100)
    interaction = new_interaction(config, schema)
    tables = {
        name: WholeTable(torch.randn(schema.features, width) / 4, None)
        for name, width in table_widths(config.model.table_width, interaction).items()
    }
    network = InferenceModel(schema, tables, interaction, build_embedder(config, schema))
    network.eval().requires_grad_(False)
    engine = TorchEngine(network, next(batches(random_ids(schema, 3), shares_bags=True)))
    for rows, shared in ((1, False), (14, False), (6, True)):
        ids, repeats = random_ids(schema, rows, shared), rows if shared else 1
        bags = [Bags(np.tile(bag.ids, repeats), np.tile(bag.lengths, repeats)) for bag in ids.bags]
        expected = scores(network, Ids(ids.single.T, bags, ids.dense))
        np.testing.assert_allclose(scores_of(engine, ids), expected, atol=1e-6, rtol=0)
