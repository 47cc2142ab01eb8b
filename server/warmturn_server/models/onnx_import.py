"""Reads what is needed to run another tool's ONNX export: from its graph first, and then from its configuration."""

import logging
import re
from collections.abc import Collection, Iterator
from pathlib import Path, PurePosixPath

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from warmturn_server.errors import StartupError, quoted
from warmturn_server.models.compiled_model import ExportedGraph, FloatType, ModelShape, Output, Precision, present_name
from warmturn_server.models.compiler.graph import element_type
from warmturn_server.models.config import Config
from warmturn_server.models.files import GENAI_CONFIG, checked_size, read_json, read_section, refuse_lfs_pointer

log = logging.getLogger(__name__)

_CACHE_INPUT = re.compile(r"past_key_values\.\d+\.(key|value)")
_STEP_INPUT_RANKS = {
    "input_ids": (2,),
    "attention_mask": (2,),
    "position_ids": (2,),
    "num_logits_to_keep": (0, 1),
    "use_cache_branch": (1,),
}
_FLOAT_TYPES = {element_type(float_type.dtype): float_type for float_type in FloatType}
_INT8_OPERATORS = {"MatMulInteger", "MatMulIntegerToFloat", "DynamicQuantizeMatMul", "QLinearMatMul"}
_USUAL_NAMES = ("model.onnx", "decoder_model_merged.onnx")


def choose_file(model: str, file_names: Collection[str], wanted: str | None) -> str | None:
    """Returns the relative path of the ONNX file to run. None if there is none and none was asked for."""
    graphs = sorted(name for name in file_names if name.endswith(".onnx"))
    if wanted:
        path = str(PurePosixPath(wanted)).removesuffix(".onnx") + ".onnx"
        matches = [path] if path in graphs else [name for name in graphs if name.endswith(f"/{path}")]
        if len(matches) != 1:
            problem = f"matches several files of {model}" if matches else f"is not in {model}, which has"
            raise StartupError(
                f"--onnx-file {quoted(wanted)} {problem}: {', '.join(matches or graphs) or 'no ONNX file'}"
            )
        return matches[0]
    if len(graphs) <= 1:
        return next(iter(graphs), None)
    usual = [name for name in graphs if PurePosixPath(name).name in _USUAL_NAMES]
    if len(usual) != 1:
        raise StartupError(f"{model} has several ONNX files, so choose one with --onnx-file: {', '.join(graphs)}")
    log.info("using %s; --onnx-file can choose among %s", usual[0], ", ".join(graphs))
    return usual[0]


def text_folder(graph_name: str, file_names: Collection[str]) -> PurePosixPath:
    """Returns the nearest folder above a graph that has a tokenizer."""
    parents = PurePosixPath(graph_name).parents
    return next((parent for parent in parents if str(parent / "tokenizer.json") in file_names), parents[-1])


class Export:
    """Inspects an ONNX file, and refuses one that the server cannot run."""

    def __init__(self, path: Path, config_folder: Path) -> None:
        self._path = path
        self._config = _read_config(config_folder)
        graph = _load(path).graph
        nodes = list(_all_nodes(graph))
        constants = {tensor.name: tensor for tensor in graph.initializer}
        inputs = {item.name: item.type.tensor_type for item in graph.input if item.name not in constants}
        outputs = {item.name: item.type.tensor_type for item in graph.output}
        caches = {name: inputs.pop(name) for name in list(inputs) if _CACHE_INPUT.fullmatch(name)}
        self._check_names(inputs.keys(), caches.keys(), outputs.keys())
        attention = [node for node in nodes if node.op_type == "GroupQueryAttention"]
        if any(_attribute(node, "sliding_window_cache") for node in attention):
            raise self._unsupported("its attention keeps only a window of the cache, so a session could not go back")
        if len(cache_types := {cache.elem_type for cache in caches.values()}) > 1:
            raise self._unsupported("its caches differ in type")

        self.graph = ExportedGraph(
            path,
            cache_shapes={name: self._cache_shape(name, cache) for name, cache in caches.items()},
            kv_type=self._float_type("cache", cache_types.pop()),
            output_types={name: self._float_type(name, outputs[name].elem_type) for name in Output if name in outputs},
            step_inputs={name: self._step_input(name, item) for name, item in inputs.items()},
            appends_in_place=_appends_in_place(graph, nodes, caches.keys()),
            is_stepwise="use_cache_branch" in inputs or _extents(inputs["input_ids"])[-1] == 1,
        )
        # The rotary tables may end before the model's own context does.
        tables = [constants[name].dims[0] for node in attention for name in node.input[7:8] if name in constants]
        self.shape = ModelShape(
            vocab_size=(_extents(outputs["logits"]) or [0])[-1] or self._config.count("vocab_size"),
            context_length=min([self._context_length(), *tables]),
            kv_size=sum(heads * size for heads, size in self.graph.cache_shapes.values()),
        )
        self.precision = _precision(nodes, self.graph.kv_type)
        # CUDA has GroupQueryAttention only in 16 bits.
        self.is_for_cpu = bool(attention) and self.graph.kv_type is FloatType.FP32
        self.data_files = _data_files(path, graph, nodes)

    def require_data_files(self) -> None:
        """Raises if a file of external weights is missing or cut short."""
        for name, size in self.data_files.items():
            path = self._path.parent / name
            if not path.is_file():
                raise StartupError(f"{path} is missing: it holds the weights of {self._path.name}")
            if (actual := checked_size(path)) < size:
                raise StartupError(f"{path} is cut short, at {actual} of {size} bytes: download it again")

    def _check_names(self, inputs: Collection[str], caches: Collection[str], outputs: Collection[str]) -> None:
        if not caches:
            raise self._unsupported("it has no past_key_values inputs (Optimum's task is text-generation-with-past)")
        if unknown := [name for name in inputs if name not in _STEP_INPUT_RANKS]:
            raise self._unsupported(f"it needs the input {quoted(unknown[0])}, which is not a token, mask or KV cache")
        if "input_ids" not in inputs:
            raise self._unsupported("it has no input_ids")
        if missing := [name for name in ("logits", *map(present_name, caches)) if name not in outputs]:
            raise self._unsupported(f"it has no output {missing[0]}")

    def _step_input(self, name: str, item: onnx.TypeProto.Tensor) -> tuple[np.dtype[np.generic], int]:
        extents = _extents(item)
        if len(extents) not in _STEP_INPUT_RANKS[name]:
            raise self._unsupported(f"its {name} has {len(extents)} dimensions")
        if len(extents) == 2 and extents[1] > 1:
            raise self._unsupported(f"its {name} has the fixed length {extents[1]}")
        return onnx.helper.tensor_dtype_to_np_dtype(item.elem_type), len(extents)

    def _cache_shape(self, name: str, cache: onnx.TypeProto.Tensor) -> tuple[int, int]:
        extents, config = _extents(cache), self._config
        if len(extents) != 4 or extents[2]:
            raise self._unsupported(f"its {name} is not [batch, heads, any length, head size]")
        heads = extents[1] or config.count("num_key_value_heads")
        if extents[3] or "head_dim" in config:
            return heads, extents[3] or config.count("head_dim")
        return heads, config.count("hidden_size") // config.count("num_attention_heads")

    def _context_length(self) -> int:
        for key in ("context_length", "max_position_embeddings", "n_positions"):
            if key in self._config:
                return self._config.count(key)
        raise StartupError(f"neither config.json nor {GENAI_CONFIG} gives the context length of {self._path}")

    def _float_type(self, what: str, onnx_type: int) -> FloatType:
        if onnx_type not in _FLOAT_TYPES:
            raise self._unsupported(f"its {what} type is {onnx.TensorProto.DataType.Name(onnx_type)}, not a float")
        return _FLOAT_TYPES[onnx_type]

    def _unsupported(self, reason: str) -> StartupError:
        return StartupError(f"the export {self._path} is not supported: {reason}")


