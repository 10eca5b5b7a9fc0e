"""Reading rows through a frozen source, whose tables are sharded as any others are."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor, nn

from prectr.modules.backbone import Encoding
from prectr.modules.batch import Batch
from prectr.modules.objective import Objective, ObjectiveOutput
from prectr.modules.probe import Probe, Views
from prectr.modules.schema import Schema
from prectr.pipeline.checkpoint.local_shards import drop_cached_rows, local_shards
from prectr.pipeline.checkpoint.sources import StoredSource, masked_rows
from prectr.pipeline.checkpoint.weights import load_weights
from prectr.pipeline.config.resolver import resolve
from prectr.pipeline.config.schema import Config
from prectr.pipeline.config.stage import FINETUNE
from prectr.pipeline.data.dataset import Dataset
from prectr.pipeline.data.loader import BatchLoader
from prectr.pipeline.distributed.context import DistributedContext
from prectr.pipeline.sharding.apply import plan_layout, shard
from prectr.pipeline.training.activations import measure_activations
from prectr.pipeline.training.build import build_model
from prectr.pipeline.training.side_inputs.fitting import stored


class _Vectors(Objective):
    """Return a row's logits, q and embeddings side by side, in place of a loss."""

    def __init__(self, head: nn.Module | None) -> None:
        super().__init__()
        self.head = head

    def forward(self, encoding: Encoding, batch: Batch) -> ObjectiveOutput:
        assert encoding.inputs is not None
        logits = encoding.q[:, :0] if self.head is None else self.head(encoding.q)
        parts = (
            logits.mean(1) if logits.ndim > 2 else logits,
            encoding.q,
            encoding.inputs.flatten(1),
        )
        return ObjectiveOutput({}, torch.cat(parts, dim=1))


class FrozenSource:
    """One source of a run, on all ranks."""

    def __init__(
        self,
        source: StoredSource,
        run: str,
        schema: Schema,
        task: Config,
        context: DistributedContext,
    ) -> None:
        self._context, self._fields = context, schema.single_valued
        folder, weights = source.folder(run), context.on_rank0(lambda: source.weights(run))
        config, schema = resolve(source.settings).config, replace(schema, labels=source.labels)
        side = stored(folder, weights, context)
        model = build_model(config, FINETUNE, schema, side)
        head = model.objective.get_submodule("head") if source.is_supervised else None
        model.objective = _Vectors(head)
        self.logits = (len(source.labels) or 1) * source.is_supervised
        self._q = model.backbone.interaction.output_dim
        activations = context.on_rank0(
            lambda: measure_activations(config, FINETUNE, schema, context.device.type)
        )
        self._batch_size = size = activations.evaluation_rows(context.size)
        # Nothing is trained, so the tables take the optimizer with the least state.
        own = {"optimizer": "rowwise_adagrad", "placement": {}, "communication": "fp32"}
        tables = task.tables.model_copy(update=own)
        peak = activations.evaluation * size // context.size
        layout = plan_layout(model, schema, tables, size, peak, context)._replace(uses_ddp=False)
        self._model = shard(model, layout, tables, size, None, context).eval()
        load_weights(self._model.module, folder, weights, schema.fingerprint, context)
        for name, rows, first, _, _ in local_shards(self._model.module):
            for row, mask in masked_rows(folder, weights, schema, name).items():
                if 0 <= row - first < len(rows):
                    rows[row - first, : len(mask)] = mask
        drop_cached_rows(self._model.module)

    @torch.no_grad()
    def read(self, rows: Dataset, probe: Probe, reduce: Callable[[Views], Tensor]) -> Tensor:
        """Return on every rank what `reduce` makes of each row's views, in the rows' order."""
        context, found = self._context, None
        loader = BatchLoader(
            rows, self._batch_size, 0, context.rank, context.size, None, context.all_gather
        )
        for on_host in loader.for_evaluation(self._batch_size).epoch(0):
            batch = on_host.to(context.device)
            vectors = self._model(batch).logits.cpu()
            logits, q, embeddings = vectors.tensor_split([self.logits, self.logits + self._q], 1)
            by_field = on_host.features.values().split(on_host.features.length_per_key())
            ids = torch.stack([by_field[n] for n in self._fields]) if self._fields else q
            part = reduce(probe.views(logits, q, embeddings, ids))
            found = part.new_zeros(len(rows), part.shape[1]) if found is None else found
            assert on_host.numbers is not None
            found[on_host.numbers[on_host.real]] = part[on_host.real]
        assert found is not None
        return context.all_reduce_sum(found)
