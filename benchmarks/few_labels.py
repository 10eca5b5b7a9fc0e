"""RFD against training from scratch, with a tenth of the labels and the same tuning for both.

Usage: python -m prectr.benchmarks.few_labels rfd|scratch PREPARED_FOLDER OUT_FOLDER

Both arms try GRID on the first seed and take the entry with the best validation AUC. That entry,
and the default settings, then run on every seed.
"""

import argparse
import itertools
import statistics
from typing import Any

from prectr.pipeline import jobs, storage
from prectr.pipeline.console import is_leader
from prectr.pipeline.world import World, join_world

SEEDS = (0, 1, 2)
GRID = [
    {"finetune.lr": lr, "finetune.table_lr": table_lr, "model.dropout": dropout} | length
    for lr, table_lr, dropout, length in itertools.product(
        (0.001, 0.003),
        (0.01, 0.05),
        (0.1, 0.4),
        ({}, {"finetune.epochs": 30, "finetune.patience": 30, "finetune.table_decay": 5}),
    )
]


def study(arm: str, data: str, out: str, world: World) -> list[str]:
    paths = {"train": [data]}

    def run(seed: int, entry: int | None) -> jobs.Result:
        given: dict[str, Any] = {"seed": seed, "finetune.label_fraction": 0.1}
        given |= {} if entry is None else GRID[entry]
        folder = storage.join(out, f"{arm}-{seed}-{'default' if entry is None else entry}")
        if arm != "rfd":
            return jobs.fit(paths, given | {"pretrain.objective": "none"}, folder, world)
        backbone = storage.join(out, f"backbone-{seed}")
        jobs.pretrain(paths, {"seed": seed}, backbone, world)
        return jobs.finetune(paths, given, backbone, folder, world)

    lines = []
    valid = [run(SEEDS[0], entry)["valid"]["auc"] for entry in range(len(GRID))]
    for entry in (None, valid.index(max(valid))):
        aucs = [run(seed, entry)["test"]["auc"] for seed in SEEDS]
        chosen = "defaults" if entry is None else GRID[entry]
        spread = f"{min(aucs):.4f} to {max(aucs):.4f}"
        lines.append(f"{arm}: test AUC {statistics.mean(aucs):.4f} ({spread}) with {chosen}")
    return lines


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("arm", choices=("rfd", "scratch"))
    parser.add_argument("data")
    parser.add_argument("out")
    arguments = parser.parse_args()
    with join_world() as joined:
        report = study(arguments.arm, arguments.data, arguments.out, joined)
    if is_leader():
        print("\n".join(report))
