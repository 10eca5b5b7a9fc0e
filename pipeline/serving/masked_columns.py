"""Embedding rows without the columns that a backbone met masked, as one of its logs lacked them."""

import copy
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from prectr.modules.inference.backbone import InferenceBackbone
from prectr.modules.interaction import Interaction
from prectr.pipeline.checkpoint import state_names
from prectr.pipeline.checkpoint.manifests import Weights
from prectr.pipeline.checkpoint.run_dir import RunDir
from prectr.pipeline.checkpoint.tensor_files import read_rows
from prectr.pipeline.config.stage import PRETRAIN, Stage
from prectr.pipeline.data.dataset import Prepared
from prectr.pipeline.data.encoding.encoder import Encoder
from prectr.pipeline.data.values.cells import same_name
from prectr.pipeline.serving.encoding import ChunkEncoder


class _Masking(Interaction):
    """Show an interaction each table's mask vector in place of the fields that [F, 1] `marks`."""

    def __init__(self, interaction: Interaction, marks: Tensor, vectors: list[Tensor]) -> None:
        super().__init__(interaction.output_dim, interaction.table_widths)
        self.interaction: nn.Module = interaction
        self.marks, self.vectors = marks, vectors

    def forward(self, embeddings: Tensor, **extras: Tensor) -> Tensor:
        main, *others = (
            torch.where(self.marks.to(rows.device), vector.to(rows.device), rows)
            for vector, rows in zip(self.vectors, (embeddings, *extras.values()), strict=True)
        )
        q: Tensor = self.interaction(main, **dict(zip(extras, others, strict=True)))
        return q


class MaskedColumns:
    """Give rows the encoder and the network that suit the columns which they have."""

    def __init__(self, folder: str, stage: Stage, whole: ChunkEncoder) -> None:
        self._run, self._whole, self._optional = RunDir(folder), whole, set[str]()
        self._encoders = {frozenset[str](): whole}
        self._networks: dict[ChunkEncoder, InferenceBackbone] = {}
        fingerprint = whole.encoder.schema.fingerprint
        if not stage.supervised and Prepared.holds(self._run.data, fingerprint):
            names = [column.name for column in whole.encoder.columns for _ in column.field_names]
            kinds = Prepared.load(self._run.data).lacking
            self._optional = {names[field] for kind in kinds for field in kind}

    def encoder_for(self, names: Iterable[str]) -> ChunkEncoder:
        given, old = set(map(same_name, names)), self._whole.encoder
        lacking = frozenset(name for name in self._optional if same_name(name) not in given)
        if lacking.issuperset(old.names):
            return self._whole  # It refuses such rows.
        if lacking not in self._encoders:
            columns = [c.model_copy(update={"is_absent": c.name in lacking}) for c in old.columns]
            new = Encoder(columns, old.vocabularies, old.layouts, old.rows)
            new.profile, new.is_stored = old.profile, True
            self._encoders[lacking] = ChunkEncoder(new)
        return self._encoders[lacking]

    def network_for(self, encoder: ChunkEncoder, whole: InferenceBackbone) -> InferenceBackbone:
        """Return a network that masks the encoder's absent fields, on the same tables."""
        if encoder is not self._whole and encoder not in self._networks:
            weights = Weights.load(folder := self._run.stage_path(PRETRAIN))
            vectors = [
                read_rows(folder, weights, name, 0, weights.tensors[name].shape[0])
                for name in state_names.masks(whole.interaction.table_widths)
            ]
            marks = torch.tensor([[field.is_absent] for field in encoder.encoder.schema.fields])
            masked, masking = copy.copy(whole), _Masking(whole.interaction, marks, vectors)
            masked._modules = {**whole._modules, "interaction": masking}
            self._networks[encoder] = masked
        return self._networks.get(encoder, whole)
