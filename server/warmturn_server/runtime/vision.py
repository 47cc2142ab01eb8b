"""Runs a model's vision encoder on one tile of an image."""

import math
from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray

from warmturn_server.models.compiled_model import VISION_GRAPH, CompiledModel, Device, FloatType, Layout
from warmturn_server.runtime.batch import Bytes, Inputs, Rows
from warmturn_server.runtime.ort_model import new_backend
from warmturn_server.runtime.providers import open_session

Run: TypeAlias = ort.RunOptions  # setting its `terminate` ends a run early


class VisionRunner:
    """An encoder on its device, beside its decoder. It computes the inputs that the graph asks for: see models/vision/.

    Several threads may run it at once.
    """

    def __init__(self, model: CompiledModel, layout: Layout, kv_type: FloatType, threads: int) -> None:
        """`layout` and `kv_type` are the decoder's, which say which kernels and which float type can run."""
        assert model.shape.images is not None
        self.format, target, options = model.shape.images, model.target, ort.SessionOptions()
        options.intra_op_num_threads, options.enable_mem_pattern = threads, False
        options.add_session_config_entry("session.force_spinning_stop", "1")
        backend = new_backend(target, layout, kv_type, options)
        graph = backend.load(model.folder / VISION_GRAPH).SerializeToString()
        self._session, self._weights = open_session(graph, target.device, options), backend.more_inputs
        self._names = {item.name for item in self._session.get_inputs()}
        if target.device is Device.CUDA:  # so that the KV cache leaves it the memory for its largest tile
            most_tokens = min(self.format.most_pixels // self.format.token_side**2, model.shape.context_length)
            side = self.format.tile_side or math.ceil(math.sqrt(most_tokens)) * self.format.token_side
            self.run(np.zeros((side, side, 3), np.uint8))

    def run(self, pixels: Bytes, run: Run | None = None) -> Rows:
        """Returns the embeddings of a tile's tokens, row by row. `pixels` are [height, width, channels]."""
        own, size, merge = self.format, self.format.patch_size, self.format.merge_size
        rows, columns = pixels.shape[0] // own.token_side, pixels.shape[1] // own.token_side
        cropped = pixels[: rows * own.token_side, : columns * own.token_side]
        by_token = cropped.reshape(rows, merge, size, columns, merge, size, 3).transpose(0, 3, 1, 4, 2, 5, 6)
        patches = by_token.reshape(-1, 3 * size * size).astype(np.float32)
        patches *= np.tile(np.array(own.scales, np.float32), size * size)
        patches += np.tile(np.array(own.offsets, np.float32), size * size)
        numbers = np.arange(len(patches)).reshape(rows, merge, columns, merge).swapaxes(1, 2).ravel()
        places = np.divmod(numbers, columns * merge)
        inputs: Inputs = {
            "patches": patches,
            "patch_numbers": numbers,
            "patch_rows": places[0],
            "patch_columns": places[1],
        }
        if own.position_side:
            inputs |= _corners(inputs, own.position_side)
        given = {name: values for name, values in inputs.items() if name in self._names}
        embeddings: Rows = self._session.run(None, given | self._weights, run)[0]
        return embeddings


def _corners(inputs: Inputs, side: int) -> Inputs:
    """Returns the rows and weights with which a square table is interpolated over the patches, corner to corner."""

    def neighbours(axis: str) -> Iterator[tuple[NDArray[Any], NDArray[Any]]]:
        places = inputs[axis] * (side - 1) / max(1, inputs[axis].max())
        lower = places.astype(np.int64)
        yield from ((lower, 1 - (places - lower)), (np.minimum(lower + 1, side - 1), places - lower))

    corners: Inputs = {}
    for row, row_weight in neighbours("patch_rows"):
        for column, column_weight in neighbours("patch_columns"):
            number = len(corners) // 2
            corners[f"corners.{number}"] = row * side + column
            corners[f"corner_weights.{number}"] = (row_weight * column_weight).astype(np.float32)[:, np.newaxis]
    return corners
