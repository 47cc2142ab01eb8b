"""Qwen3.5's encoder, which takes an image at nearly its own size, with a rotary embedding of rows and columns."""

import math
from collections.abc import Mapping
from functools import partial
from typing import ClassVar

import numpy as np

from warmturn_server.models.compiler import rotary
from warmturn_server.models.compiler.layers import Layers
from warmturn_server.models.image_format import ImageFamily, ImageFormat
from warmturn_server.models.vision.tower import BICUBIC, Tower

_EPSILON = 1e-6
_BLOCK = "norm1", "norm2", "attn.proj", "mlp.linear_fc1", "mlp.linear_fc2"


class Qwen35Vision(Tower):
    """The encoder of qwen3_5 and qwen3_5_moe."""

    defaults: ClassVar[Mapping[str, object]] = {
        "depth": 27,
        "hidden_size": 1152,
        "intermediate_size": 4304,
        "hidden_act": "gelu_pytorch_tanh",
        "num_heads": 16,
        "patch_size": 16,
        "spatial_merge_size": 2,
        "temporal_patch_size": 2,
        "num_position_embeddings": 2304,
    }
    processor_defaults: ClassVar[Mapping[str, object]] = {
        "resample": BICUBIC,
        "image_mean": [0.48145466, 0.4578275, 0.40821073],
        "image_std": [0.26862954, 0.26130258, 0.27577711],
    }

    def read_format(self) -> ImageFormat:
        processor, size, merge_size = (
            self.processor,
            self.processor.section("size"),
            self.config.count("spatial_merge_size"),
        )
        self.config.require("deepstack_visual_indexes", [])
        for key, value in {"do_resize": True, "patch_size": self.patch_size, "merge_size": merge_size}.items():
            processor.require(key, value)
        rope = rotary.settings(self.text).with_defaults({"mrope_section": [11, 11, 10]})
        return self.new_format(
            ImageFamily.QWEN3_5,
            merge_size,
            least_pixels=processor.count("min_pixels", size.count("shortest_edge", 56**2)),
            most_pixels=processor.count("max_pixels", size.count("longest_edge", 1280 * 28**2)),
            position_side=math.isqrt(self.config.count("num_position_embeddings")),
            rotary_sections=tuple(map(int, rope.numbers("mrope_section", 3))),
        )

    def encode(self, layers: Layers, patches: str, text_width: int) -> str:
        config, graph, width, num_heads = self.config, layers.graph, self.width, self.config.count("num_heads")
        x = self.embed_patches(layers, patches, "vision.patch_embed.proj", config.count("temporal_patch_size"))
        table = self.checkpoint.tensor("vision.pos_embed.weight", config.count("num_position_embeddings"), width)
        for corner in range(4):  # of the table's cell that a patch falls in
            weights = graph.input(f"corner_weights.{corner}", np.float32, ["patches", 1])
            rows = layers.look_up(table, f"corners.{corner}", ["patches"])
            x = graph.node("Add", [x, graph.node("Mul", [rows, graph.cast(weights, np.float32, layers.floats.dtype)])])
        size = width // num_heads
        waves = self.axial_waves(layers, size, 10_000, "patch_rows", "patch_columns")

        def project(block: str, x: str) -> list[str]:
            *turning, values = graph.split(layers.linear(x, width, {f"{block}.attn.qkv": 3 * width}), *[width] * 3)
            return [*(rotary.rotate(graph, part, waves, num_heads, size, size // 2) for part in turning), values]

        for index in range(config.count("depth")):
            block = f"vision.blocks.{index}"
            x = self.block(
                layers, x, [f"{block}.{own}" for own in _BLOCK], partial(project, block), num_heads, _EPSILON
            )
        merged_width = width * self.format.merge_size**2
        x = graph.reshape(layers.layer_norm(x, "vision.merger.norm", width, _EPSILON), merged_width)
        x = graph.node(
            "com.microsoft::Gelu", [layers.linear(x, merged_width, {"vision.merger.linear_fc1": merged_width})]
        )
        return layers.linear(x, merged_width, {"vision.merger.linear_fc2": text_width})
