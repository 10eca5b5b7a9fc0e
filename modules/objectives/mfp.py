"""Masked feature prediction."""

import math

from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.nn.functional import pad, softplus

from prectr.modules.backbone import INIT_STD, Encoding
from prectr.modules.batch import Batch
from prectr.modules.corruption import CANDIDATE, FeatureMasking
from prectr.modules.objective import Objective, Outcome
from prectr.modules.schema import Schema
from prectr.modules.tables import Tables


class MaskedFeaturePrediction(Objective):
    """Recovers masked features from among all M, by NCE (Lin et al., 2023, equation 7)."""

    class Config(Objective.Config):
        corrupt_ratio: float = Field(0.3, gt=0, lt=1)
        head_dim: PositiveInt = 32
        noise_samples: PositiveInt = 25
        noise_group: PositiveInt = 8
        """Rows whose masked fields share one draw of noise. Sharing keeps the expected loss."""

    def __init__(self, config: Config, schema: Schema, input_dim: int) -> None:
        super().__init__()
        self.config = config
        self.schema = schema
        self.vectors = Tables({CANDIDATE: schema.features}, config.head_dim, INIT_STD)
        self.biases = Tables({CANDIDATE: schema.features}, 1, init_std=0, decays=False)
        self.head = NoiseContrast(config, len(schema.fields), input_dim)

    def corruption(self) -> nn.Module:
        config = self.config
        return FeatureMasking(
            self.schema, config.corrupt_ratio, config.noise_samples, config.noise_group
        )

    def forward(self, encoding: Encoding, batch: Batch) -> Outcome:
        vectors, biases = self.vectors(batch.candidates), self.biases(batch.candidates)
        outcome: Outcome = self.head(encoding.q, vectors, biases, batch)
        return outcome


class NoiseContrast(nn.Module):
    """Scores each masked field's true feature against its group's noise.

    NCE's logit is h.v + b - ln(K p), for a feature of frequency p whose bias b starts at ln p.
    The table holds b - ln p, which starts at 0 and leaves only ln K to subtract.
    """

    def __init__(self, config: MaskedFeaturePrediction.Config, fields: int, input_dim: int) -> None:
        super().__init__()
        self.config = config
        self.project = nn.Linear(input_dim, fields * config.head_dim)

    def forward(self, q: Tensor, vectors: Tensor, biases: Tensor, batch: Batch) -> Outcome:
        width, samples = self.config.head_dim, self.config.noise_samples
        group = self.config.noise_group
        fields = batch.targets["fields"]
        rows, masked = fields.shape
        hidden = self.project(q).view(rows, -1, width)
        hidden = hidden.gather(1, fields[..., None].expand(-1, -1, width))  # [B, m, width]

        sizes = [rows * masked, len(vectors) - rows * masked]
        true_vectors, noise_vectors = vectors.split(sizes)
        true_biases, noise_biases = (biases - math.log(samples)).split(sizes)
        true = (hidden * true_vectors.view_as(hidden)).sum(2) + true_biases.view(rows, masked)

        # Lay the rows out in whole groups, so that scoring the noise is one matrix product.
        groups, before = sizes[1] // samples, batch.place.first % group
        grouped = pad(hidden, (0, 0, 0, 0, before, groups * group - before - rows))
        noise = grouped.view(groups, -1, width) @ noise_vectors.view(groups, samples, width).mT
        noise = noise + noise_biases.view(groups, 1, samples)
        noise = noise.view(-1, masked, samples)[before : before + rows]

        losses = softplus(-true) + softplus(noise).sum(2)
        return Outcome({"mfp": batch.mean(losses.mean(1))})
