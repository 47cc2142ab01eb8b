"""Binds the inputs and outputs of our own graphs, and runs them."""

import weakref
from collections.abc import Iterable

import numpy as np
import onnxruntime as ort

from warmturn_server.models.compiled_model import Device, Output
from warmturn_server.runtime.batch import Inputs, Rows
from warmturn_server.runtime.ort_model import OrtModel

_MOST_ROWS_KEPT = 64


class RowsBinding:
    """Reuses an IOBinding between runs, and rebinds only what has changed shape, since binding is slow."""

    def __init__(self, ort_model: OrtModel, binding: ort.IOBinding, outputs: Iterable[Output]) -> None:
        """Every run gives all of `outputs`, since an output cannot be unbound alone."""
        self._ort_model = ort_model
        self._binding = binding
        self._outputs = list(outputs)
        self._inputs: Inputs = {}
        self._lent: dict[Output, tuple[memoryview, weakref.ref[Rows]]] = {}

    def run(self, inputs: Inputs) -> dict[Output, Rows]:
        """Runs the graph, and returns each output's rows at the input `logit_rows`."""
        for name, array in inputs.items():
            if (bound := self._inputs.get(name)) is not None and bound.shape == array.shape:
                bound[...] = array
            else:
                self._binding.bind_cpu_input(name, own := array.copy())  # later runs overwrite it
                if self._ort_model.device is Device.CPU:  # a GPU takes a copy as it binds
                    self._inputs[name] = own
        results = {output: self._bound_rows(output, len(inputs["logit_rows"])) for output in self._outputs}
        self._ort_model.run(self._binding, {})
        return results

    def _bound_rows(self, output: Output, count: int) -> Rows:
        """Returns bound memory for an output. The last run's is reused if nothing still refers to it."""
        shape = count, self._ort_model.output_widths[output]
        memory, last = self._lent.pop(output, (None, None))
        if memory is None or last is None or last() is not None or memory.shape != shape:
            fresh = np.empty(shape, np.float32)
            self._binding.bind_output(output.value, "cpu", 0, np.float32, shape, fresh.ctypes.data)
            memory = fresh.data
        values = np.frombuffer(memory, np.float32)  # the base of every view
        if count <= _MOST_ROWS_KEPT:
            self._lent[output] = memory, weakref.ref(values)
        return values.reshape(shape)
