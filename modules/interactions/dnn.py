"""DNN."""

from torch import Tensor

from prectr.modules.interaction import Interaction
from prectr.modules.layers.mlp import MLP


class DNN(Interaction):
    """An MLP over the concatenated embeddings."""

    class Config(MLP.Config):
        pass

    def __init__(self, config: Config, fields: int, width: int) -> None:
        super().__init__(output_dim=config.hidden[-1])
        self.mlp = MLP(config, fields * width)

    def forward(self, embeddings: Tensor) -> Tensor:
        """Map [B, F, D] embeddings to [B, last hidden size]."""
        q: Tensor = self.mlp(embeddings.flatten(1))
        return q