def _read_config(folder: Path) -> Config:
    """Reads config.json, overridden by onnxruntime-genai's values under the names that transformers uses."""
    genai = Config(read_section(folder / GENAI_CONFIG, "model"))
    decoder = genai.section("decoder")
    values = {**read_json(folder / "config.json", optional=True), **genai.values, **decoder.values}
    return Config({**values, "head_dim": decoder.get("head_size", values.get("head_dim"))})


def _load(path: Path) -> onnx.ModelProto:
    try:
        content = path.read_bytes()
        refuse_lfs_pointer(path, content)
        model = onnx.load_model_from_string(content)
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from error
    except DecodeError as error:
        raise StartupError(f"{path} is cut short, or is not an ONNX file: download it again") from error
    if not model.graph.node:
        raise StartupError(f"{path} holds no graph: download it again")
    return model


def _subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def _all_nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        yield node
        for subgraph in _subgraphs(node):
            yield from _all_nodes(subgraph)


def _attribute(node: onnx.NodeProto, name: str) -> int:
    return next((attribute.i for attribute in node.attribute if attribute.name == name), 0)


def _extents(tensor: onnx.TypeProto.Tensor) -> list[int]:
    """Returns a tensor's dimensions, with 0 for a free one."""
    return [max(dimension.dim_value, 0) for dimension in tensor.shape.dim]


def _appends_in_place(graph: onnx.GraphProto, nodes: list[onnx.NodeProto], caches: Collection[str]) -> bool:
    """True if only GroupQueryAttention touches the caches: it alone takes a buffer that is longer than its content."""
    tensors = {*caches, *map(present_name, caches)}
    direct = [node for node in graph.node if node.op_type == "GroupQueryAttention"]
    uses = sum(name in tensors for node in nodes for name in (*node.input, *node.output))
    paired = sum(
        past in caches and present == present_name(past)
        for node in direct
        for past, present in zip(node.input[3:5], node.output[1:3], strict=False)
    )
    return paired == len(caches) and uses == len(tensors)


def _precision(nodes: list[onnx.NodeProto], kv_type: FloatType) -> Precision:
    bits = {_attribute(node, "bits") or 4 for node in nodes if node.op_type in ("MatMulNBits", "MatMulBnb4")}
    if bits - {8}:
        return Precision.INT4
    return Precision.INT8 if bits or any(node.op_type in _INT8_OPERATORS for node in nodes) else Precision(kv_type)


def _data_files(path: Path, graph: onnx.GraphProto, nodes: list[onnx.NodeProto]) -> dict[str, int]:
    """Returns the files of external weights, relative to the graph's folder, with the size that each needs."""
    graphs = [graph, *(subgraph for node in nodes for subgraph in _subgraphs(node))]
    tensors = [tensor for each in graphs for tensor in each.initializer]
    tensors += [attribute.t for node in nodes for attribute in node.attribute if attribute.HasField("t")]
    sizes: dict[str, int] = {}
    for tensor in tensors:
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            place = onnx.external_data_helper.ExternalDataInfo(tensor)
            name = PurePosixPath(place.location)
            if name.is_absolute() or ".." in name.parts:
                raise StartupError(f"{path} reads weights from {quoted(place.location)}, which is outside its folder")
            sizes[str(name)] = max(sizes.get(str(name), 0), (place.offset or 0) + (place.length or 0))
    return sizes
