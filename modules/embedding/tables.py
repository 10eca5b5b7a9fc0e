"""Embedding tables of any width, ready to be sharded."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, Self

import torch
from torch import Tensor, nn

from prectr.modules.embedding.unrolling import unrolled_keys
from prectr.modules.schema import Schema

if TYPE_CHECKING:
    from torchrec.sparse.jagged_tensor import KeyedJaggedTensor, KeyedTensor

KERNEL_ALIGNMENT = 4
"""FBGEMM's fused kernel takes only multiples of this width. Padding columns stay zero."""


class Table(NamedTuple):
    name: str
    keys: list[str]
    rows: int


class Tables(nn.Module):
    """Tables of one width, declared on the meta device, to be placed and filled later.

    Call the module once a step. Fused tables update in backward, so a second lookup would be a
    second optimizer step.
    """

    def __init__(
        self,
        tables: Sequence[Table],
        width: int,
        init_std: float,
        decays: bool = True,
        single_valued: bool = True,
    ) -> None:
        """`single_valued` promises that every bag holds one id, so that no lengths are sent."""
        # Objectives are listed, and their settings checked, where FBGEMM cannot load.
        from torchrec import EmbeddingBagCollection, EmbeddingBagConfig

        super().__init__()
        self.rows = sum(table.rows for table in tables)
        self.width = width
        self.padded_width = math.ceil(width / KERNEL_ALIGNMENT) * KERNEL_ALIGNMENT
        self.init_std = init_std
        self.decays = decays
        configs = [
            EmbeddingBagConfig(
                name=table.name,
                feature_names=table.keys,
                num_embeddings=table.rows,
                embedding_dim=self.padded_width,
                init_fn=lambda weight: weight,
            )
            for table in tables
        ]
        self.bags = EmbeddingBagCollection(configs, device=torch.device("meta"))
        self.bags.single_valued = single_valued
        self.readout = Readout([key for table in tables for key in table.keys], width)

    @classmethod
    def of_fields(
        cls, schema: Schema, shared: bool, width: int, init_std: float, unrolls: bool = False
    ) -> Self:
        """Declare the fields' tables, or one for all of them if `shared` is true.

        A sequence is averaged as a bag is, unless the tables are to look up `unrolled` features.
        """
        names, owners = schema.keys, schema.owners
        keys = unrolled_keys(schema) if unrolls else {i: [key] for i, key in enumerate(names)}
        in_order = [key for of_field in keys.values() for key in of_field]
        tables = {name: Table(name, [], rows) for name, rows in schema.tables.items()}
        for index, of_field in keys.items():
            tables[names[owners[index]]].keys.extend(of_field)
        declared = [Table("all", in_order, schema.features)] if shared else list(tables.values())
        jagged = any(field.is_jagged for field in schema.fields)
        built = cls(declared, width, init_std, single_valued=not jagged)
        built.readout.keys = in_order
        built.readout.averages = jagged and not unrolls
        return built

    def forward(self, features: KeyedJaggedTensor) -> Tensor:
        """Look the features up, as [B, keys, width] embeddings."""
        embeddings: Tensor = self.readout(self.bags(features), features)
        return embeddings


class Readout(nn.Module):
    """Put looked-up rows in the declared order, unpadded and at their true scale.

    A true weight is `scale` times the stored one. Lowering `scale` decays every row of every
    table at no cost. Gradients pass through unscaled, so they are those of the true weights.
    """

    def __init__(self, keys: list[str], width: int) -> None:
        super().__init__()
        self.keys = keys
        self.width = width
        self.scale = 1.0
        self.frozen = False
        self.averages = False
        self._order: Tensor | None = None

    def forward(self, pooled: KeyedTensor, features: KeyedJaggedTensor) -> Tensor:
        rows: Tensor = pooled.values()
        if self.scale != 1:  # Autograd does not see this, and no kernel keeps its output.
            rows.data.mul_(self.scale)
        rows = rows.view(len(rows), len(self.keys), -1)
        if pooled.keys() != self.keys:  # A sharded collection answers in its plan's order.
            if self._order is None:
                order = [pooled.keys().index(key) for key in self.keys]
                self._order = torch.tensor(order, device=rows.device)
            rows = rows.index_select(1, self._order)
        if self.width != rows.shape[2]:
            rows = rows[..., : self.width]
        # TorchRec's mean pooling is silently wrong where row-wise tables stand beside others.
        if self.averages:
            lengths = features.lengths().view(len(self.keys), -1).T.contiguous()
            rows = rows / lengths.to(rows.dtype)[..., None]
        # A sharded table cannot be told to need no gradient.
        return rows.detach() if self.frozen else rows


def named_tables(model: nn.Module) -> dict[str, Tables]:
    """Return every `Tables` in a model, by its path."""
    return {name: module for name, module in model.named_modules() if isinstance(module, Tables)}


def dense_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """Return the parameters that lie outside the tables, by name."""
    prefixes = tuple(f"{path}." for path in named_tables(model))
    named = model.named_parameters()
    return {name: parameter for name, parameter in named if not name.startswith(prefixes)}
