"""RFD and MFP for a training loop that has its own tables and layers."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torchrec import EmbeddingBagCollection, KeyedJaggedTensor

from prectr.modules.backbone import Encoding, Mask
from prectr.modules.batch import Batch, BatchPosition
from prectr.modules.objective import Objective, Sizes
from prectr.modules.objectives.mfp import MaskedFeaturePrediction
from prectr.modules.objectives.rfd import ReplacedFeatureDetection
from prectr.modules.schema import Field, Schema
from prectr.modules.tables import named_tables


class _Standalone(nn.Module):
    def __init__(
        self, kind: Any, counts: Mapping[str, ArrayLike], q_dim: int, settings: Any
    ) -> None:
        super().__init__()
        config = kind.Config(**settings)
        if config.mixes_fields:
            raise ValueError("A global replacement needs prectr's own shared table.")
        fields = tuple(Field(key, np.asarray(own, np.int64)) for key, own in counts.items())
        self._keys = list(counts)
        self.objective: Objective = kind(config, Schema(fields, "", 0), Sizes(0, q_dim))
        self.corruption = self.objective.corruption()

    def corrupt(self, features: KeyedJaggedTensor) -> Batch:
        """Look up the result's `features`. torch's generator decides the corruption."""
        if features.keys() != self._keys or not features.lengths().all():
            raise ValueError(f"Each row needs at least one id for each of {self._keys}, in order.")
        rows, seed = features.stride(), int(torch.randint(1 << 62, ()))
        weights = torch.full((rows,), 1 / rows, device=features.device())
        batch: Batch = self.corruption(
            Batch(features, weights, weights, BatchPosition(seed, 0, rows))
        )
        return batch

    def forward(self, q: Tensor, corrupted: Batch) -> Tensor:
        """[B, q_dim] -> the mean loss."""
        (loss,) = self.objective(Encoding(q, q), corrupted).losses.values()
        assert isinstance(loss, Tensor)
        return loss


class RFD(_Standalone):
    """`counts` has, for each key, how often each id occurs. Settings are those of `rfd`."""

    def __init__(self, counts: Mapping[str, ArrayLike], q_dim: int, **settings: Any) -> None:
        super().__init__(ReplacedFeatureDetection, counts, q_dim, settings)


class MFP(_Standalone):
    """The same for `mfp`. It has two EmbeddingBagCollections of its own, on the `device`."""

    def __init__(
        self,
        counts: Mapping[str, ArrayLike],
        q_dim: int,
        embedding_dim: int,
        device: str | torch.device = "meta",
        **settings: Any,
    ) -> None:
        super().__init__(MaskedFeaturePrediction, counts, q_dim, settings)
        self.masking = Mask(embedding_dim, masks=True)
        for path, tables in named_tables(self.objective).items():
            (table,), bound = tables.bags.embedding_bag_configs(), tables.init_std * 3**0.5
            bounds = {"weight_init_min": -bound, "weight_init_max": bound, "init_fn": None}
            config = replace(table, name=f"mfp_{path}", **bounds)
            tables.bags = EmbeddingBagCollection([config], device=torch.device(device))

    def mask(self, embeddings: Tensor, corrupted: Batch) -> Tensor:
        """[B, F, D] looked-up rows -> the same, with the mask vector in the masked fields."""
        masked: Tensor = self.masking(embeddings, corrupted.masked, 0)
        return masked
