"""`prectr prepare`: encoding raw files once, into a folder that many runs can share."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack

from prectr.pipeline.config.changes import first_difference
from prectr.pipeline.config.schema import DataSettings
from prectr.pipeline.data.dataset import Prepared
from prectr.pipeline.data.prepare.parts import CONTENTS
from prectr.pipeline.data.prepare.preparation import Preparation
from prectr.pipeline.distributed.group import SINGLE_PROCESS, RankGroup
from prectr.pipeline.errors import UserError
from prectr.pipeline.io import storage
from prectr.pipeline.io.lock import locked

logger = logging.getLogger(__name__)


def prepare(
    paths: Mapping[str, Sequence[str]],
    settings: DataSettings,
    out: str,
    group: RankGroup = SINGLE_PROCESS,
) -> None:
    """Write a prepared folder that any number of runs can share."""
    preparation = Preparation(paths, settings, needs_label=False, group=group)
    if preparation.is_in(out):
        logger.info(f"{out} already holds this data.")
        return

    def claim() -> None:
        stack.enter_context(locked(out))
        if Prepared.is_in(out):
            changed = first_difference(Prepared.load(out).request, preparation.request)
            raise UserError(f"{out} holds other prepared data ({changed}). Choose another --out.")
        storage.claim(out, CONTENTS, marker=".preparing")

    with ExitStack() as stack:
        group.on_rank0(claim)
        preparation.write(out)
        group.on_rank0(lambda: storage.remove(storage.join(out, ".preparing")))
