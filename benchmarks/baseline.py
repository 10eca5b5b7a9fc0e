"""The papers' recipes in plain PyTorch: one nn.Embedding, and AdamW over the whole table."""

import math
from collections.abc import Iterable
from functools import partial

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn
from torch.nn.functional import (
    binary_cross_entropy_with_logits,
    cross_entropy,
    dropout,
    normalize,
    softplus,
)

from prectr.benchmarks.workload import Workload
from prectr.modules.backbone import reduced
from prectr.modules.pretraining.corruption import count_of
from prectr.modules.schema import Schema
from prectr.pipeline.config.registry import build_interaction
from prectr.pipeline.data.dataset import Dataset
from prectr.pipeline.data.targets import LABEL


def in_memory(rows: Dataset, device: torch.device) -> tuple[Tensor, Tensor]:
    """Load all rows as [N, F] ids, each numbered within its field, and [N] labels."""
    table = pa.Table.from_batches(map(rows.read, rows.groups))
    ids = np.stack([table[key].to_numpy() for key in rows.schema.keys], 1)
    # The papers' recipe has one label and no weights, and learns a missing label as 0.
    labels = table[LABEL].fill_null(0).to_numpy().astype(np.float32)
    return torch.from_numpy(ids).long().to(device), torch.from_numpy(labels).to(device)


def _table(rows: int, width: int) -> nn.Embedding:
    table = nn.Embedding(rows, width)
    nn.init.normal_(table.weight, std=0.01)
    return table


def _two_layers(size: int, hidden: int, out: int) -> nn.Module:
    return nn.Sequential(nn.Linear(size, hidden), nn.ReLU(inplace=True), nn.Linear(hidden, out))


class PlainAdamW:
    """AdamW as MAP's code has it from the Transformers library, without any temporary.

    torch's default makes one more pass over the table, and allocates two copies of it.
    """

    def __init__(self, parameters: Iterable[Tensor], lr: float, weight_decay: float) -> None:
        self._lr, self._weight_decay, self._steps = lr, weight_decay, 0
        self._states = [(p, torch.zeros_like(p), torch.zeros_like(p)) for p in parameters]

    @torch.no_grad()
    def step(self) -> None:
        self._steps += 1
        rate = self._lr * math.sqrt(1 - 0.999**self._steps) / (1 - 0.9**self._steps)
        for weight, mean, square in self._states:
            if (gradient := weight.grad) is not None:
                mean.lerp_(gradient, 0.1)
                square.mul_(0.999).addcmul_(gradient, gradient, value=0.001)
                root = torch.sqrt(square, out=gradient).add_(1e-8)
                weight.mul_(1 - self._lr * self._weight_decay).addcdiv_(mean, root, value=-rate)


