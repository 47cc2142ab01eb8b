"""Llama: pre-norm blocks of rotary grouped-query attention and a gated SiLU MLP."""

from warmturn_server.compiled_model import ModelShape
from warmturn_server.compiler import rotary
from warmturn_server.compiler.config import Config
from warmturn_server.compiler.layers import Layers
from warmturn_server.errors import StartupError, quoted

_EMBEDDING = "model.embed_tokens"


class Llama:
    def __init__(self, config: Config) -> None:
        if (activation := config.get("hidden_act", "silu")) not in ("silu", "swish"):
            raise StartupError(f"config.json: hidden_act {quoted(activation)} is not supported, only silu")
        self._width = config.count("hidden_size")
        self._mlp_width = config.count("intermediate_size")
        self._epsilon = float(config.number("rms_norm_eps", 1e-6))
        self._tied = config.flag("tie_word_embeddings")
        num_heads = config.count("num_attention_heads")
        self.shape = ModelShape(
            num_layers=config.count("num_hidden_layers"),
            num_heads=num_heads,
            num_kv_heads=config.count("num_key_value_heads", num_heads),
            head_size=config.count("head_dim", self._width // num_heads),
            vocab_size=config.count("vocab_size"),
            context_length=config.count("max_position_embeddings", 2048),
        )
        self._frequencies = rotary.frequencies(config, self.shape.head_size)

    def build(self, layers: Layers) -> None:
        width, epsilon, vocab_size = self._width, self._epsilon, self.shape.vocab_size
        if (extra := f"model.layers.{self.shape.num_layers}.input_layernorm.weight") in layers.checkpoint:
            raise StartupError(f"the weights have {extra}, but config.json's num_hidden_layers ends before it")
        embedding, head = self._vocabulary_modules(layers)
        residual = layers.embed(embedding, vocab_size, width)
        x = layers.rms_norm(residual, "model.layers.0.input_layernorm", width, epsilon)
        for index in range(self.shape.num_layers):
            block, is_last = f"model.layers.{index}", index == self.shape.num_layers - 1
            x = self._attention(layers, x, index)
            if is_last:  # the other rows have filled the cache, and are needed no further
                x, residual = layers.wanted_rows(x), layers.wanted_rows(residual)
            x, residual = layers.add_rms_norm(x, residual, f"{block}.post_attention_layernorm", width, epsilon)
            x = self._mlp(layers, x, f"{block}.mlp")
            next_norm = "model.norm" if is_last else f"model.layers.{index + 1}.input_layernorm"
            x, residual = layers.add_rms_norm(x, residual, next_norm, width, epsilon)
        layers.output_logits(layers.linear(x, width, {head: vocab_size}), vocab_size)

    def _vocabulary_modules(self, layers: Layers) -> tuple[str, str]:
        """A tied pair may be stored under either name, or both."""
        stored = [module for module in (_EMBEDDING, "lm_head") if f"{module}.weight" in layers.checkpoint]
        if len(stored) == 1 and self._tied is not False:
            return stored[0], stored[0]
        return _EMBEDDING, "lm_head"

    def _attention(self, layers: Layers, x: str, index: int) -> str:
        module, shape = f"model.layers.{index}.self_attn", self.shape
        q_width, kv_width = shape.num_heads * shape.head_size, shape.num_kv_heads * shape.head_size
        widths = {f"{module}.q_proj": q_width, f"{module}.k_proj": kv_width, f"{module}.v_proj": kv_width}
        mixed = layers.attend(layers.linear(x, self._width, widths), index, shape, self._frequencies)
        return layers.linear(mixed, q_width, {f"{module}.o_proj": self._width})

    def _mlp(self, layers: Layers, x: str, module: str) -> str:
        gate = layers.linear(x, self._width, {f"{module}.gate_proj": self._mlp_width})
        up = layers.linear(x, self._width, {f"{module}.up_proj": self._mlp_width})
        return layers.linear(layers.gated_silu(gate, up), self._mlp_width, {f"{module}.down_proj": self._width})
