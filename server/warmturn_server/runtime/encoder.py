"""Runs an encoder's graph on a batch of texts."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray

from warmturn_server.models.compiled_model import LAYERS_GRAPH, CompiledModel, Device, Layout
from warmturn_server.runtime.batch import Rows
from warmturn_server.runtime.cpu import kernels
from warmturn_server.runtime.ort_model import new_backend
from warmturn_server.runtime.providers import open_session

_MASKED = -1e4  # which fp16 can hold


class EncoderText(NamedTuple):
    """A text or a pair of texts, with its special tokens."""

    token_ids: Sequence[int]
    num_second: int = 0  # of its last tokens, which have the second token type


class EncoderRunner:
    """An encoder on its device. It computes the inputs that the graph asks for: see models/encoders/."""

    def __init__(self, model: CompiledModel, threads: int, *, shares_cores: bool = False) -> None:
        target, options = model.target, ort.SessionOptions()
        options.intra_op_num_threads, options.enable_mem_pattern = threads, False
        if shares_cores:
            options.add_session_config_entry("session.force_spinning_stop", "1")
        has_kernels = target.device is Device.CPU and not kernels.why_unavailable()
        backend = new_backend(target, Layout.PAGED if has_kernels else Layout.DENSE, target.activations, options)
        graph = backend.load(model.folder / LAYERS_GRAPH).SerializeToString()
        self._session, self._weights = open_session(graph, target.device, options), backend.more_inputs
        self._shapes = {item.name: item.shape for item in self._session.get_inputs() if item.name not in self._weights}
        self._floats = target.activations.dtype
        self.width: int = self._session.get_outputs()[0].shape[1]

    def run(self, texts: Sequence[EncoderText]) -> Rows:
        """Returns the hidden states of all tokens in one row, or a reranker's logit for each text."""
        lengths = np.array([len(text.token_ids) for text in texts])
        starts, longest = lengths.cumsum() - lengths, lengths.max()
        owners = np.arange(len(texts)).repeat(lengths)
        numbers, places = np.arange(len(owners)), np.arange(longest)
        positions, second_starts = numbers - starts[owners], lengths - [text.num_second for text in texts]
        makers: dict[str, Callable[[], NDArray[Any]]] = {
            "input_ids": lambda: np.concatenate([text.token_ids for text in texts], dtype=np.int64),
            "token_type_ids": lambda: (positions >= second_starts[owners]).astype(np.int64),
            "position_ids": lambda: positions,
            "token_numbers": lambda: numbers,
            "batch_shape": lambda: np.array([len(texts), longest, -1]),
            "text_starts": lambda: starts,
            "text_lengths": lambda: lengths.astype(np.int32),
            "text_rows": lambda: starts[:, None] + np.minimum(places, lengths[:, None] - 1),
            "token_places": lambda: owners * longest + positions,
            "distances": lambda: places - places[:, None],
            "mean_weights": lambda: (np.eye(len(texts))[:, owners] / lengths[:, None]).astype(self._floats),
        }
        inputs = {name: make() for name, make in makers.items() if name in self._shapes}
        if shape := self._shapes.get("block_queries"):
            inputs |= self._blocks(owners, shape[1])
        rows: Rows = self._session.run(None, inputs | self._weights)[0]
        return rows

    def _blocks(self, owners: NDArray[np.int64], reach: int) -> dict[str, NDArray[Any]]:
        """Cuts the row of tokens into blocks. A query sees the keys of its own text that are within `reach`."""
        starts, last = np.arange(0, len(owners), reach)[:, None], len(owners) - 1
        queries, keys = (starts + np.arange(reach)).clip(0, last), starts + np.arange(-reach, 2 * reach)
        rows = keys.clip(0, last)
        is_near = np.abs(queries[:, :, None] - keys[:, None]) <= reach
        is_seen = is_near & (owners[queries][:, :, None] == owners[rows][:, None]) & (keys == rows)[:, None]
        bias = np.where(is_seen, 0, _MASKED).astype(self._floats)[:, None]
        return {"block_queries": queries, "block_keys": rows, "block_bias": bias}
