"""Self-supervised pretraining for click-through-rate models, on TorchRec."""

from prectr.launch.api import Fitted, fit, load, load_encoder
from prectr.pipeline.errors import UserError
from prectr.version import __version__ as __version__

__all__ = ["Fitted", "UserError", "fit", "load", "load_encoder"]
