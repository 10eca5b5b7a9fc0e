"""Self-supervised pretraining for click-through-rate models, on TorchRec."""

__version__ = "0.1.0"