class Baseline(nn.Module):
    """The baseline has the trainer's interaction, and keeps all rows in the device's memory."""

    def __init__(
        self,
        work: Workload,
        rows: Dataset,
        device: torch.device,
        fused: bool = False,
        bf16: bool = False,
    ) -> None:
        super().__init__()
        schema, width = rows.schema, work.config.model.table_width
        self.objective, self.batch_size = work.objective, work.batch_size
        self.options = work.config.stage(work.stage).options
        self.fields, self.mask_id = len(schema.fields), schema.features
        self.ids, self.labels = in_memory(rows, device)
        self.ids += torch.from_numpy(schema.offsets).to(device)
        self.embedding = _table(schema.features + 1, width)
        self.interaction = build_interaction(work.config, schema, work.stage)
        widths = self.interaction.table_widths.items()
        self.extra_tables = nn.ModuleDict(
            {name: _table(schema.features + 1, dim) for name, dim in widths}
        )
        self._add_heads(schema, width)
        self.to(device)
        self.bf16 = bf16
        optimizer = partial(torch.optim.AdamW, fused=True) if fused else PlainAdamW
        self.optimizer = optimizer(self.parameters(), lr=1e-3, weight_decay=0.05)

    def _add_heads(self, schema: Schema, width: int) -> None:
        objective, size = self.objective, self.interaction.output_dim
        head_dim, device = self.options.get("head_dim", 0), self.ids.device
        if objective in ("click", "cl4ctr"):
            self.click = nn.Linear(size, 1)
        if objective in ("rfd", "joint"):
            self.detect = _two_layers(size, head_dim * self.fields, self.fields)
        if objective in ("mfp", "joint", "mf4uip"):
            self.project = nn.Linear(size, head_dim * self.fields)
        if objective in ("mfp", "joint"):
            counts = torch.from_numpy(np.concatenate([field.counts[:] for field in schema.fields]))
            frequency = counts.double().to(device) / counts.sum().item()
            self.cumulative = frequency.cumsum(0)
            self.log_frequency = frequency.clamp(min=1e-12).log().float()
            self.vectors = _table(schema.features, head_dim)
            self.biases = nn.Embedding.from_pretrained(self.log_frequency[:, None].clone(), False)
        if objective == "mf4uip":
            self.softmax = nn.Linear(head_dim, schema.features)
        if objective == "scarf":
            self.match = _two_layers(size, head_dim, head_dim)
        if objective == "cl4ctr":
            shape = width, 1, self.options["encoder_hidden"], self.options["encoder_dropout"]
            layers = range(self.options["encoder_layers"])
            self.encoder = nn.Sequential(
                *(nn.TransformerEncoderLayer(*shape, batch_first=True) for _ in layers)
            )
            self.projectors = nn.ModuleList(nn.Linear(self.fields * width, width) for _ in "ab")

    def epoch(self, steps: int | None = None) -> Tensor:
        """Train for one pass over the rows, or those of so many steps, and return the last loss."""
        rows = len(self.ids[: steps and steps * self.batch_size])
        for batch in torch.randperm(rows, device=self.ids.device).split(self.batch_size):
            self.zero_grad()
            objective = getattr(self, f"_{self.objective}")
            with torch.autocast(batch.device.type, torch.bfloat16, enabled=self.bf16):
                loss: Tensor = objective(self.ids[batch], self.labels[batch])
            loss.backward()
            self.optimizer.step()
        return loss.detach()

    def forward(self, ids: Tensor, embeddings: Tensor | None = None) -> Tensor:
        extra_embeddings = {name: table(ids) for name, table in self.extra_tables.items()}
        embeddings = self.embedding(ids) if embeddings is None else embeddings
        q: Tensor = self.interaction(reduced(embeddings), **extra_embeddings)
        return q

    def _pick(self, ids: Tensor) -> Tensor:
        count = count_of(self.fields, self.options["corrupt_ratio"])
        return torch.rand(ids.shape, device=ids.device).topk(count).indices

    def _replaced(self, ids: Tensor) -> Tensor:
        fields = self._pick(ids)
        return ids.scatter(1, fields, self.ids[torch.randint_like(fields, len(self.ids)), fields])

    def _masked(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Mask some fields, and return the hidden vector and the true feature of each."""
        fields = self._pick(ids)
        hidden = self.project(self(ids.scatter(1, fields, self.mask_id)))
        hidden = hidden.view(len(ids), self.fields, -1).take_along_dim(fields[..., None], dim=1)
        return hidden, ids.gather(1, fields)

    def _click(self, ids: Tensor, labels: Tensor, embeddings: Tensor | None = None) -> Tensor:
        return binary_cross_entropy_with_logits(self.click(self(ids, embeddings))[:, 0], labels)

    def _rfd(self, ids: Tensor, labels: Tensor) -> Tensor:
        corrupted = self._replaced(ids)
        logits = self.detect(self(corrupted))
        return binary_cross_entropy_with_logits(logits, (corrupted != ids).float())

    def _mfp(self, ids: Tensor, labels: Tensor) -> Tensor:
        (hidden, true), samples = self._masked(ids), self.options["noise_samples"]
        uniform = torch.rand(*true.shape, samples, device=ids.device).double()
        candidates = torch.cat([true[..., None], torch.searchsorted(self.cumulative, uniform)], 2)
        # The backward of `index_select` is several times as fast as that of an embedding on a CPU.
        vectors, biases = (
            table.weight.index_select(0, candidates.flatten()).view(*candidates.shape, -1)
            for table in (self.vectors, self.biases)
        )
        scores = (vectors * hidden[:, :, None]).sum(3) + biases[..., 0]
        scores = scores - self.log_frequency[candidates] - math.log(samples)
        return (softplus(-scores[..., 0]) + softplus(scores[..., 1:]).sum(2)).mean()

    def _joint(self, ids: Tensor, labels: Tensor) -> Tensor:
        weight = float(self.options["mfp_weight"])
        return weight * self._mfp(ids, labels) + (1 - weight) * self._rfd(ids, labels)

    def _mf4uip(self, ids: Tensor, labels: Tensor) -> Tensor:
        hidden, true = self._masked(ids)
        return cross_entropy(self.softmax(hidden.flatten(0, 1)), true.flatten())

    def _scarf(self, ids: Tensor, labels: Tensor) -> Tensor:
        views = self.match(self(torch.cat([ids, self._replaced(ids)])))
        clean, corrupted = normalize(views, dim=1).chunk(2)
        logits = clean / self.options["temperature"] @ corrupted.T
        return cross_entropy(logits, torch.arange(len(ids), device=ids.device))

    def _cl4ctr(self, ids: Tensor, labels: Tensor) -> Tensor:
        """Use the paper's random mask and Transformer, and alignment over all pairs of rows."""
        options, embeddings = self.options, self.embedding(ids)
        first, second = (
            project(self.encoder(dropout(embeddings, options["mask_ratio"])).flatten(1))
            for project in self.projectors
        )
        left, right = torch.triu_indices(len(ids), len(ids), 1, device=ids.device)
        differences = embeddings.index_select(0, left) - embeddings.index_select(0, right)
        units = normalize(embeddings, dim=2)
        cosines = (units @ units.mT).triu(1).sum((1, 2)) / max(1, math.comb(self.fields, 2))
        loss: Tensor = (
            self._click(ids, labels, embeddings)
            + options["alpha"] * (first - second).square().sum(1).mean()
            + options["beta"] * (differences.square().sum(2).mean() + cosines.mean())
        )
        return loss
