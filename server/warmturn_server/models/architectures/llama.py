"""Llama: pre-norm blocks of rotary grouped-query attention and a gated SiLU MLP. Its relatives override parts."""

from collections.abc import Mapping
from typing import ClassVar, NamedTuple

from warmturn_server.models.compiled_model import ModelShape
from warmturn_server.models.compiler import rotary
from warmturn_server.models.compiler.attention import Heads
from warmturn_server.models.compiler.layers import Layers
from warmturn_server.models.config import Config


class ModuleNames(NamedTuple):
    """What a checkpoint calls the parts of a block."""

    mixer_norm: str = "input_layernorm"
    mlp_norm: str = "post_attention_layernorm"
    final_norm: str = "model.norm"
    attention_output: str = "o_proj"
    head_norms: tuple[str, ...] = ()  # for queries and keys, in a model that has them
    mlp: tuple[str, str, str] = ("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj")


class Llama:
    """The base of the rotary architectures."""

    names: ClassVar = ModuleNames()
    # What transformers assumes where config.json is silent.
    defaults: ClassVar[Mapping[str, object]] = {"max_position_embeddings": 2048}
    embedding_scale = branch_scale = logit_scale = 1.0

    def __init__(self, config: Config) -> None:
        self.config = config = config.with_defaults({"rms_norm_eps": 1e-6, "rope_theta": 10_000, **self.defaults})
        config.require("hidden_act", "silu", "swish")
        self.num_layers = config.count("num_hidden_layers")
        self.width = config.count("hidden_size")
        self._epsilon = float(config.number("rms_norm_eps"))
        num_heads = config.count("num_attention_heads")
        head_size = config.count("head_dim", self.width // num_heads)
        self.heads = Heads(num_heads, config.count("num_key_value_heads", num_heads), head_size)
        self._rotary = rotary.read(config, head_size)
        self._windows = self.windows()
        kv_size = 2 * self.num_layers * self.heads.kv_width
        self.shape = ModelShape(config.count("vocab_size"), self._rotary.context_length, kv_size)

    def windows(self) -> Mapping[int, int]:
        """Returns the sliding window of each layer that has one."""
        return {}

    def mlp_width(self, layers: Layers, gate: str) -> int:
        """Returns the inner width of the MLP whose gate module is `gate`."""
        return self.config.count("intermediate_size")

    def build(self, layers: Layers) -> None:
        """Adds the whole model to a graph."""
        names, width, epsilon, vocab_size = self.names, self.width, self._epsilon, self.shape.vocab_size
        layers.checkpoint.refuse_extra_layer(f"model.layers.{self.num_layers}.{names.mixer_norm}")
        embedding, head = layers.checkpoint.vocabulary_modules("model.embed_tokens")
        residual = layers.scale(layers.embed(embedding, vocab_size, width), self.embedding_scale)
        x = layers.rms_norm(residual, f"model.layers.0.{names.mixer_norm}", width, epsilon)
        for index in range(self.num_layers):
            block, is_last = f"model.layers.{index}", index == self.num_layers - 1
            x = self.mix(layers, x, index)
            if is_last:  # the other rows have filled the cache, and are needed no further
                x, residual = layers.wanted_rows(x), layers.wanted_rows(residual)
            x, residual = layers.add_rms_norm(x, residual, f"{block}.{names.mlp_norm}", width, epsilon)
            x = self.mlp(layers, x, block)
            next_norm = names.final_norm if is_last else f"model.layers.{index + 1}.{names.mixer_norm}"
            x, residual = layers.add_rms_norm(x, residual, next_norm, width, epsilon)
        layers.output_logits(x, head, vocab_size, width, self.logit_scale)

    def mix(self, layers: Layers, x: str, index: int) -> str:
        """Adds a block's token mixer: the part that looks at earlier tokens, which here is attention."""
        module, heads = f"model.layers.{index}.self_attn", self.heads
        widths = {"q_proj": heads.q_width, "k_proj": heads.kv_width, "v_proj": heads.kv_width}
        qkv = layers.linear(x, self.width, {f"{module}.{name}": width for name, width in widths.items()})
        if norms := [f"{module}.{name}" for name in self.names.head_norms]:
            qkv = layers.normalize_heads(qkv, norms, heads, self._epsilon)
        mixed = layers.attend(qkv, index, heads, self._rotary, self._windows.get(index))
        output = {f"{module}.{self.names.attention_output}": self.width}
        return layers.linear(mixed, heads.q_width, output, scale=self.branch_scale)

    def mlp(self, layers: Layers, x: str, block: str) -> str:
        """Adds the MLP of the block with this module name."""
        gate, up, down = (f"{block}.{name}" for name in self.names.mlp)
        mlp_width = self.mlp_width(layers, gate)
        gated = layers.gated_silu(*(layers.linear(x, self.width, {module: mlp_width}) for module in (gate, up)))
        return layers.linear(gated, mlp_width, {down: self.width}, scale=self.branch_scale)
