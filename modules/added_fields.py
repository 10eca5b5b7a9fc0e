"""The way into a trained interaction for fields that it was not built for."""

import torch
from torch import Tensor, nn

from prectr.modules.interaction import Interaction

ADDED_FIELDS = "added_fields"


class AddedFields(nn.Module):
    """Add a linear map of the last fields' embeddings onto those of the interaction's own fields.

    The map starts at zero, so no score changes before a step, whatever the interaction. Each member
    of an ensemble has a map of its own.
    """

    def __init__(self, own: int, added: int, width: int, members: int) -> None:
        super().__init__()
        self.own, part = own, width // members
        self.weight = nn.Parameter(torch.zeros(added, members, part, own * part))

    def forward(self, embeddings: Tensor) -> Tensor:
        """Map [B, own + added, D] to [B, own, D]."""
        members, part = self.weight.shape[1:3]
        added = embeddings[:, self.own :].unflatten(2, (members, part)).permute(2, 0, 1, 3)
        addend: Tensor = torch.bmm(added.flatten(2), self.weight.transpose(0, 1).flatten(1, 2))
        addend = addend.unflatten(2, (self.own, part)).permute(1, 2, 0, 3).flatten(2)
        return embeddings[:, : self.own] + addend


def accept_added_fields(
    interaction: Interaction, own: int, added: int, width: int, members: int
) -> None:
    """Let an interaction of `own` fields take more. A hook keeps its weights' names."""
    widths = (width, *interaction.table_widths.values())
    maps = nn.ModuleList(AddedFields(own, added, of_table, members) for of_table in widths)
    interaction.add_module(ADDED_FIELDS, maps)
    interaction.register_forward_pre_hook(_onto_own_fields, with_kwargs=True)


def _onto_own_fields(
    interaction: Interaction, inputs: tuple[Tensor], extras: dict[str, Tensor]
) -> tuple[tuple[Tensor], dict[str, Tensor]]:
    main, *others = getattr(interaction, ADDED_FIELDS)
    by_table = zip(interaction.table_widths, others, strict=True)
    return (main(*inputs),), {name: mapped(extras[name]) for name, mapped in by_table}
