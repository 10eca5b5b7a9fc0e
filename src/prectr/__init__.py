"""Self-supervised pretraining for click-through-rate models, on TorchRec."""

from prectr.launch.api import Fitted, fit, load, load_encoder
from prectr.pipeline.errors import UserError

__version__ = "0.3.0"
__all__ = ["Fitted", "UserError", "fit", "load", "load_encoder"]
