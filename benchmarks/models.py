"""Every model's AUC on one data set, as a Markdown table.

Each model is a run folder in OUT, so the command resumes, and several can share the models.
"""

import argparse
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from prectr.modules.interactions import INTERACTIONS
from prectr.pipeline.config.loading import read_settings
from prectr.pipeline.distributed.context import DistributedContext, init_distributed
from prectr.pipeline.errors import UserError
from prectr.pipeline.io import storage
from prectr.pipeline.jobs import train
from prectr.pipeline.observability.console import is_rank0, logging_to_console
from prectr.pipeline.observability.metrics_file import METRICS


def table(
    data: str,
    out: str,
    names: Sequence[str],
    overrides: Mapping[str, Any],
    context: DistributedContext,
) -> Iterator[str]:
    yield "| Model | Valid AUC | Test AUC | Test logloss | Seconds |"
    yield "|---|---|---|---|---|"
    for name in names:
        folder = storage.join(out, name)
        result = train.fit({"train": [data]}, {**overrides, "model.name": name}, folder, context)
        logged = map(json.loads, storage.read_text(storage.join(folder, METRICS)).splitlines())
        seconds = sum({line["stage"]: line["seconds"] for line in logged}.values())
        valid, test = result["valid"], result["test"]
        figures = f"{valid['auc']:.4f} | {test['auc']:.4f} | {test['logloss']:.4f} | {seconds:.0f}"
        yield f"| `{name}` | {figures} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", metavar="PREPARED_FOLDER")
    parser.add_argument("out", metavar="OUT")
    parser.add_argument("settings", nargs="*", metavar="key=value")
    parser.add_argument("--models", default=",".join(INTERACTIONS), metavar="A,B")
    arguments = parser.parse_intermixed_args()
    overrides, names = read_settings(None, arguments.settings), arguments.models.split(",")
    try:
        with logging_to_console(always=True), init_distributed() as context:
            lines = list(table(arguments.data, arguments.out, names, overrides, context))
    except UserError as error:
        parser.exit(2, f"prectr: {error}\n")
    if is_rank0():
        print("\n".join(lines))


if __name__ == "__main__":
    main()
