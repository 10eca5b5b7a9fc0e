"""Side inputs that are read ahead, and kept between epochs, against those read in each step."""

from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from support import make_rows, on_ranks, settings
from support.statistics import first_tallies

from prectr.pipeline.config.stage import FINETUNE
from prectr.pipeline.data.cold_start import hiding_for
from prectr.pipeline.training.side_inputs import ahead
from prectr.pipeline.training.side_inputs.levels import _state as ranks_state
from prectr.pipeline.training.side_inputs.sample import RowSample
from prectr.pipeline.training.trainer import Trainer

ROWS, EPOCHS = 301, 3


def train(context, rows, precision, reads_ahead):
    side = {f"statistics.{k}": v for k, v in first_tallies(RowSample.of(rows), rows.schema).items()}
    levels = np.random.default_rng(0).integers(0, 256, rows.schema.sizes[2], np.int16)
    side |= {f"ranks.{k}": v for k, v in ranks_state({2: levels}, rows.schema).items()}
    config = settings(model__name="committee", batch_size=40, precision=precision)
    with patch.object(ahead, "_ROWS_AT_ONCE", 130):
        trainer = Trainer(config, FINETUNE, rows.schema, len(rows), context, side)
    trainer.read_ahead = trainer.read_ahead if reads_ahead else None
    layer, loader = trainer.side_inputs.statistics, trainer.loader(rows)
    with patch.object(layer, "hosted", wraps=layer.hosted) as reading:
        losses = [loss for epoch in range(EPOCHS) for loss in trainer.train(loader.epoch(epoch))]
    return torch.stack(losses).tolist(), sum(
        call.args[0].shape[1] for call in reading.call_args_list
    )


def train_both_ways(context, rows, precision):
    return [train(context, rows, precision, reads_ahead) for reads_ahead in (True, False)]


@pytest.mark.parametrize(("hides", "precision"), [(False, "fp32"), (True, "fp32"), (True, "bf16")])
def test_a_row_is_read_again_only_if_its_ids_differ_and_no_loss_changes(tmp_path, hides, precision):
    rows, _, _ = make_rows(tmp_path, ROWS, bags=(1,))
    rows = replace(rows, hiding=hiding_for(rows, {2: 0.3}) if hides else None)
    (found, read), (expected, all_rows) = on_ranks(1, train_both_ways, rows, precision)[0]
    torch.testing.assert_close(found, expected, rtol=1e-2 if precision == "bf16" else 1e-5, atol=0)
    assert (1.3 * ROWS < read < 0.8 * all_rows) if hides else (ROWS <= read < 1.1 * ROWS)
