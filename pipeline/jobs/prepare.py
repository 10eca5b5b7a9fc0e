"""`prectr prepare`: encoding raw files once, into a folder that many runs can share."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack

from prectr.pipeline.config.changes import first_difference
from prectr.pipeline.config.schema import DataSettings
from prectr.pipeline.data.dataset import Prepared
from prectr.pipeline.data.prepare.parts import CONTENTS, PREPARED_FILES
from prectr.pipeline.data.prepare.preparation import Preparation
from prectr.pipeline.distributed.group import SINGLE_PROCESS, RankGroup
from prectr.pipeline.errors import UserError
from prectr.pipeline.io import outputs, storage
from prectr.pipeline.io.lock import locked
from prectr.pipeline.io.record import recording
from prectr.pipeline.jobs.inputs import raw_inputs
from prectr.pipeline.migrations.adoption import adopt

logger = logging.getLogger(__name__)

_PREPARED = outputs.FolderKind(".preparing", CONTENTS)


def prepare(
    paths: Mapping[str, Sequence[str]],
    settings: DataSettings,
    out: str,
    group: RankGroup = SINGLE_PROCESS,
    for_metrics: Sequence[str] = (),
) -> None:
    """Write a prepared folder that any number of runs can share."""
    preparation = Preparation(
        paths, settings, needs_label=False, group=group, for_metrics=for_metrics
    )
    marker = storage.join(out, _PREPARED.marker)
    if is_finished := preparation.is_in(out):
        logger.info(f"{out} already holds this data.")
        if not group.on_rank0(lambda: storage.exists(marker)):
            return

    def claim() -> None:
        files = raw_inputs(paths, preparation, out, _PREPARED.names)
        stack.enter_context(locked(out))
        if is_finished:
            return
        if Prepared.is_in(out):
            changed = first_difference(Prepared.load(out).request, preparation.request)
            raise UserError(f"{out} holds other prepared data ({changed}). Choose another --out.")
        outputs.claim(out, _PREPARED, adopt, files)
        outputs.check_free(record, out, PREPARED_FILES)

    with recording(out) as record, ExitStack() as stack:
        group.on_rank0(claim)
        if is_finished:
            preparation.clear_leftovers(out)
        else:
            preparation.write(out)
        group.on_rank0(lambda: storage.remove(marker))
