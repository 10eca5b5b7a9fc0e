"""Giving a run its frozen sources, without copying their weights."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

from prectr.pipeline.checkpoint.manifests import Weights
from prectr.pipeline.checkpoint.run_dir import RunDir, RunManifest
from prectr.pipeline.checkpoint.sources import StoredSource, digest_of
from prectr.pipeline.config.schema import HEAD_SETTINGS
from prectr.pipeline.config.stage import FINETUNE, PRETRAIN
from prectr.pipeline.data import learnt
from prectr.pipeline.data.encoding.encoder import Encoder
from prectr.pipeline.data.encoding.sources import SOURCES, encoded_sources, source_folder
from prectr.pipeline.data.prepare.for_sources import SourceData
from prectr.pipeline.distributed.group import RankGroup
from prectr.pipeline.io import storage

logger = logging.getLogger(__name__)

_SETTINGS = ("model.", HEAD_SETTINGS, "tables.shared", "data.negative_rate")


class Reused(NamedTuple):
    """A source where it lies now."""

    source: StoredSource
    encoder: str
    """The folder that holds its encoder."""

    def data(self, group: RankGroup, has_encoder: bool = True) -> SourceData:
        encoder = Encoder.load(self.encoder, group=group) if has_encoder else None
        return SourceData(encoder, learnt.RowRecord.load(self.source.path))


def as_source(run: RunDir, folder: str) -> StoredSource:
    """Describe the weights of one of a run's stages."""
    weights, is_supervised = Weights.load(folder), folder != run.stage_path(PRETRAIN)
    kept = _SETTINGS if is_supervised else ("model.", "tables.shared")
    return StoredSource(
        settings={key: value for key, value in run.settings.items() if key.startswith(kept)},
        is_supervised=is_supervised,
        labels=weights.labels,
        path=storage.absolute(folder),
        digest=digest_of(weights),
    )


def sources_of(run: RunDir) -> list[Reused]:
    """Return the sources that a finetuned run blends with its own model."""
    found, encoders = [], encoded_sources(run.folder)
    for number, source in enumerate(RunManifest.load(run.folder).sources):
        source.weights(run.folder)
        placed = source.model_copy(update={"path": storage.absolute(source.folder(run.folder))})
        found.append(Reused(placed, encoders.get(number, run.folder)))
    return found


def attach(run: RunDir, reused: Sequence[Reused], with_encoders: bool) -> None:
    """Enter the sources in a run that has not begun to finetune.

    Hard links take no room, and outlive the source's folder. Without them, the run refers to it.
    """
    if FINETUNE in run.begun_stages():
        return
    storage.remove(run.path(SOURCES))
    manifest = RunManifest.load(run.folder)
    manifest.sources = []
    for number, (source, encoder) in enumerate(reused):
        folder, path = source_folder(run.folder, number), source.path
        names = [*Weights.load(path).digests, learnt.FILE, Weights.FILE]
        pairs = ((storage.join(path, name), storage.join(folder, name)) for name in names)
        if path == storage.absolute(run.stage_path(PRETRAIN)):
            path = PRETRAIN.name
        elif all(storage.link(old, new) for old, new in pairs if storage.exists(old)):
            path = f"{SOURCES}/{number}"
        else:
            logger.info(f"{run.folder} reads its source in {path}, so keep that until you export.")
        if with_encoders:
            Encoder.copy(encoder, folder, may_link=True)
        manifest.sources.append(source.model_copy(update={"path": path}))
    manifest.save(run.folder)
