"""The objectives, by the names that `pretrain.objective` and `finetune.objective` take."""

from prectr.modules.objective import Objective
from prectr.modules.objectives.click import Click
from prectr.modules.objectives.mfp import MaskedFeaturePrediction
from prectr.modules.objectives.rfd import ReplacedFeatureDetection

OBJECTIVES: dict[str, dict[str, type[Objective]]] = {
    "pretrain": {"rfd": ReplacedFeatureDetection, "mfp": MaskedFeaturePrediction},
    "finetune": {"click": Click},
}
