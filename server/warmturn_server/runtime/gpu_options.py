"""Options that cut the time between a GPU's steps. They also run on the CPU, for tests."""

from dataclasses import dataclass

import numpy as np
import onnx

from warmturn_server.models.compiled_model import Output

NUM_CANDIDATES = 64


@dataclass(frozen=True)
class GpuOptions:
    """How the paged layout runs on a GPU."""

    num_token_ids: int = 0  # if set, the graph also gives `Output.CANDIDATES` among this many ids
    cuda_graphs: bool = False

    @property
    def has_candidates(self) -> bool:
        """Whether the graph can give each row's top tokens, so that its logits can stay on the device."""
        return NUM_CANDIDATES <= self.num_token_ids <= 1 << 24  # fp32 holds such ids exactly


def add_candidates(graph: onnx.GraphProto, num_token_ids: int) -> None:
    """Adds the output `CANDIDATES`. Each of its rows is the highest logits, and then their token ids."""
    constants = {"start": 0, "end": num_token_ids, "axis": 1, "count": NUM_CANDIDATES}
    graph.initializer.extend(
        onnx.numpy_helper.from_array(np.array([value], np.int64), f"top.{name}") for name, value in constants.items()
    )
    node, output = onnx.helper.make_node, Output.CANDIDATES.value
    graph.node.extend(
        [
            node("Slice", [Output.LOGITS.value, "top.start", "top.end", "top.axis"], ["top.of"]),
            node("TopK", ["top.of", "top.count"], ["top.logits", "top.ids"], axis=1),
            node("Cast", ["top.ids"], ["top.numbers"], to=onnx.TensorProto.FLOAT),
            node("Concat", ["top.logits", "top.numbers"], [output], axis=1),
        ]
    )
    graph.output.append(
        onnx.helper.make_tensor_value_info(output, onnx.TensorProto.FLOAT, ["rows", 2 * NUM_CANDIDATES])
    )
