"""A thin builder of ONNX graphs. Values are referred to by name."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import DTypeLike, NDArray

LAYERS_DOMAIN = "warmturn.layers"
_OPSETS = {"": 21, "com.microsoft": 1, "warmturn": 1, LAYERS_DOMAIN: 1}
_IR_VERSION = 10

Shape = Sequence[int | str | None]


def element_type(dtype: DTypeLike) -> int:
    """Returns ONNX's code for a numpy type."""
    return onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


class Graph:
    """An ONNX graph under construction. Each method returns the name of the value that it adds."""

    def __init__(self, prefix: str = "") -> None:
        """A `prefix` keeps its names apart from those of a graph around it, or of the one that it is made from."""
        self._prefix = prefix
        self._nodes: list[onnx.NodeProto] = []
        self._inputs: dict[str, onnx.ValueInfoProto] = {}
        self._outputs: list[onnx.ValueInfoProto] = []
        self._shapes: list[onnx.ValueInfoProto] = []
        self._initializers: dict[str, onnx.TensorProto] = {}

    def adopt_values(self, other: onnx.GraphProto) -> None:
        """Takes another graph's inputs, outputs, shapes and initializers."""
        self._inputs |= {item.name: item for item in other.input}
        self._outputs += other.output
        self._shapes += other.value_info
        self._initializers |= {tensor.name: tensor for tensor in other.initializer}

    def adopt_node(self, node: onnx.NodeProto) -> None:
        """Adds another graph's node as it is."""
        self._nodes.append(node)

    def input(self, name: str, dtype: DTypeLike, shape: Shape) -> str:
        """Adds an input, unless the graph has it already."""
        self._inputs[name] = onnx.helper.make_tensor_value_info(name, element_type(dtype), shape)
        return name

    def output(self, name: str, dtype: DTypeLike, shape: Shape) -> str:
        """Declares an output."""
        self._outputs.append(onnx.helper.make_tensor_value_info(name, element_type(dtype), shape))
        return name

    def declare(self, name: str, dtype: DTypeLike, shape: Shape) -> str:
        """States a shape that the runtime cannot infer."""
        self._shapes.append(onnx.helper.make_tensor_value_info(name, element_type(dtype), shape))
        return name

    def weight(self, tensor: onnx.TensorProto) -> str:
        """Adds an initializer."""
        self._initializers[tensor.name] = tensor
        return tensor.name

    def integers(self, *values: int) -> str:
        """Adds a constant vector of int64."""
        return self.weight(
            onnx.numpy_helper.from_array(np.array(values, np.int64), f"{self._prefix}integers{list(values)}")
        )

    def scalar(self, value: float, dtype: DTypeLike = np.float32) -> str:
        """Adds a constant number."""
        array = np.array(value, dtype)
        return self.weight(onnx.numpy_helper.from_array(array, f"{self._prefix}{array.dtype}({value})"))

    def array(self, values: NDArray[Any]) -> str:
        """Adds a small constant, which the graph's own file holds."""
        return self.weight(onnx.numpy_helper.from_array(values, f"{self._prefix}constant.{len(self._initializers)}"))

    def cast(self, x: str, source: DTypeLike, target: DTypeLike) -> str:
        """Converts between two types, unless they are the same."""
        return x if np.dtype(source) == np.dtype(target) else self.node("Cast", [x], to=element_type(target))

    def fresh_name(self, hint: str) -> str:
        """Returns a name for an output of the next node."""
        return f"{self._prefix}{hint}.{len(self._nodes)}"

    def node(self, operator: str, inputs: Sequence[str], outputs: Sequence[str] = (), **attributes: Any) -> str:
        """Adds `[domain::]Operator` and returns its first output."""
        domain, _, op_type = operator.rpartition("::")
        name = self.fresh_name(op_type)
        outputs = outputs or [name]
        self._nodes.append(onnx.helper.make_node(op_type, inputs, outputs, name, domain=domain, **attributes))
        return outputs[0]

    def reshape(self, x: str, width: int) -> str:
        """Reshapes to [rows, width]. The target is constant, since a computed one would keep nodes on the CPU."""
        return self.node("Reshape", [x, self.integers(-1, width)])

    def split(self, x: str, *widths: int) -> list[str]:
        """Splits the last axis into parts of these widths."""
        parts = [self.fresh_name(f"part{index}") for index in range(len(widths))]
        self.node("Split", [x, self.integers(*widths)], parts, axis=-1)
        return parts

    def name_last_output(self, name: str) -> None:
        """Renames the first output of the node that was just added."""
        outputs = self._nodes[-1].output
        for shape in self._shapes[-len(outputs) :]:
            shape.name = name if shape.name == outputs[0] else shape.name
        outputs[0] = name

    def proto(self) -> onnx.GraphProto:
        """Returns the graph, for a model or for the body of a loop."""
        inputs, initializers = list(self._inputs.values()), list(self._initializers.values())
        return onnx.helper.make_graph(
            self._nodes, "model", inputs, self._outputs, initializers, value_info=self._shapes
        )

    def model(self) -> onnx.ModelProto:
        """Returns the graph as a whole model."""
        domains = sorted({node.domain for node in self._nodes} | {""})
        opsets = [onnx.helper.make_opsetid(domain, _OPSETS[domain]) for domain in domains]
        return onnx.helper.make_model(
            self.proto(), opset_imports=opsets, ir_version=_IR_VERSION, producer_name="warmturn"
        )

    def serialize(self) -> bytes:
        """Returns the graph as the bytes of an ONNX file."""
        return bytes(self.model().SerializeToString())
