"""The one trainer, with its loop, optimizers and checkpoints."""
