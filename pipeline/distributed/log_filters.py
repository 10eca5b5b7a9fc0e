"""Hiding the libraries' notices about their internals, on which no user can act."""

import logging
import warnings

_WARNINGS = (
    # Each rank loads its shards by itself.
    "torch.distributed is disabled, unavailable or uninitialized",
    "find_unused_parameters=True was specified",
    "Please use DTensor",
    "`broadcast_buffers` is deprecated",
    "`torch.distributed.(all_gather_into|reduce_scatter)_tensor` is deprecated",
    # The gradients are right: tests compare them with an unsharded model's.
    "fbgemm::dense_embedding_codegen_lookup_function: an autograd kernel",
)
_LOG_LINES = {
    "root": "Sharding spec not found",
    "torch.fx._symbolic_trace": "is_fx_tracing",
    "torchrec.distributed.comm": "",  # It announces each group that it makes.
    "torchrec.distributed.planner.types": "The topology was constructed directly",
    "torchrec.distributed.train_pipeline.postproc": "has no dist stream",  # A CPU has no streams.
    "torchrec.distributed.utils": "caching params will be ignored",
}


def _is_news(record: logging.LogRecord) -> bool:
    return _LOG_LINES[record.name] not in record.getMessage()


def quiet_libraries() -> None:
    for message in _WARNINGS:
        warnings.filterwarnings("ignore", message)
    for name in _LOG_LINES:
        logging.getLogger(name).addFilter(_is_news)
