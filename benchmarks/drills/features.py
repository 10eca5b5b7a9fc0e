"""Peak memory as features grow: the counts and the sampler by rank count, and preparing."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import psutil

from prectr.benchmarks.drills.processes import PRECTR, peaks
from prectr.benchmarks.drills.rehearsal import expect, new_folder
from prectr.benchmarks.remote import Remote
from prectr.modules.pretraining.sampling import FeatureSampler, take_shares
from prectr.pipeline.data.encoding.encoder import load_schema
from prectr.pipeline.data.sql import connect, literal
from prectr.pipeline.distributed.context import init_distributed
from prectr.pipeline.distributed.hardware import peak_memory


@contextmanager
def _sampling(data: str) -> Iterator[list[int]]:
    """Yield the most bytes that loading the schema and filling the sampler added on any rank."""
    with init_distributed() as context:
        before = psutil.Process().memory_info().rss
        sampler = FeatureSampler(load_schema(data))
        take_shares(sampler, context.rank, context.size, context.all_gather)
        yield [max(context.all_gather(peak_memory() - before))]


def _sampler(folder: Path) -> None:
    log, data, memory = folder / "few.parquet", folder / "hashed", []
    peaks(*PRECTR, "synth", "--rows", 200_000, "--features", 10**8, "--out", log)
    hashed = "data.hash.user=70000000", "data.hash.item=30000000"
    peaks(*PRECTR, "prepare", log, "--label", "click", "--out", data, *hashed)
    for ranks in (2, 4):
        with Remote("a sampler", partial(_sampling, str(data)), ranks) as remote:
            memory.append(remote.call("pop") / 2**20)
    two, four = memory
    claim = f"a rank's counts and sampler peak at {two:,.0f} MiB on 2 ranks and {four:,.0f} on 4"
    expect(four < 0.6 * two, f"at 100M features, {claim}")


def _vocabulary(folder: Path) -> None:
    """Both sizes fill the database's memory, which grows with the values until it spills."""
    memory = []
    for millions in (30, 90):
        log, rows = folder / f"{millions}m.parquet", millions * 10**6
        with connect(1) as database:
            query = f"SELECT md5(range::VARCHAR) AS user FROM range({rows})"
            database.execute(f"COPY ({query}) TO {literal(str(log))}")
        settings = "data.columns.user=category", "data.min_count=1"
        memory += peaks(*PRECTR, "prepare", log, "--out", folder / f"{millions}m", *settings)
    small, large = memory
    claim = f"prepare peaks at {small:,.0f} and {large:,.0f} MiB for 30M and 90M distinct values"
    expect(large < 1.2 * small, claim)


if __name__ == "__main__":
    out = new_folder(__doc__)
    _sampler(out)
    _vocabulary(out)
