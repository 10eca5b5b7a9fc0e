"""The tallies of values and of pairs of values, looked up by their ids."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from prectr.modules.side_inputs.key_index import KeyIndex, State, within

ID_LIMIT = 1 << 28
MAX_CROSSES = 128
"""A key packs the number of a cross and two ids into 63 bits."""
ALIAS_SLOTS = 1 << 20
"""The most slots for a field's aliases, which the ids of a larger field share."""


def packed(cross: Any, left: Any, right: Any) -> Any:
    """Return the keys of ids in a cross, which is a pair of fields or else one field twice."""
    return (cross * ID_LIMIT + left) * ID_LIMIT + right


def unpacked(keys: Tensor) -> tuple[Tensor, Tensor]:
    """Return each key's cross, and the [2, keys] ids."""
    return keys // ID_LIMIT**2, torch.stack([keys // ID_LIMIT, keys]) % ID_LIMIT


def alias_state(fields: Sequence[int], aliases: Sequence[Tensor]) -> State:
    """Return the state for these paired fields, each with the alias of each of its slots."""
    if not fields:
        return {}
    sizes = torch.tensor(list(map(len, aliases)))
    paired = torch.stack([torch.tensor(fields), sizes.cumsum(0) - sizes, sizes - 1])
    return {"aliases": torch.cat(list(aliases)).int(), "paired": paired}


class TallyTable(nn.Module):
    crosses: Tensor
    """[C, 2] places among the aliases of the `paired` fields and then the fields of one id."""
    tallies: Tensor
    """Each key's [2, labels] sums: of its rows' weights, and of their clicks above the rate.
    Where some rows have no label, a third sum counts those."""
    fold_tallies: Tensor | None
    """In training, [keys, FOLDS + 1, sums, labels]. Each fold has a view, and so do all rows."""
    aliases: Tensor | None
    """The id under which each value is counted in pairs, for each paired field in turn."""
    paired: Tensor | None
    """[3, P]: each paired field's place, where its aliases start, and its last slot."""

    def __init__(self, state: State) -> None:
        super().__init__()
        self.take(state)

    def take(self, state: State) -> None:
        self.index = KeyIndex(within(state, "index"))
        for name in ("crosses", "tallies", "aliases", "paired"):
            self.register_buffer(name, state.get(name))
        self.register_buffer("fold_tallies", state.get("fold_tallies"), persistent=False)

    def look_up(self, ids: Tensor, folds: Tensor | None) -> Tensor:
        """Map [fields of one id, B] ids to [C, B, sums x labels]. Training rows have folds."""
        if self.paired is not None and self.aliases is not None:
            fields, starts, lasts = self.paired.unbind()
            slots = (ids.index_select(0, fields) % ALIAS_SLOTS).minimum(lasts[:, None])
            aliases = self.aliases.gather(0, (slots + starts[:, None]).flatten())
            ids = torch.cat([aliases.view_as(slots).to(ids.dtype), ids])
        left, right = (ids.index_select(0, self.crosses[:, side]) for side in (0, 1))
        crosses = torch.arange(left.shape[0], device=ids.device)[:, None]
        places, tallies = self.index(packed(crosses, left, right)), self.tallies
        if folds is not None:
            assert self.fold_tallies is not None
            places = places * self.fold_tallies.shape[1] + folds
            tallies = self.fold_tallies.flatten(0, 1)
        return nn.functional.embedding(places, tallies.flatten(1))
