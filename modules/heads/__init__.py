"""The heads for several labels, by the names that `finetune.head` takes."""

from prectr.modules.heads.base import Head
from prectr.modules.heads.esmm import ESMM
from prectr.modules.heads.mmoe import MMoE
from prectr.modules.heads.ple import PLE
from prectr.modules.heads.shared_bottom import SharedBottom

HEADS: dict[str, type[Head]] = {
    "shared_bottom": SharedBottom,
    "mmoe": MMoE,
    "ple": PLE,
    "esmm": ESMM,
}
