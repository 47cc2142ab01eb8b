"""Llama: pre-norm blocks of rotary grouped-query attention and a gated SiLU MLP. Its relatives override parts."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import ClassVar, NamedTuple

from warmturn_server.errors import StartupError, quoted
from warmturn_server.models.cache_specs import AttentionSpec, CacheSpec, Heads, model_shape
from warmturn_server.models.compiled_model import ModelShape
from warmturn_server.models.compiler import rotary
from warmturn_server.models.compiler.activations import Gate
from warmturn_server.models.compiler.experts import Experts
from warmturn_server.models.compiler.layers import Layers
from warmturn_server.models.compiler.rotary import Rotary
from warmturn_server.models.config import Config

_LARGEST_STATE = 60_000  # within fp16, since a saved cache with an infinity counts as damaged


class ModuleNames(NamedTuple):
    """What a checkpoint calls the parts of a block."""

    mixer_norm: str = "input_layernorm"
    mlp_norm: str = "post_attention_layernorm"
    final_norm: str = "model.norm"
    attention_output: str = "o_proj"
    head_norms: tuple[str, ...] = ()  # for queries and keys, in a model that has them
    sinks: str | None = None
    mlp: tuple[str, str, str] = ("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj")


class Llama:
    """The base of the rotary architectures."""

    names: ClassVar = ModuleNames()
    # What transformers assumes where config.json is silent.
    defaults: ClassVar[Mapping[str, object]] = {"max_position_embeddings": 2048}
    gate: ClassVar = Gate.SILU
    norm_offset: ClassVar = 0  # 1 where norms multiply by 1 + weight
    may_rotate_part_of_a_head: ClassVar = False
    settings_by_layer: ClassVar[tuple[str, ...]] = ()  # those that per_layer_config may change
    embedding_scale = branch_scale = logit_scale = 1.0
    logit_cap: float | None = None
    experts: Experts | None = None

    def __init__(self, config: Config) -> None:
        self.config = config = config.with_defaults({"rms_norm_eps": 1e-6, "rope_theta": 10_000, **self.defaults})
        if self.gate is Gate.SILU:
            config.require("hidden_act", "silu", "swish")
        for layer in (by_layer := config.section("per_layer_config")).values:
            if others := by_layer.section(layer).values.keys() - self.settings_by_layer:
                raise StartupError(f"config.json: {quoted(min(others))} in per_layer_config is not supported")
        self.num_layers = config.count("num_hidden_layers")
        self.width = config.count("hidden_size")
        self.epsilon = float(config.number("rms_norm_eps"))
        num_heads = config.count("num_attention_heads")
        head_size = config.count("head_dim", self.width // num_heads)
        self.heads = Heads(num_heads, config.count("num_key_value_heads", num_heads), head_size)

    @cached_property
    def cache_specs(self) -> Sequence[CacheSpec]:
        """What each layer keeps of the past."""
        windows = self.windows()
        return [AttentionSpec(self.heads, windows.get(index)) for index in range(self.num_layers)]

    @property
    def shape(self) -> ModelShape:
        """The model's sizes."""
        context_length = min(self.rotary(index).context_length for index in range(self.num_layers))
        shape = model_shape(self.cache_specs, self.config.count("vocab_size"), context_length)
        return replace(shape, num_experts=self.experts.count if self.experts else 0)

    def windows(self) -> Mapping[int, int]:
        """Returns the sliding window of each layer that has one."""
        return {}

    def rotary(self, index: int) -> Rotary:
        """Returns a layer's rotary embedding."""
        return rotary.read(self.config, self.heads.size, may_be_partial=self.may_rotate_part_of_a_head)

    def mlp_width(self, layers: Layers, gate: str) -> int:
        """Returns the inner width of the MLP whose gate module is `gate`."""
        return self.config.count("intermediate_size")

    def build(self, layers: Layers) -> None:
        """Adds the whole model to a graph."""
        vocab_size, layers.norm_offset = self.config.count("vocab_size"), self.norm_offset
        layers.checkpoint.refuse_extra_layer(f"model.layers.{self.num_layers}.{self.names.mixer_norm}")
        embedding, head = layers.checkpoint.vocabulary_modules("model.embed_tokens")
        x = layers.scale(layers.embed(embedding, vocab_size, self.width), self.embedding_scale)
        kept = self.config.section("kept_states")  # see models/draft_heads.py
        layers.drops_rows = not kept.flag("are_final")
        x = self.blocks(layers, layers.with_images(x, self.width))
        if not layers.drops_rows:
            layers.keep_states(x, self.width)
            layers.drops_rows = True
            x = layers.wanted_rows(x)
        elif kept.values:
            self._keep_fused_inputs(layers, kept)
        layers.output_logits(x, head, vocab_size, self.width, self.logit_scale, self.logit_cap)

    def _keep_fused_inputs(self, layers: Layers, kept: Config) -> None:
        """Keeps what EAGLE-3 makes of the inputs of a few layers."""
        graph, chosen, width = layers.graph, list(map(int, kept.numbers("layers"))), kept.count("width")
        if max(chosen) >= len(layers.layer_inputs):
            raise StartupError(
                f"--draft-model cannot be used: this model does not give the input of layer {max(chosen)}"
            )
        x, size = graph.node("Concat", [layers.layer_inputs[at] for at in chosen], axis=1), len(chosen) * self.width
        if "head.input_norm.weight" in layers.checkpoint:
            layers.plain_norms.add("head.input_norm")
            x = layers.rms_norm(x, "head.input_norm", size, kept.number("epsilon"))
        x = layers.exact_linear(x, size, {"head.fc": width})
        for operator, bound in ("Min", _LARGEST_STATE), ("Max", -_LARGEST_STATE):
            x = graph.node(operator, [x, layers.filled(1, bound)])
        layers.keep_states(x, width)

    def blocks(self, layers: Layers, residual: str) -> str:
        """Adds all blocks after the embedding, and returns the final hidden states of the rows that are wanted."""
        names, width, epsilon = self.names, self.width, self.epsilon
        x = layers.rms_norm(residual, f"model.layers.0.{names.mixer_norm}", width, epsilon)
        for index in range(self.num_layers):
            layers.layer_inputs.append(residual)
            x, is_last = self.mix(layers, x, index), index == self.num_layers - 1
            if is_last:  # the other rows have filled the cache, and are needed no further
                x, residual = layers.wanted_rows(x), layers.wanted_rows(residual)
            x, residual = layers.add_rms_norm(x, residual, f"model.layers.{index}.{names.mlp_norm}", width, epsilon)
            next_norm = names.final_norm if is_last else f"model.layers.{index + 1}.{names.mixer_norm}"
            x, residual = layers.add_rms_norm(self.mlp(layers, x, index), residual, next_norm, width, epsilon)
        return x

    def mix(self, layers: Layers, x: str, index: int) -> str:
        """Adds a block's token mixer: the part that looks at earlier tokens, which here is attention."""
        module, names = f"model.layers.{index}.self_attn", self.names
        qkv = self.project(layers, x, module)
        modules = [f"{module}.{name}" for name in names.head_norms]
        norms = layers.head_norms(modules, self.heads, self.epsilon) if modules else None
        mixed = layers.attend(qkv, index, self.rotary(index), names.sinks and f"{module}.{names.sinks}", norms)
        output = {f"{module}.{names.attention_output}": self.width}
        return layers.linear(mixed, self.heads.q_width, output, scale=self.branch_scale)

    def project(self, layers: Layers, x: str, module: str) -> str:
        """Returns an attention's queries, keys and values, side by side."""
        widths = {"q_proj": self.heads.q_width, "k_proj": self.heads.kv_width, "v_proj": self.heads.kv_width}
        return layers.linear(x, self.width, {f"{module}.{name}": width for name, width in widths.items()}, is_qkv=True)

    def mlp(self, layers: Layers, x: str, index: int) -> str:
        """Adds a block's MLP."""
        modules = [f"model.layers.{index}.{name}" for name in self.names.mlp]
        return layers.gated_mlp(
            x, self.width, modules, self.mlp_width(layers, modules[0]), self.gate, self.branch_scale
        )
