"""The one adapter that makes and parses the names of stored tensors.

A training model's state dict has these names, which are part of the stored formats:

    backbone.tables.bags.embedding_bags.KEY.weight            the table of a field
    backbone.more.TABLE.tables.bags.embedding_bags.KEY.weight an extra table of the same field
    backbone.interaction.*                                    the dense layers
    backbone.interaction.added_fields.*                       the maps of a warm start's new fields
    backbone.embedder.*                                       the layers of floats and sequences
    side_inputs.*                                             target statistics and ranks
    blend.*                                                   the probes of sources, and their blend
    objective.head.*                                          the head
    objective.auxiliary.*                                     layers that only training uses
    optimizer.PARAMETER.STATE                                 AdamW's state
    optimizer.TABLES.KEY.STATE                                a fused optimizer's state
    statistics.N                                              each rank's batch-norm statistics

KEY is `fN` for the N-th field, or `all` for a shared table. An export holds the state dict of an
`InferenceModel`: `interaction.*`, `embedder.*`, `side_inputs.*`, `head.*`, `tables.TABLE.rows`,
`tables.TABLE.scales` and `calibration`.
"""

import re
from collections.abc import Iterable

from prectr.modules.added_fields import ADDED_FIELDS
from prectr.modules.inference.backbone import MAIN
from prectr.modules.schema import Schema

SHARED_TABLE = "all"
CALIBRATION = "calibration"
SIDE_INPUTS = "side_inputs"
CROSSES = f"{SIDE_INPUTS}.statistics.crosses"
CLICK_RATES = f"{SIDE_INPUTS}.statistics.rates"
VALUE_TALLIES = f"{SIDE_INPUTS}.statistics.values.tallies"
"""The tallies of large fields, which ranks share out. A run's are exact, and an export's coarse."""
BLEND = "blend"
_OPTIMIZER = "optimizer."
_CLICK_HEAD = "objective.head."
_ADDED_FIELDS = f"backbone.interaction.{ADDED_FIELDS}."
_FIELD_TABLE = re.compile(
    r"(?:optimizer\.)?backbone\.(?:more\.\w+\.)?tables\.(?:bags\.\w+\.)?(f\d+|all)\."
)


def is_backbone(name: str) -> bool:
    return name.startswith("backbone.")


def is_click_head(name: str) -> bool:
    """Tell whether a tensor of a finetuning model belongs to its head."""
    return name.startswith(_CLICK_HEAD)


def is_side_input(name: str) -> bool:
    return name.startswith(f"{SIDE_INPUTS}.")


def is_trained_side_input(name: str) -> bool:
    """Tell whether a tensor of the side inputs is a weight, and not one that was counted."""
    return is_side_input(name) and name.endswith(".weight")


def is_recounted(name: str) -> bool:
    """Tell whether a resumed stage counts this tensor again, so that no checkpoint holds it."""
    return is_side_input(name) and not is_trained_side_input(name) and name != CROSSES


def is_map_of_added_fields(name: str) -> bool:
    return name.startswith(_ADDED_FIELDS)


def layers_of_added_fields(schema: Schema, first: int) -> tuple[str, ...]:
    """Return the prefixes of the dense layers that serve the added fields from the `first` on."""
    fields = [n for n, field in enumerate(schema.fields) if field.is_added and n >= first]
    histories = list(dict.fromkeys(field.history for field in schema.sequences.values()))
    own = [
        f"histories.{histories.index(schema.sequences[n].history)}"
        if n in schema.sequences
        else f"dense.{n}"
        for n in fields
    ]
    return (_ADDED_FIELDS, *(f"backbone.embedder.{layer}." for layer in own)) if fields else ()


def may_grow_with_fields(name: str) -> bool:
    """Tell whether new fields can bring or enlarge this dense weight or its optimizer state."""
    name = name.removeprefix(_OPTIMIZER)
    return is_map_of_added_fields(name) or name.startswith(("backbone.embedder.", SIDE_INPUTS))


def masks(extra_tables: Iterable[str]) -> list[str]:
    """Name the mask vectors of the main table and of these extra ones."""
    return ["backbone.mask.vector", *(f"backbone.more.{name}.mask.vector" for name in extra_tables)]


def mask_of_table(name: str) -> str:
    """Name the mask vector that goes with a table of the backbone."""
    return f"{name.partition('.tables.bags.')[0]}.mask.vector"


def is_bias(name: str) -> bool:
    return "bias" in name.split(".")


def is_optimizer_state(name: str) -> bool:
    return name.startswith(_OPTIMIZER)


def is_training_only(name: str) -> bool:
    """Tell whether a weight, or its optimizer state, is left out of the weights that are kept."""
    return name.removeprefix(_OPTIMIZER).startswith("objective.auxiliary.")


def is_fused_moment(name: str) -> bool:
    """Tell whether an entry of FBGEMM's optimizer state has a value for each table row."""
    return ".momentum" in name or ".exp_avg" in name


def optimizer_state(owner: str, state: str) -> str:
    """Name one state of a parameter, or of the tables at a module's path."""
    return f"{_OPTIMIZER}{owner}.{state}"


def adagrad_sums(key: str) -> str:
    """Name a table's sums of squared gradients, as FBGEMM does."""
    return f"{key}.momentum1"


def batch_statistics(number: int) -> str:
    return f"statistics.{number}"


def key_of_table_weight(name: str) -> str:
    return name.split(".")[-2]


def key_of_field_table(name: str) -> str | None:
    """Return the KEY if this is a table of the backbone, or that table's optimizer state."""
    found = _FIELD_TABLE.match(name)
    return found[1] if found else None


def table_weight(inference_table: str, key: str) -> str:
    """Name the training tensor that holds one field's part of an inference table."""
    extra = "" if inference_table == MAIN else f"more.{inference_table.removeprefix('more_')}."
    return f"backbone.{extra}tables.bags.embedding_bags.{key}.weight"


def inference_name(name: str) -> str | None:
    """Return a dense tensor's name in an `InferenceModel`, or None if scoring does not need it."""
    if is_side_input(name) or name.startswith(f"{BLEND}."):
        return name
    is_needed = name.startswith(("backbone.interaction.", "backbone.embedder.", _CLICK_HEAD))
    return name.partition(".")[2] if is_needed else None


def inference_rows(table: str) -> str:
    return f"tables.{table}.rows"


def inference_scales(table: str) -> str:
    return f"tables.{table}.scales"


def probe(number: int) -> str:
    return f"{BLEND}.sources.{number}"


def source_network(number: int) -> str:
    """Name the part of an export that holds a source."""
    return f"{probe(number)}.network"
