"""SigLIP, which takes square tiles, with the projectors of Idefics3 and of Gemma 3."""

import math
from collections.abc import Mapping
from functools import partial
from typing import ClassVar

from warmturn_server.errors import StartupError
from warmturn_server.models.compiler.layers import Layers
from warmturn_server.models.image_format import ImageFamily, ImageFormat, WholeImageLayers
from warmturn_server.models.vision.tower import BILINEAR, LANCZOS, Tower

_DEFAULTS = {
    "num_hidden_layers": 12,
    "intermediate_size": 3072,
    "image_size": 224,
    "layer_norm_eps": 1e-6,
    "hidden_act": "gelu_pytorch_tanh",
}
_HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
_BLOCK = "layer_norm1", "layer_norm2", "self_attn.out_proj", "mlp.fc1", "mlp.fc2"


class _Siglip(Tower):
    def check_tiles(self, side: int, merge_size: int) -> None:
        """Raises unless the processor makes tiles that the encoder has positions for, and that are whole tokens."""
        if side != self.config.count("image_size") or not merge_size or side // self.patch_size % merge_size:
            raise StartupError(f"{self.processor.file}: tiles of {side} pixels do not fit config.json's vision_config")

    def hidden_states(self, layers: Layers, patches: str) -> str:
        config, graph, width = self.config, layers.graph, self.width
        epsilon, num_heads = float(config.number("layer_norm_eps")), config.count("num_attention_heads")
        num_patches = (config.count("image_size") // self.patch_size) ** 2
        table = self.checkpoint.tensor("vision.embeddings.position_embedding.weight", num_patches, width)
        x = self.embed_patches(layers, patches, "vision.embeddings.patch_embedding")
        x = graph.node("Add", [x, layers.look_up(table, "patch_numbers", ["patches"])])

        def project(block: str, x: str) -> list[str]:
            widths = {f"{block}.self_attn.{name}_proj": width for name in "qkv"}
            return graph.split(layers.linear(x, width, widths), *widths.values())

        for index in range(config.count("num_hidden_layers")):
            block = f"vision.encoder.layers.{index}"
            x = self.block(layers, x, [f"{block}.{own}" for own in _BLOCK], partial(project, block), num_heads, epsilon)
        return layers.layer_norm(x, "vision.post_layernorm", width, epsilon)


class Idefics3Vision(_Siglip):
    """The encoder of idefics3 and smolvlm. A token is its patches side by side, projected."""

    defaults: ClassVar[Mapping[str, object]] = {
        **_DEFAULTS,
        "hidden_size": 1152,
        "num_attention_heads": 16,
        "patch_size": 32,
    }
    processor_defaults: ClassVar[Mapping[str, object]] = {**_HALVES, "resample": LANCZOS}

    def read_format(self) -> ImageFormat:
        processor, merge_size = self.processor, self.whole.count("scale_factor", 2)
        self.check_tiles(side := processor.section("max_image_size").count("longest_edge", 364), merge_size)
        edge = 0 if processor.flag("do_resize") is False else processor.section("size").count("longest_edge", 4 * 364)
        splits = processor.flag("do_image_splitting") is not False
        return self.new_format(ImageFamily.IDEFICS3, merge_size, tile_side=side, longest_edge=edge, splits=splits)

    def encode(self, layers: Layers, patches: str, text_width: int) -> str:
        merged_width = self.width * self.format.merge_size**2
        merged = layers.graph.reshape(self.hidden_states(layers, patches), merged_width)
        return layers.linear(merged, merged_width, {"vision.modality_projection.proj": text_width})


class Gemma3Vision(_Siglip):
    """The encoder of gemma3. A token is the mean of its patches, normalized and projected."""

    defaults: ClassVar[Mapping[str, object]] = {
        **_DEFAULTS,
        "hidden_size": 768,
        "num_attention_heads": 12,
        "patch_size": 16,
    }
    processor_defaults: ClassVar[Mapping[str, object]] = {**_HALVES, "resample": BILINEAR}

    def read_format(self) -> ImageFormat:
        self.processor.require("do_pan_and_scan", False)
        self.processor.require("do_resize", True)
        size, side = self.processor.section("size"), self.config.count("image_size")
        merge_size = side // self.patch_size // math.isqrt(self.whole.count("mm_tokens_per_image", 256))
        for key in ("width", "height"):
            self.check_tiles(size.count(key, 224), merge_size)
        return self.new_format(ImageFamily.GEMMA3, merge_size, tile_side=side, whole_image_layers=WholeImageLayers.ALL)

    def encode(self, layers: Layers, patches: str, text_width: int) -> str:
        x, layers.norm_offset = self.pool(layers, self.hidden_states(layers, patches)), 1
        x = layers.graph.cast(x, "float32", layers.floats.dtype)
        x = layers.rms_norm(x, "vision.mm_soft_emb_norm", self.width, float(self.config.number("layer_norm_eps")))
        return layers.matmul(x, self.checkpoint.transposed("vision.mm_input_projection_weight", text_width, self.width))
