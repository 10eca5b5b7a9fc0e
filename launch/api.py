"""The Python interface, which `prectr` itself offers. torch is imported only once it is needed."""

import os
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from prectr.launch.isolation import library_call, torch_defaults
from prectr.pipeline.errors import UserError

if TYPE_CHECKING:
    from prectr.pipeline.serving.encoding import RowEncoder
    from prectr.pipeline.serving.model import Model

Path = str | os.PathLike[str]


@dataclass(frozen=True)
class Fitted:
    """The result of a finished run. It also serves as the path of the run's folder."""

    folder: str
    valid: dict[str, Any]
    test: dict[str, Any]
    """`valid` and `test` hold the metrics of `result.json`."""

    def __fspath__(self) -> str:
        return self.folder


def fit(
    data: Path | Sequence[Path] | Any,
    *,
    out: Path,
    label: str | Sequence[str] | None = None,
    preset: str | None = None,
    valid: Path | Sequence[Path] | Any = None,
    test: Path | Sequence[Path] | Any = None,
    by: str | Sequence[str] | None = None,
    order: str | None = None,
    of: str | Sequence[str] | None = None,
    last: int | None = None,
    events: Path | Sequence[Path] | Any = None,
    init_from: Path | None = None,
    config: Path | None = None,
    settings: Mapping[str, Any] | None = None,
    allow_skew: bool = False,
) -> Fitted:
    """Run `prectr fit` in this process.

    `data`, `valid`, `test` and `events` are paths, or rows as `Model.predict` takes them.
    `settings` has dotted keys, as {"finetune.epochs": 2}, and lies over the `config` file. `label`,
    `by` and `of` are one column, or a list of several. `allow_skew` lets an update go on with a
    column that has plainly changed.
    """
    with library_call(), tempfile.TemporaryDirectory(prefix="prectr-") as scratch:
        from prectr.launch import doctor
        from prectr.pipeline.config.keys import flatten
        from prectr.pipeline.config.loading import read_settings

        flags: dict[str, Any] = {"data.label": label, "data.preset": preset}
        flags |= {"data.by": by, "data.order": order, "data.of": of, "data.last": last}
        overrides = read_settings(os.fspath(config) if config else None, [])
        overrides |= flatten(settings or {})
        overrides |= {key: value for key, value in flags.items() if value is not None}
        splits = {"train": data, "valid": valid, "test": test, "events": events}
        paths = {name: _paths(rows, os.path.join(scratch, name)) for name, rows in splits.items()}
        if not paths["train"]:
            raise UserError("No data was given.")
        doctor.require()
        from prectr.pipeline.distributed.context import init_distributed
        from prectr.pipeline.jobs import train
        from prectr.pipeline.report.run_report import report_run

        folder = os.fspath(out)
        with torch_defaults(), init_distributed(owns_process=False) as context:
            if init_from is None:
                result = train.fit(paths, overrides, folder, context)
            else:
                result = train.update(
                    paths, overrides, os.fspath(init_from), folder, context, allow_skew
                )
            context.on_rank0(lambda: report_run(folder, None))
    return Fitted(folder, result["valid"], result["test"])


def _paths(data: Any, scratch_file: str) -> list[str]:
    """Return the data's paths. Rows in memory are first written to the scratch file."""
    from prectr.pipeline.data.readers.dataframes import write_parquet

    several = data if isinstance(data, list | tuple) else [] if data is None else [data]
    if all(isinstance(item, str | os.PathLike) for item in several):
        return [os.fspath(item) for item in several]
    write_parquet(data, scratch_file)
    return [scratch_file]


def load(folder: Path, *, allow_import: bool = False, allow_skew: bool = False) -> "Model":
    """Load a run's or an export's model. An export's custom class is imported only if allowed.

    A call with 1,000 rows or more refuses a column that has plainly changed, unless `allow_skew`.
    """
    with library_call(), torch_defaults():
        from prectr.pipeline.serving.model import Model

        return Model(folder, allow_import, allow_skew)


def load_encoder(folder: Path, *, allow_skew: bool = False) -> "RowEncoder":
    """Load only the encoding rules and the vocabulary of a run or an export, without torch."""
    with library_call():
        from prectr.pipeline.serving.encoding import RowEncoder

        return RowEncoder(folder, allow_skew)
