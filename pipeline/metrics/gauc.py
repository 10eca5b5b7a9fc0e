"""GAUC: the AUC within each value of one field, such as the user, weighted by the groups' rows.

With sample weights, a group's AUC is weighted, and the group weighs as much as its rows together.
"""

import tempfile
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from prectr.modules.batch import Batch
from prectr.modules.schema import FIRST_VALUE, Schema
from prectr.pipeline.config.schema import Config
from prectr.pipeline.data.features.cells import same_name
from prectr.pipeline.data.sql import file_literal, scratch_database
from prectr.pipeline.distributed.context import DistributedContext
from prectr.pipeline.errors import UserError, quoted
from prectr.pipeline.metrics.scored import Scored

_SEND_ROWS = 1 << 19
_QUERY = """
WITH ties AS (
    SELECT id, logit, count(*) AS size,
        fsum(weight * clicked::INT) AS positives, fsum(weight * (NOT clicked)::INT) AS negatives
    FROM read_parquet({files}) WHERE label = {label} GROUP BY id, logit
), ranked AS (
    SELECT *, sum(negatives) OVER (PARTITION BY id ORDER BY logit) - negatives / 2 AS beaten
    FROM ties
), groups AS (
    SELECT sum(positives * beaten) / sum(positives) / sum(negatives) AS auc,
        sum(positives + negatives) AS weight, sum(size) AS size
    FROM ranked GROUP BY id HAVING sum(positives) > 0 AND sum(negatives) > 0
)
SELECT fsum(auc * weight) / fsum(weight), coalesce(sum(size), 0) FROM groups
"""


def grouping_field(config: Config, schema: Schema) -> str | None:
    """Return the key of the field that `metrics.group_by` names, if it names one."""
    name = config.metrics.group_by
    if name is None:
        return None
    for key, field in zip(schema.keys, schema.fields, strict=True):
        if same_name(field.name) == same_name(name) and not field.is_jagged:
            return key
    choices = ", ".join(quoted(field.name) for field in schema.fields if not field.is_jagged)
    raise UserError(
        f"Cannot group by {quoted(name)}. Choose a field of one value a row: {choices}."
    )


class GroupedAuc:
    """This class gathers rows on the disk of rank 0 for GAUC. Without a field, it does nothing.

    Missing and out-of-vocabulary values are left out, since each of them stands for many groups.
    """

    def __init__(self, key: str | None, context: DistributedContext) -> None:
        self._key, self._context = key, context
        self._folder = tempfile.TemporaryDirectory(prefix="prectr-")
        self._waiting: list[pa.Table] = []
        self._unsent = 0
        self._files: list[str] = []

    def add(self, batch: Batch, scored: Sequence[Scored]) -> None:
        if self._key is None:
            return
        ids = batch.features[self._key].values().cpu().numpy()
        for label, (rows, logits, clicked, weights) in enumerate(scored):
            columns = {
                "label": np.full(len(rows), label, np.int8),
                "id": ids[rows],
                "logit": logits,
                "clicked": clicked,
                "weight": np.ones(len(rows)) if weights is None else weights,
            }
            self._waiting.append(pa.table(columns).filter(ids[rows] >= FIRST_VALUE))
        # The total is the same on every rank, so all of them send at the same step.
        self._unsent += batch.position.total
        if self._unsent >= _SEND_ROWS:
            self._send()

    def result(self, label: int) -> dict[str, Any]:
        """Return the GAUC of the label with this number. Every rank must call this."""
        if self._key is None:
            return {}
        if self._waiting:
            self._send()
        auc, rows = self._context.on_rank0(lambda: self._query(label))
        return {"grouped_auc": auc, "grouped_rows": rows}

    def close(self) -> None:
        self._folder.cleanup()

    def _send(self) -> None:
        table = pa.concat_tables(self._context.all_gather(pa.concat_tables(self._waiting)))
        self._files.append(f"{self._folder.name}/{len(self._files)}.parquet")
        self._context.on_rank0(lambda: pq.write_table(table, self._files[-1]))
        self._waiting, self._unsent = [], 0

    def _query(self, label: int) -> tuple[Any, ...]:
        files = f"[{', '.join(map(file_literal, self._files))}]"
        with scratch_database() as database:
            return database.execute(_QUERY.format(files=files, label=label)).fetchall()[0]
