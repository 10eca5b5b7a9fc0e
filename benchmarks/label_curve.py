"""Pretraining's gain against the count of labels, on three public logs.

    python -m prectr.benchmarks.label_curve DATA_FOLDER OUT [--plot PNG]

Each point is one `finetune --pretrained` on a random sample of the training rows, with its own
control from scratch. The same command goes on from the runs that have finished.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import matplotlib
import pandas as pd
from matplotlib.figure import Figure

from prectr.pipeline.distributed.context import DistributedContext, init_distributed
from prectr.pipeline.jobs import train
from prectr.pipeline.report.charts import STYLE, Curves, draw_gains

LOGS = {
    "Census": ("census-kdd", "income_50k", "instance_weight,never_married"),
    "Groceries": ("groceries", "bought", "bought_two"),
    "KuaiRand": ("kuairand", "long_view", "is_like,seq_no"),
}
_LABELS = (1000, 8000)
_PRETRAINED_ROWS = 1_600_000
"""Pretraining takes the epochs that come nearest to so many rows."""


def gains(
    data: Path, out: Path, log: str, context: DistributedContext
) -> Iterator[tuple[str, int, Any]]:
    """Yield each arm's figures for each count of labels."""
    name, label, dropped = LOGS[log]
    whole, folder = data / name / "train.parquet", out / name
    rows = pd.read_parquet(whole)
    folder.mkdir(parents=True, exist_ok=True)
    files = {count: folder / f"labels-{count}.parquet" for count in _LABELS}
    for count, file in files.items():
        rows.sample(count, random_state=0).sort_index().to_parquet(file, index=False)
    epochs = round(_PRETRAINED_ROWS / len(rows))
    arms = {
        "default": ("committee", epochs),
        "DCNv2": ("dcnv2", epochs),
        "control": ("committee", 0),
    }
    for arm, (model, passes) in arms.items():
        backbone = str(folder / arm)
        settings = {
            "data.drop": f"{dropped},{label}",
            "model.name": model,
            "pretrain.epochs": passes,
        }
        train.pretrain({"train": [str(whole)]}, settings, backbone, context)
        settings = {"data.label": label, "finetune.refit": False, "metrics.importance_rows": 0}
        for count, file in (files | ({len(rows): whole} if passes else {})).items():
            paths = {"train": [str(file)], "test": [str(whole.with_name("test.parquet"))]}
            result = train.finetune(paths, settings, backbone, f"{backbone}-{count}", context)
            yield arm, count, result["reuse"]


def plot(logs: dict[str, Curves], path: str) -> None:
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(3.2 * len(logs), 3), layout="constrained")
        for number, (log, curves) in enumerate(logs.items(), 1):
            draw_gains(axes := figure.add_subplot(1, len(logs), number), curves)
            axes.set(title=log, ylabel=axes.get_ylabel() if number == 1 else "")
        axes.legend()
        figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--plot", metavar="PNG")
    arguments = parser.parse_args()
    logs: dict[str, Curves] = {log: {} for log in LOGS}
    print("| Log | Arm | Labels | From scratch | Gain | Interval |\n|---|---|---|---|---|---|")
    with init_distributed() as context:
        for log, curves in logs.items():
            for arm, count, figures in gains(arguments.data, arguments.out, log, context):
                curves.setdefault(arm, {})[count] = gain = figures["gain"]
                shown = "{mean:+.4f} | {low:+.4f} to {high:+.4f}".format(**gain)
                print(
                    f"| {log} | {arm} | {count:,} | {figures['scratch_auc']:.4f} | {shown} |",
                    flush=True,
                )
    if arguments.plot:
        plot(logs, arguments.plot)


if __name__ == "__main__":
    main()
