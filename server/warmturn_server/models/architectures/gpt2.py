"""GPT-2: learned positions, layer norms with biases, and a GELU MLP. Its matrices are stored transposed."""

from functools import partial

from warmturn_server.models.cache_specs import AttentionSpec, Heads, model_shape
from warmturn_server.models.compiler import rotary
from warmturn_server.models.compiler.layers import Layers
from warmturn_server.models.config import Config


class Gpt2:
    """The architecture for model_type gpt2."""

    def __init__(self, config: Config) -> None:
        config.require("activation_function", "gelu_new", "gelu_pytorch_tanh", "gelu_fast")
        config.require("scale_attn_weights", True)
        config.require("scale_attn_by_inverse_layer_idx", False)
        self._num_layers = config.count("n_layer", 12)
        self._width = config.count("n_embd", 768)
        self._mlp_width = config.count("n_inner", 4 * self._width)
        self._epsilon = float(config.number("layer_norm_epsilon", 1e-5))
        num_heads, context_length = config.count("n_head", 12), config.count("n_positions", 1024)
        self._heads = Heads(num_heads, num_heads, self._width // num_heads)
        self._rotary = rotary.identity_rope(self._heads.size, context_length)
        self.cache_specs = [AttentionSpec(self._heads)] * self._num_layers
        self.shape = model_shape(self.cache_specs, config.count("vocab_size", 50257), context_length)

    def build(self, layers: Layers) -> None:
        width, heads, shape = self._width, self._heads, self.shape
        linear = partial(layers.linear, transposed=True)
        add_norm = partial(layers.add_layer_norm, width=width, epsilon=self._epsilon)
        root = "" if "wpe.weight" in layers.checkpoint else "transformer."  # the original checkpoints have none
        layers.checkpoint.refuse_extra_layer(f"{root}h.{self._num_layers}.ln_1")
        embedding, head = layers.checkpoint.vocabulary_modules(f"{root}wte")
        residual = layers.embed(embedding, shape.vocab_size, width)
        x = layers.embed_positions(f"{root}wpe", shape.context_length, width)
        for index in range(self._num_layers):
            block = f"{root}h.{index}"
            x, residual = add_norm(x, residual, f"{block}.ln_1")
            x = layers.attend(
                linear(x, width, {f"{block}.attn.c_attn": 3 * heads.q_width}, is_qkv=True), index, self._rotary
            )
            if index == self._num_layers - 1:
                x, residual = layers.wanted_rows(x), layers.wanted_rows(residual)
            x, residual = add_norm(linear(x, width, {f"{block}.attn.c_proj": width}), residual, f"{block}.ln_2")
            x = layers.tanh_gelu(linear(x, width, {f"{block}.mlp.c_fc": self._mlp_width}))
            x = linear(x, self._mlp_width, {f"{block}.mlp.c_proj": width})
        x, _ = add_norm(x, residual, f"{root}ln_f")
        layers.output_logits(x, head, shape.vocab_size, width)
