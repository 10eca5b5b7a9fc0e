"""The columns that a file without a header may have."""

from prectr.pipeline.config.labels import possible_names
from prectr.pipeline.config.presets import PRESETS
from prectr.pipeline.config.schema import DataSettings
from prectr.pipeline.data.readers.formats import Layouts
from prectr.pipeline.data.values.cells import same_name


def possible_targets(settings: DataSettings) -> list[str]:
    return [*possible_names(settings.label_or_preset), *filter(None, [settings.weight])]


def layouts_of(settings: DataSettings) -> Layouts:
    """Return `data.header` with and without its targets, or else the preset's layouts."""
    if not (header := settings.header):
        return PRESETS[settings.preset].layouts
    targets = set(map(same_name, possible_targets(settings)))
    inputs = tuple(name for name in header if same_name(name) not in targets)
    return (header, inputs) if inputs and inputs != header else (header,)
