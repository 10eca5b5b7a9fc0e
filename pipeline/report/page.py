"""Writing a report's two files."""

import base64
import logging
from collections.abc import Mapping, Sequence
from importlib.resources import files
from typing import Any, NamedTuple

import jinja2

from prectr.pipeline.checkpoint.run_dir import REPORTS
from prectr.pipeline.io import drafts, storage
from prectr.pipeline.io.outputs import check_free
from prectr.pipeline.io.record import recording
from prectr.pipeline.migrations.adoption import adopt
from prectr.pipeline.report.charts import Chart

logger = logging.getLogger(__name__)

TextTable = Sequence[Sequence[str]]
"""A table's first row holds its headings."""


class Section(NamedTuple):
    heading: str
    summary: str
    table: TextTable
    charts: Sequence[Chart]
    settings: TextTable
    folded: Sequence[tuple[str, TextTable]] = ()
    """Tables that open under their titles."""


def write_report(
    folder: str, title: str, sections: Sequence[Section], figures: Mapping[str, Any]
) -> None:
    """Write the sections as report.html, and the figures as report.json."""
    environment = jinja2.Environment(autoescape=True, trim_blocks=True)
    environment.filters["base64"] = lambda text: base64.b64encode(text.encode()).decode()
    template = files("prectr.pipeline.report").joinpath("page.html").read_text("utf-8")
    page, data = (storage.join(folder, name) for name in REPORTS)
    with recording(folder) as record:
        if record.header() is None:
            adopt(record)
            record.begin()
        drafts.sweep(folder)
        check_free(record, folder, REPORTS)
        storage.write_json(data, {"format_version": 1, **figures})
        storage.write_text(
            page, environment.from_string(template).render(title=title, sections=sections)
        )
    logger.info(f"The report is {page}.")
