"""The ways to score a batch of ids in fp32: torch, a trace of it, and ONNX Runtime.

Each gives [rows, labels] probabilities in float64, since in float32 logits above 17 would tie.
"""

import warnings
from collections.abc import Iterator, Sequence
from typing import Any, Protocol
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.jit._fuser import optimized_execution
from torch.jit._trace import _get_trace_graph

from prectr.modules.inference.backbone import Bag, InferenceBackbone, Jagged, whole_tables
from prectr.modules.inference.blend import ProbedSource
from prectr.modules.inference.model import InferenceModel
from prectr.modules.schema import Schema
from prectr.pipeline.data.encoding.ids import Bags, Ids
from prectr.pipeline.serving.batches import Footprint, batches, padded, random_ids
from prectr.pipeline.sharding.live_bytes import bytes_per_row

TOLERANCE = 1e-5
_footprints = WeakKeyDictionary[InferenceBackbone, Footprint]()


class Engine(Protocol):
    def __call__(self, ids: Ids, /) -> NDArray[np.float64]: ...


def _forward(network: InferenceBackbone, ids: Ids) -> tuple[Tensor, Tensor]:
    device = network.order.device

    def tensor(ids: Any, kind: Any = np.int64) -> Tensor:
        return torch.from_numpy(np.array(ids, kind, order="C")).to(device)

    inputs: list[Bag] = []
    for part in (ids, *ids.sources):
        inputs += [tensor(part.single.T)]
        for bag in part.bags:
            lists = np.asarray(bag.ids, bag.wide_type), np.asarray(bag.lengths, np.int64)
            inputs.append(Jagged(tensor(lists[0], bag.wide_type), tensor(lists[1]), lists))
        inputs += [] if part.dense is None else [torch.tensor(part.dense).to(device)]
    with torch.autocast(device.type, enabled=False):  # The calling program may have it on.
        found: tuple[Tensor, Tensor] = network(*inputs)
    return found


def _ones(network: InferenceBackbone, rows: int) -> Ids:
    ones, floats = np.ones(rows, np.int32), network.embedder and network.embedder.dense_widths
    single, bags = np.tile(ones, (len(network.offsets), 1)), [Bags(ones, ones)]
    dense = np.zeros((rows, sum(floats)), np.float32) if floats else None
    gaps = [Bags(ones.astype(np.float32), ones)] * bool(network.events)
    return Ids(single, bags * len(network.bag_offsets) + gaps, dense)


def footprint_of(network: InferenceBackbone) -> Footprint:
    """Measure the network once. It pads each history to the full length, whatever a row holds."""

    @torch.inference_mode(False)
    @torch.no_grad()
    def step(rows: int) -> None:
        probed = (part for part in network.modules() if isinstance(part, ProbedSource))
        sources = tuple(_ones(source.network, rows) for source in probed if source.inputs.start)
        _forward(network, _ones(network, rows)._replace(sources=sources))

    if network not in _footprints:
        width = max(
            buffer.shape[1]
            for table in whole_tables(network).values()
            for buffer in table.buffers()
        )
        _footprints[network] = Footprint(bytes_per_row(step, 2), item=32 + 3 * 4 * width)
    return _footprints[network]


def outputs(network: InferenceBackbone, ids: Ids) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the logits and the click head's input, for one batch after another."""
    footprint = footprint_of(network) if ids.rows > 1 else Footprint()
    for batch in batches(ids, footprint, network.order.device.type):
        with torch.inference_mode():
            found = _forward(network, batch)
        yield found


def scores(network: InferenceModel, ids: Ids) -> NDArray[np.float64]:
    logits = torch.cat([logits for logits, _ in outputs(network, ids)])
    return logits.cpu().double().sigmoid().numpy()


def vectors(network: InferenceBackbone, ids: Ids) -> Iterator[NDArray[np.float32]]:
    """Yield the rows' q, for one batch after another."""
    return (q.cpu().contiguous().numpy() for _, q in outputs(network, ids))


def traced(network: InferenceModel, schema: Schema) -> Engine:
    """Record the network's operations, and fold those that depend on weights alone.

    Most of the time for a few rows would otherwise go to Python between the operations.
    `torch.jit.trace` would keep the function for ever, and with it every old model's tables.
    """
    example = tuple(map(torch.from_numpy, padded(random_ids(schema, 3))))
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        graph, _ = _get_trace_graph(lambda *xs: network(*xs)[0].double().sigmoid(), example)
    for name in ("constant_propagation", "constant_pooling", "cse", "dce"):
        getattr(torch._C, f"_jit_pass_{name}")(graph)
    function: Any = torch._C._create_function_from_graph("score", graph)

    def engine(ids: Ids) -> Any:
        # The optimising executor would stop to compile as it meets new shapes.
        with torch.inference_mode(), optimized_execution(False):
            return function(*map(torch.from_numpy, padded(ids))).numpy()

    return engine


class OnnxEngine:
    """Runs a graph on one thread. ONNX Runtime maps the weights from their file in `folder`."""

    def __init__(self, graph: bytes | str, folder: str, score_names: Sequence[str]) -> None:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        # It would keep a plan of its memory for every shape that a request ever had.
        options.enable_mem_pattern = False
        key = "session.model_external_initializers_file_folder_path"
        options.add_session_config_entry(key, folder)
        self._session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
        self.rows = {node.name: node.shape[0] for node in self._session.get_inputs()}
        """The name or the size of each input's first axis."""
        self._outputs = list(score_names[1:] or score_names)
        self._shares_bags = len(set(self.rows.values())) > 1

    def __call__(self, ids: Ids) -> NDArray[np.float64]:
        inputs = dict(zip(self.rows, padded(ids, self._shares_bags), strict=True))
        return np.array(self._session.run(self._outputs, inputs), np.float64).T


def largest_error(engine: Engine, network: InferenceModel, schema: Schema) -> float:
    """Compare an engine with plain torch on ids of several shapes. NaN is never small enough."""
    probes = (random_ids(schema, *shape) for shape in ((1, False), (16, False), (7, True)))
    cut = (batch for ids in probes for batch in batches(ids, footprint_of(network)))
    return float(np.max([np.abs(engine(ids) - scores(network, ids)).max() for ids in cut]))
