"""Gemma 4's encoders, which scale every image to about the same number of tokens."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import ClassVar

import numpy as np

from warmturn_server.models.compiler import rotary
from warmturn_server.models.compiler.activations import Gate
from warmturn_server.models.compiler.layers import Layers
from warmturn_server.models.formats.tensors import Tensor
from warmturn_server.models.image_format import ImageFamily, ImageFormat, WholeImageLayers
from warmturn_server.models.vision.tower import BICUBIC, Tower, attend

_AXES = "patch_columns", "patch_rows"


class Gemma4Vision(Tower):
    """The encoder of gemma4. Its blocks are like its decoder's, and its linears may clip their inputs and outputs."""

    defaults: ClassVar[Mapping[str, object]] = {
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_hidden_layers": 16,
        "num_attention_heads": 12,
        "head_dim": 64,
        "rms_norm_eps": 1e-6,
        "patch_size": 16,
        "pooling_kernel_size": 3,
        "position_embedding_size": 10_240,
    }
    processor_defaults: ClassVar[Mapping[str, object]] = {"resample": BICUBIC, "do_normalize": False}
    usual_bidirectional_attention: ClassVar[str | None] = None

    def read_format(self) -> ImageFormat:
        config, merge_size = self.config, self.config.count("pooling_kernel_size")
        config.require("hidden_activation", "gelu_pytorch_tanh")
        config.require("num_key_value_heads", config.count("num_attention_heads"))
        for key, value in {"do_resize": True, "patch_size": self.patch_size, "pooling_kernel_size": merge_size}.items():
            self.processor.require(key, value)
        sees_ahead = self.text.values.get("use_bidirectional_attention", self.usual_bidirectional_attention) == "vision"
        return self.new_format(
            ImageFamily.GEMMA4,
            merge_size,
            most_pixels=self.processor.count("max_soft_tokens", 280) * (merge_size * self.patch_size) ** 2,
            pad_token_id=self.text.count_or_zero("pad_token_id"),
            whole_image_layers=WholeImageLayers.SLIDING if sees_ahead else WholeImageLayers.NONE,
        )

    def encode(self, layers: Layers, patches: str, text_width: int) -> str:
        config, graph, width = self.config, layers.graph, self.width
        centred = graph.node("Sub", [layers.scale(patches, 2), layers.filled(1, 1)])
        x = layers.exact_linear(centred, 3 * self.patch_size**2, {"vision.patch_embedder.input_proj": width})
        length = config.count("position_embedding_size")
        table = self.checkpoint.tensor("vision.patch_embedder.position_embedding_table", 2, length, width)
        x = self._with_positions(layers, x, table.rows(0, length), table.rows(length, length))
        waves = self.axial_waves(layers, config.count("head_dim"), 100, *_AXES)
        for index in range(config.count("num_hidden_layers")):
            x = self._block(layers, x, f"vision.encoder.layers.{index}", waves)
        x = graph.node("Mul", [self.pool(layers, x), graph.scalar(width**0.5)])
        if config.flag("standardize"):
            bias, scale = (self.checkpoint.tensor(f"vision.std_{name}", width).read() for name in ("bias", "scale"))
            x = graph.node("Mul", [graph.node("Sub", [x, graph.array(bias)]), graph.array(scale)])
        return self._project(layers, graph.cast(x, np.float32, layers.floats.dtype), width, text_width)

    def _with_positions(self, layers: Layers, x: str, *tables: Tensor) -> str:
        for table, axis in zip(tables, _AXES, strict=True):
            x = layers.graph.node("Add", [x, layers.look_up(table, axis, ["patches"])])
        return x

    def _project(self, layers: Layers, x: str, width: int, text_width: int) -> str:
        x = layers.rms_norm(x, None, width, self.config.number("rms_norm_eps"))
        return layers.linear(x, width, {"vision.embedding_projection": text_width})

    def _block(self, layers: Layers, residual: str, block: str, waves: tuple[str, str]) -> str:
        config, graph, width, inner = self.config, layers.graph, self.width, self.config.count("intermediate_size")
        num_heads, size, epsilon = (
            config.count("num_attention_heads"),
            config.count("head_dim"),
            config.number("rms_norm_eps"),
        )
        linear = partial(self._clipped_linear, layers)

        def norm(x: str, name: str) -> str:
            return layers.rms_norm(x, f"{block}.{name}_layernorm", width, epsilon)

        def heads(x: str, name: str) -> str:
            x = linear(x, width, f"{block}.self_attn.{name}_proj", num_heads * size)
            gain = None if name == "v" else f"{block}.self_attn.{name}_norm"
            x = layers.rms_norm_each(x, gain, size, num_heads * size, epsilon)
            return rotary.rotate(graph, x, waves, num_heads, size, size // 4, num_parts=2) if gain else x

        x = norm(residual, "input")
        x = attend(layers, [heads(x, name) for name in "qkv"], num_heads, scale=1.0)
        x = norm(linear(x, num_heads * size, f"{block}.self_attn.o_proj", width), "post_attention")
        x, residual = layers.add_rms_norm(x, residual, f"{block}.pre_feedforward_layernorm", width, epsilon)
        gate, value = (linear(x, width, f"{block}.mlp.{name}_proj", inner) for name in ("gate", "up"))
        x = linear(Gate.TANH_GELU.apply(graph, gate, value), inner, f"{block}.mlp.down_proj", width)
        return graph.node("Add", [norm(x, "post_feedforward"), residual])

    def _clipped_linear(self, layers: Layers, x: str, in_width: int, module: str, width: int) -> str:
        def clip(x: str, side: str) -> str:
            for end, operator in (("min", "Max"), ("max", "Min")) if self.config.flag("use_clipped_linears") else ():
                if math.isfinite(bound := self.checkpoint.number(f"{module}.{side}_{end}")):
                    x = layers.graph.node(operator, [x, layers.filled(1, bound)])
            return x

        return clip(layers.linear(clip(x, "input"), in_width, {f"{module}.linear": width}), "output")


class UnifiedVision(Gemma4Vision):
    """What gemma4_unified has in place of an encoder: a token is its pixels, projected."""

    usual_bidirectional_attention: ClassVar = "vision"

    def read_format(self) -> ImageFormat:
        usual = super().read_format()
        return replace(usual, patch_size=usual.token_side, merge_size=1)

    def encode(self, layers: Layers, patches: str, text_width: int) -> str:
        size, width = 3 * self.format.patch_size**2, self.config.count("mm_embed_dim", 3840)
        x = layers.linear(
            layers.layer_norm(patches, "vision.patch_ln1", size, 1e-5), size, {"vision.patch_dense": width}
        )
        length = self.config.count("mm_posemb_size", 1120)
        table = self.checkpoint.tensor("vision.pos_embedding", length, 2, width)
        tables = (table.take(np.arange(axis, 2 * length, 2), f"{table.label}.{axis}") for axis in (0, 1))
        x = self._with_positions(layers, layers.layer_norm(x, "vision.patch_ln2", width, 1e-5), *tables)
        return self._project(layers, layers.layer_norm(x, "vision.pos_norm", width, 1e-5), width, text_width)
