"""RFD and MFP for a training loop that brings its tables and layers."""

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
from prectr.modules.embedding.tables import named_tables
from prectr.modules.fields.base import Field
from prectr.modules.objective import Objective, Sizes
from prectr.modules.pretraining.mfp import MaskedFeaturePrediction
from prectr.modules.pretraining.rfd import ReplacedFeatureDetection
from prectr.modules.schema import Schema


class _Standalone(nn.Module):
    def __init__(
        self, objective_class: Any, counts: Mapping[str, ArrayLike], q_dim: int, settings: Any
    ) -> None:
        super().__init__()
        config = objective_class.Config(**settings)
        if config.mixes_fields:
            raise ValueError("A global replacement needs prectr's own shared table.")
        fields = tuple(
            Field(key, np.asarray(occurrences, np.int64)) for key, occurrences in counts.items()
        )
        self._keys = list(counts)
        self.objective: Objective = objective_class(config, Schema(fields, "", 0), Sizes(0, q_dim))
        self.corruption = self.objective.corruption()

    def corrupt(self, features: KeyedJaggedTensor) -> Batch:
        """Corrupt a batch with torch's generator. The caller looks up the result's `features`."""
        if features.keys() != self._keys or not features.lengths().all():
            raise ValueError(f"Each row needs at least one id for each of {self._keys}, in order.")
        rows, seed = features.stride(), int(torch.randint(1 << 62, ()))
        shares = torch.full((rows,), 1 / rows, device=features.device())
        batch: Batch = self.corruption(
            Batch(features, shares.new_zeros(rows, 0), shares, BatchPosition(seed, 0, rows))
        )
        return batch

    def forward(self, q: Tensor, corrupted: Batch) -> Tensor:
        """Return the mean loss of the [B, q_dim] encoding of a corrupted batch."""
        (loss,) = self.objective(Encoding(q, q), corrupted).losses.values()
        assert isinstance(loss, Tensor)
        return loss


class RFD(_Standalone):
    """Add replaced feature detection to another training loop.

    `counts` has, for each key, how often each id occurs. The settings are those of `rfd`.
    """

    def __init__(self, counts: Mapping[str, ArrayLike], q_dim: int, **settings: Any) -> None:
        super().__init__(ReplacedFeatureDetection, counts, q_dim, settings)


class MFP(_Standalone):
    """Add masked feature prediction to another training loop.

    `counts` has, for each key, how often each id occurs. The settings are those of `mfp`. The
    module holds two EmbeddingBagCollections, on `device`.
    """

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
        """Put the mask vector into the masked fields of [B, F, D] looked-up embeddings."""
        masked: Tensor = self.masking(embeddings, corrupted.masked, 0)
        return masked
