"""The part of a model that pretraining hands on to finetuning."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple, Self

import torch
from torch import Tensor, nn

from prectr.modules.added_fields import ADDED_FIELDS
from prectr.modules.embedding.embedder import Embedder
from prectr.modules.embedding.history import LookedUp
from prectr.modules.embedding.number_addends import NumberAddends
from prectr.modules.embedding.tables import Tables, named_tables
from prectr.modules.embedding.unrolling import EmbedderInputs
from prectr.modules.interaction import Interaction
from prectr.modules.schema import Schema

if TYPE_CHECKING:
    from torchrec.sparse.jagged_tensor import KeyedJaggedTensor

    from prectr.modules.events import Events
    from prectr.modules.seats import Seats
    from prectr.modules.side_inputs.layer import Addend

INIT_STD = 0.01


class Encoding(NamedTuple):
    """What the backbone hands to an objective."""

    embeddings: Tensor
    """The fields' embeddings before any mask, of shape [looked-up rows, F, D]."""
    q: Tensor
    """The interaction's output, of shape [rows of all views, Q]."""
    sequences: LookedUp | None = None
    """Each sequence's looked-up rows, by its field's number."""
    inputs: Tensor | None = None
    """The embeddings as the interaction got them, with any mask and side inputs."""


def reduced(embeddings: Tensor) -> Tensor:
    """Cast to autocast's precision once, so that a network's element-wise steps use it too."""
    device = embeddings.device.type
    if torch.is_autocast_enabled(device):
        return embeddings.to(torch.get_autocast_dtype(device))
    return embeddings


class Mask(nn.Module):
    """Prepare an interaction's input. MAP's <MASK> is one vector for all fields."""

    def __init__(self, width: int, masks: bool) -> None:
        super().__init__()
        self.vector = nn.Parameter(torch.randn(width) * INIT_STD) if masks else None

    def forward(
        self,
        embeddings: Tensor,
        masked: Tensor | None,
        lookup_only: int,
        addend: Addend | None = None,
    ) -> Tensor:
        if lookup_only:
            embeddings = embeddings[:-lookup_only]
        if addend is not None:
            embeddings = addend.added_to(reduced(embeddings))
        if masked is not None and self.vector is not None:
            # This is exact at weights of 0 and 1, and unlike `where` is vectorised on a CPU.
            weights = masked[..., None].to(embeddings.dtype)
            embeddings = embeddings.lerp(self.vector.to(embeddings.dtype), weights)
        return reduced(embeddings)


class ExtraTable(nn.Module):
    """Look up an extra table, and mask it too, lest a masked value leak through."""

    def __init__(self, tables: Tables, masks: bool) -> None:
        super().__init__()
        self.tables = tables
        self.mask = Mask(tables.width, masks)

    def forward(
        self, features: KeyedJaggedTensor, masked: Tensor | None, lookup_only: int
    ) -> Tensor:
        embeddings: Tensor = self.mask(self.tables(features), masked, lookup_only)
        return embeddings


class Backbone(nn.Module):
    """The embedding tables and an interaction."""

    absent: Tensor | None

    def __init__(
        self,
        schema: Schema,
        width: int,
        interaction: Interaction,
        shared: bool,
        masks: bool,
        embedder: Embedder | None = None,
    ) -> None:
        super().__init__()
        self.tables = Tables.of_fields(schema, shared, width, INIT_STD, bool(schema.sequences))
        self.unrolls = bool(schema.sequences)
        self.embedder, self.embedder_inputs = embedder, EmbedderInputs(schema, shared)
        self.numbers = NumberAddends.of(schema, shared) if embedder else None
        self.mask = Mask(width, masks)
        absent = [[field.is_absent] for field in schema.fields]
        marks = torch.tensor(absent) if [True] in absent else None
        self.register_buffer("absent", marks, persistent=False)
        # These are the extra tables. Stored weights depend on the attribute's name.
        self.more = nn.ModuleDict(
            {
                name: ExtraTable(Tables.of_fields(schema, shared, extra_width, INIT_STD), masks)
                for name, extra_width in interaction.table_widths.items()
            }
        )
        self.interaction = interaction
        self._interaction_frozen = False

    def forward(
        self,
        features: KeyedJaggedTensor,
        masked: Tensor | None = None,
        lookup_only: int = 0,
        dense: Tensor | None = None,
        unrolled: KeyedJaggedTensor | None = None,
        addend: Addend | None = None,
        events: Events | None = None,
        seats: dict[int, Seats] | None = None,
    ) -> Encoding:
        """Encode rows from the attributes of a corrupted `Batch`, and the side inputs' addend."""
        embeddings = self.tables(unrolled if self.unrolls else features)
        sequences = None
        if self.numbers is not None:
            embeddings = self.numbers(self.embedder, embeddings, features, dense)
        elif self.embedder is not None:
            parts = self.embedder_inputs(embeddings, features, dense, events, seats)
            sequences = parts[3]
            embeddings = self.embedder(parts[0], parts[1], parts[2], sequences, masked)
        extra_embeddings = {
            name: lookup(features, masked, lookup_only) for name, lookup in self.more.items()
        }
        inputs = self.mask(embeddings, masked, lookup_only, addend)
        if self.absent is not None:
            # Before batch norm, a constant's gradient is rounding error, which Adagrad follows.
            inputs = torch.where(self.absent, inputs.detach(), inputs)
        return Encoding(embeddings, self.interaction(inputs, **extra_embeddings), sequences, inputs)

    def freeze_embeddings(self) -> None:
        for tables in named_tables(self).values():
            tables.readout.frozen = True
        if self.embedder is not None:
            self.embedder.dense.requires_grad_(False)

    def freeze_interaction(self) -> None:
        """Freeze the interaction, in evaluation mode so that its running statistics stay put."""
        self._interaction_frozen = True
        for layers in self._above_embeddings():
            layers.requires_grad_(False).eval()
        if added := getattr(self.interaction, ADDED_FIELDS, None):
            added.requires_grad_()

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for layers in self._above_embeddings():
            layers.train(mode and not self._interaction_frozen)
        return self

    def _above_embeddings(self) -> list[nn.Module]:
        """Return the interaction, and the sequence encoders, which are frozen with it."""
        return [self.interaction, *([self.embedder.histories] if self.embedder else [])]
