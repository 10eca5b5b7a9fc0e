"""The models, by the name that `model.name` takes."""

from prectr.modules.interaction import Interaction
from prectr.modules.interactions.dcn import DCNv2
from prectr.modules.interactions.dnn import DNN

INTERACTIONS: dict[str, type[Interaction]] = {
    "dcnv2": DCNv2,
    "dnn": DNN,
}
