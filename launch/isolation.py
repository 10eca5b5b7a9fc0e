"""Keeping a call of the Python interface and the program that makes it out of each other's way."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from prectr.pipeline.errors import system_refusals
from prectr.pipeline.observability.console import logging_to_console


@contextmanager
def library_call() -> Iterator[None]:
    """Put back the warning filters and root log handlers, which our dependencies add to."""
    root = logging.getLogger()
    handlers, level = list(root.handlers), root.level
    try:
        with warnings.catch_warnings(), logging_to_console(), system_refusals():
            yield
    finally:
        for handler in set(root.handlers).difference(handlers):
            root.removeHandler(handler)
        root.setLevel(level)


@contextmanager
def torch_defaults() -> Iterator[None]:
    """Run in torch's usual modes, whatever the program set, and keep its random state."""
    import torch

    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(devices=gpus))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.autocast("cpu", enabled=False))
        if torch.get_default_device().type != "cpu":  # This mode slows every operator.
            stack.enter_context(torch.device("cpu"))
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        yield
