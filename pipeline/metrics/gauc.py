"""GAUC: the AUC within each value of one column, such as the user, weighted by the groups' rows.

With sample weights, a group's AUC is weighted, and the group weighs as much as its rows together.
NDCG and recall at k are plain means over the groups that have a click. Rows that tie share their
ranks evenly, and rows that weigh nothing are left out.
"""

import tempfile
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from prectr.modules.batch import Batch
from prectr.modules.schema import FIRST_VALUE, MISSING, UNKNOWN, Schema
from prectr.pipeline.config.schema import Config
from prectr.pipeline.data.held_out import HeldOut
from prectr.pipeline.data.sql import file_literal, scratch_database
from prectr.pipeline.data.values.cells import same_name
from prectr.pipeline.distributed.context import DistributedContext
from prectr.pipeline.errors import UserError, quoted
from prectr.pipeline.metrics.scored import Scored

_SEND_ROWS = 1 << 19
_QUERY = """
WITH keyed AS (
    SELECT id, CASE WHEN id < {first_value} THEN text END AS cell, logit, clicked, weight
    FROM read_parquet({files}) LEFT JOIN cells USING (number)
    WHERE label = {label} AND (id >= {first_value} OR text IS NOT NULL)
), ties AS (
    SELECT id, cell, logit, count(*) AS size,
        count(*) FILTER (weight > 0) AS shown, count(*) FILTER (weight > 0 AND clicked) AS hits,
        fsum(weight * clicked::INT) AS positives, fsum(weight * (NOT clicked)::INT) AS negatives
    FROM keyed GROUP BY id, cell, logit
), ranked AS (
    SELECT *, sum(negatives) OVER (PARTITION BY id, cell ORDER BY logit) - negatives / 2 AS beaten,
        sum(shown) OVER (PARTITION BY id, cell ORDER BY logit DESC)::BIGINT AS last_rank,
        least(last_rank, {k}) AS stop, least(last_rank - shown, {k}) AS start
    FROM ties
), groups AS (
    SELECT sum(positives * beaten) / sum(positives) / sum(negatives) AS auc,
        sum(positives + negatives) AS weight, sum(size) AS size, sum(negatives) > 0 AS has_auc,
        fsum(hits / greatest(shown, 1) * ($gains[stop + 1] - $gains[start + 1]))
            / $gains[least(sum(hits), {k})::BIGINT + 1] AS ndcg,
        fsum(hits / greatest(shown, 1) * (stop - start)) / sum(hits) AS recall
    FROM ranked GROUP BY id, cell HAVING sum(positives) > 0
)
SELECT fsum(auc * weight) FILTER (has_auc) / fsum(weight) FILTER (has_auc),
    coalesce(sum(size) FILTER (has_auc), 0), fsum(ndcg) / count(*), fsum(recall) / count(*)
FROM groups
"""


class Grouping(NamedTuple):
    """A row's group is its id in a field, or else its cell in the prepared folder."""

    name: str
    key: str | None
    """The field's key. A column that is no input has none."""
    cells: HeldOut
    top_k: int


def find_grouping(config: Config, schema: Schema, folder: str) -> Grouping | None:
    """Find what `metrics.group_by` names in a prepared folder, if it is set."""
    name, cells, top_k = config.metrics.group_by, HeldOut(folder), config.metrics.top_k or 10
    if name is None:
        return None
    for key, field in zip(schema.keys, schema.fields, strict=True):
        if same_name(field.name) == same_name(name):
            if not field.is_jagged:
                return Grouping(field.name, key, cells, top_k)
            break
    else:
        if column := cells.whole_column(name):
            return Grouping(column, None, cells, top_k)
    choices = ", ".join(quoted(field.name) for field in schema.fields if not field.is_jagged)
    raise UserError(
        f"Cannot group by {quoted(name)}. Choose a field of one value a row: {choices}. Any other"
        " column serves too, if you name it together with raw files that have it."
    )


class GroupedAuc:
    """Gather rows on the disk of rank 0 for GAUC. Without groups, it does nothing.

    Missing values are left out. So are out-of-vocabulary ones, in a prepared folder without
    held-out cells, which cannot tell them apart.
    """

    def __init__(self, grouping: Grouping | None, split: str, context: DistributedContext) -> None:
        self._grouping, self._split, self._context = grouping, split, context
        self._folder = tempfile.TemporaryDirectory(prefix="prectr-")
        self._waiting: list[pa.Table] = []
        self._unsent = 0
        self._files: list[str] = []

    def add(self, batch: Batch, scored: Sequence[Scored]) -> None:
        if self._grouping is None:
            return
        assert batch.numbers is not None
        key, numbers = self._grouping.key, batch.numbers.cpu().numpy()
        ids = batch.features[key].values().cpu().numpy() if key else np.full(len(numbers), UNKNOWN)
        for label, (rows, logits, clicked, weights) in enumerate(scored):
            columns = {
                "label": np.full(len(rows), label, np.int8),
                "number": numbers[rows],
                "id": ids[rows],
                "logit": logits,
                "clicked": clicked,
                "weight": np.ones(len(rows)) if weights is None else weights,
            }
            self._waiting.append(pa.table(columns).filter(ids[rows] != MISSING))
        # The total is the same on every rank, so all of them send at the same step.
        self._unsent += batch.position.total
        if self._unsent >= _SEND_ROWS:
            self._send()

    def result(self, label: int) -> dict[str, Any]:
        """Return the metrics of the label with this number. Every rank must call this."""
        if (grouping := self._grouping) is None:
            return {}
        if self._waiting:
            self._send()
        found = self._context.on_rank0(lambda: self._query(grouping, label))
        names = "grouped_auc", "grouped_rows", "ndcg", "recall"
        return dict(zip(names, found, strict=True)) | {"top_k": grouping.top_k}

    def close(self) -> None:
        self._folder.cleanup()

    def _send(self) -> None:
        table = pa.concat_tables(self._context.all_gather(pa.concat_tables(self._waiting)))
        self._files.append(f"{self._folder.name}/{len(self._files)}.parquet")
        self._context.on_rank0(lambda: pq.write_table(table, self._files[-1]))
        self._waiting, self._unsent = [], 0

    def _query(self, grouping: Grouping, label: int) -> tuple[Any, ...]:
        files = f"[{', '.join(map(file_literal, self._files))}]"
        query = _QUERY.format(files=files, label=label, first_value=FIRST_VALUE, k=grouping.top_k)
        gains = np.r_[0, (1 / np.log2(np.arange(grouping.top_k) + 2)).cumsum()].tolist()
        with scratch_database() as database:
            database.execute("CREATE TEMP TABLE cells (number BIGINT, text VARCHAR)")
            for cells in grouping.cells.batches(grouping.name, self._split):
                database.from_arrow(cells).insert_into("cells")
            return database.execute(query, {"gains": gains}).fetchall()[0]
