"""The objectives, by the names that `pretrain.objective` and `finetune.objective` take."""

from prectr.modules.click import Click
from prectr.modules.objective import Objective
from prectr.modules.pretraining.cl4ctr import CL4CTR
from prectr.modules.pretraining.joint import Joint
from prectr.modules.pretraining.label_aware import LabelAwareMFP, LabelAwareRFD
from prectr.modules.pretraining.mf4uip import MF4UIP
from prectr.modules.pretraining.mfp import MaskedFeaturePrediction
from prectr.modules.pretraining.next_item import ClickAndNextItem, NextItem
from prectr.modules.pretraining.rfd import ReplacedFeatureDetection
from prectr.modules.pretraining.scarf import SCARF

OBJECTIVES: dict[str, dict[str, type[Objective]]] = {
    "pretrain": {
        "rfd": ReplacedFeatureDetection,
        "mfp": MaskedFeaturePrediction,
        "joint": Joint,
        "mf4uip": MF4UIP,
        "scarf": SCARF,
        "next_item": NextItem,
        "label_rfd": LabelAwareRFD,
        "label_mfp": LabelAwareMFP,
    },
    "finetune": {"click": Click, "cl4ctr": CL4CTR, "click_next_item": ClickAndNextItem},
}
