"""MAP's corruption layers (Lin et al., 2023, sections 3.2.1 and 3.3.1).

They have no parameters, so TorchRec's pipeline runs them a step ahead, with the exchange of ids.
"""

from dataclasses import replace

import torch
from torch import Tensor, nn

from prectr.modules.batch import Batch, single_valued
from prectr.modules.sampling import Draws, FrequencySampler
from prectr.modules.schema import Schema

CANDIDATE = "candidate"


class Corruption(nn.Module):
    """Picks floor(F x ratio) distinct fields of each row, and at least one."""

    def __init__(self, schema: Schema, ratio: float) -> None:
        super().__init__()
        self.keys = schema.keys
        # 100 x 0.29 is 28.999... in floating point.
        self.count = max(1, int(len(self.keys) * ratio + 1e-9))
        self.sampler = FrequencySampler(schema)

    def pick(self, draws: Draws) -> Tensor:
        """[B, m] field numbers."""
        return draws.per_row(len(self.keys)).topk(self.count).indices


class FeatureReplacement(Corruption):
    """Replaces the picked fields' values with draws by field frequency."""

    def forward(self, batch: Batch) -> Batch:
        draws = Draws(batch)
        fields = self.pick(draws)
        ids = batch.ids.scatter(1, fields, self.sampler.within(fields, draws.per_row(self.count)))
        # A draw can equal the original, and then nothing was replaced.
        targets = {"replaced": ids != batch.ids}
        return replace(batch, features=single_valued(self.keys, ids.T), targets=targets)


class FeatureMasking(Corruption):
    """Masks the picked fields, and lists the candidates that MFP must score.

    Those are the B x m true features, then K noise features for each group of rows.
    """

    def __init__(self, schema: Schema, ratio: float, noise_samples: int, group: int) -> None:
        super().__init__(schema, ratio)
        self.noise_samples = noise_samples
        self.group = group

    def forward(self, batch: Batch) -> Batch:
        draws = Draws(batch)
        fields = self.pick(draws)
        true = batch.ids.gather(1, fields) + self.sampler.offsets[fields]
        noise = self.sampler.anywhere(draws.per_group(self.group, self.noise_samples))
        candidates = torch.cat([true.flatten(), noise.flatten()])
        return replace(
            batch,
            masked=torch.zeros_like(batch.ids, dtype=torch.bool).scatter(1, fields, True),
            candidates=single_valued([CANDIDATE], candidates[None]),
            targets={"fields": fields},
        )
