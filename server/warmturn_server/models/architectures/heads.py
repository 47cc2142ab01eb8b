"""Draft heads. Each takes a token and the served model's hidden state before it, and guesses the next token.

models/draft_heads.py makes their checkpoints, which have what they need of the served model under `served.`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from warmturn_server.errors import StartupError
from warmturn_server.models.architectures.gemma4 import Gemma4, Gemma4Unified
from warmturn_server.models.architectures.llama import Llama
from warmturn_server.models.architectures.qwen3_5 import Qwen35, Qwen35Moe
from warmturn_server.models.cache_specs import AttentionSpec, CacheSpec, SharedSpec
from warmturn_server.models.compiled_model import ModelShape, Output
from warmturn_server.models.compiler.layers import Layers
from warmturn_server.models.config import Config

EMBEDDING, LM_HEAD = "served.embedding", "served.lm_head"


class Head(ABC):
    """What all heads share. The `body` has their layers' settings."""

    body: Llama

    def __init__(self, config: Config) -> None:
        self.config, self.served = config, config.section("served")
        self.width = config.count("state_width")  # of the hidden states, and of the embeddings

    @property
    def cache_specs(self) -> Sequence[CacheSpec]:
        """What each layer keeps of the past."""
        return self.body.cache_specs

    @property
    def shape(self) -> ModelShape:
        """The head's sizes."""
        return self.body.shape

    def build(self, layers: Layers) -> None:
        """Adds the whole head to a graph."""
        graph, floats, layers.norm_offset = layers.graph, layers.floats.dtype, self.body.norm_offset
        embedded = layers.embed(EMBEDDING, layers.checkpoint.num_rows(f"{EMBEDDING}.weight"), self.width)
        given = graph.cast(graph.input("served_states", np.float32, ["tokens", self.width]), np.float32, floats)
        x, state = self.blocks(layers, embedded, given)
        module = "lm_head" if "lm_head.weight" in layers.checkpoint else LM_HEAD
        layers.output_logits(x, module, self.shape.vocab_size, self.body.width)
        best, place = graph.fresh_name("best"), graph.fresh_name("place")
        chances = graph.node("Softmax", [self.candidates(layers, x, Output.LOGITS.value)], axis=1)
        graph.node("TopK", [chances, graph.integers(1)], [best, place])
        parts = self.token_id(layers, place), best, graph.cast(state, floats, np.float32)
        graph.node("Concat", parts, [graph.output(Output.DRAFT.value, np.float32, ["rows", 2 + self.width])], axis=1)

    @abstractmethod
    def blocks(self, layers: Layers, embedded: str, state: str) -> tuple[str, str]:
        """Adds the layers. Returns the wanted rows for the logits, and those of the state for the next draft token."""

    def candidates(self, layers: Layers, x: str, logits: str) -> str:
        """Returns the logits without the tokens that the head rules out."""
        return logits

    def token_id(self, layers: Layers, place: str) -> str:
        """Returns the served model's id for a place among the logits, as a float."""
        return layers.graph.cast(place, np.int64, np.float32)


class QwenMtp(Head):
    """Qwen3.5's layer for multi-token prediction: one more block with full attention."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        own = Config({**self.served.values, "num_hidden_layers": 1, "layer_types": ["full_attention"]})
        self.body = Qwen35Moe(own) if "moe" in str(own.get("model_type")) else Qwen35(own)

    def blocks(self, layers: Layers, embedded: str, state: str) -> tuple[str, str]:
        both = [
            layers.rms_norm(x, f"model.pre_fc_norm_{name}", self.width, self.body.epsilon)
            for x, name in ((embedded, "embedding"), (state, "hidden"))
        ]
        x = layers.linear(layers.graph.node("Concat", both, axis=1), 2 * self.width, {"model.fc": self.width})
        return (x := self.body.blocks(layers, x)), x


class Eagle3(Head):
    """EAGLE-3: a Llama block whose attention reads the embedding beside the state, and a smaller vocabulary."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        sizes = {"vocab_size": config.count("draft_vocab_size"), "max_position_embeddings": config.count("context")}
        self.body = Llama(Config({**config.values, **sizes}))

    def blocks(self, layers: Layers, embedded: str, state: str) -> tuple[str, str]:
        body, width, block = self.body, self.width, "model.layers.0"
        normalized = layers.rms_norm(state, f"{block}.hidden_norm", width, body.epsilon)
        both = layers.rms_norm(embedded, f"{block}.input_layernorm", width, body.epsilon), normalized
        sizes = {"q": body.heads.q_width, "k": body.heads.kv_width, "v": body.heads.kv_width}
        widths = {f"{block}.self_attn.{name}_proj": size for name, size in sizes.items()}
        qkv = layers.linear(layers.graph.node("Concat", both, axis=1), 2 * width, widths, is_qkv=True)
        x = layers.linear(layers.attend(qkv, 0, body.rotary(0)), sizes["q"], {f"{block}.self_attn.o_proj": width})
        x, residual = map(layers.wanted_rows, (x, normalized if self.config.flag("norm_before_residual") else state))
        x, residual = layers.add_rms_norm(x, residual, f"{block}.post_attention_layernorm", width, body.epsilon)
        x, residual = layers.add_rms_norm(body.mlp(layers, x, 0), residual, "model.norm", width, body.epsilon)
        return x, x if self.config.flag("norm_output") else residual

    def token_id(self, layers: Layers, place: str) -> str:
        if "model.d2t" not in layers.checkpoint:
            return super().token_id(layers, place)
        steps = layers.checkpoint.tensor("model.d2t", self.shape.vocab_size).read()
        return layers.graph.node("Gather", [layers.graph.array(steps + np.arange(len(steps), dtype=np.float32)), place])


class GemmaAssistant(Head):
    """Gemma 4's assistant. It has no cache: each layer attends over the served model's last one of its kind."""

    body: "_AssistantBody"

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        served = Gemma4Unified if "unified" in str(self.served.get("model_type")) else Gemma4
        self.body = _AssistantBody(config.section("text_config"), served(self.served))

    def blocks(self, layers: Layers, embedded: str, state: str) -> tuple[str, str]:
        both = layers.graph.node("Concat", [layers.scale(embedded, self.width**0.5), state], axis=1)
        x = self.body.blocks(layers, layers.linear(both, 2 * self.width, {"model.pre_projection": self.body.width}))
        return x, layers.linear(x, self.body.width, {"model.post_projection": self.width})

    def candidates(self, layers: Layers, x: str, logits: str) -> str:
        """Keeps the tokens of the likeliest clusters."""
        if not self.config.flag("use_ordered_embeddings"):
            return logits
        graph, count, module = layers.graph, self.config.count("num_centroids", 2048), "model.masked_embedding"
        order = layers.checkpoint.tensor(f"{module}.token_ordering", self.shape.vocab_size).read()
        scores = layers.exact_linear(x, self.body.width, {f"{module}.centroids": count})
        scores, best = graph.cast(scores, layers.floats.dtype, np.float32), graph.fresh_name("best")
        top_k = graph.integers(self.config.count("centroid_intermediate_top_k", 32))
        graph.node("TopK", [scores, top_k], [best, graph.fresh_name("places")])
        is_open = graph.node("GreaterOrEqual", [scores, graph.node("Gather", [best, graph.integers(-1)], axis=1)])
        penalties = graph.node("Where", [is_open, graph.scalar(0), graph.scalar(-1e4)])
        clusters = graph.array((np.argsort(order) // (len(order) // count)).astype(np.int32))
        return graph.node("Add", [logits, graph.node("Gather", [penalties, clusters], axis=1)])


class _AssistantBody(Gemma4):
    """Its cache specs go on from the served model's, so that both graphs give a pool the same name."""

    def __init__(self, config: Config, served: Gemma4) -> None:
        super().__init__(Config({**config.values, "hidden_size_per_layer_input": 0}))
        self._served = served

    @property
    def shape(self) -> ModelShape:
        return self._served.shape

    @cached_property
    def cache_specs(self) -> Sequence[CacheSpec]:
        specs = list(self._served.cache_specs)
        sources = {bool(spec.window): (at, spec) for at, spec in enumerate(specs) if isinstance(spec, AttentionSpec)}
        for index in range(self.num_layers):
            (at, spec), heads = sources.get(index in self.windows(), sources[False]), self._heads(index)
            if heads.size != spec.heads.size:
                raise StartupError(f"its heads have {heads.size} channels, and the served model's {spec.heads.size}")
            specs[at] = replace(spec, heads=replace(spec.heads, count=heads.count))
            specs.append(SharedSpec(at))
        return specs

    def _attend(self, layers: Layers, x: str, index: int, keys_and_values: dict[int, list[str]]) -> str:
        module, layer = f"model.layers.{index}.self_attn", self._served.num_layers + index
        heads = self.cache_specs[self.cache_specs[layer].source].heads  # type: ignore[union-attr]
        queries = layers.linear(x, self.width, {f"{module}.q_proj": heads.q_width}, is_qkv=True)
        queries = layers.rms_norm_each(queries, f"{module}.q_norm", heads.size, heads.q_width, self.epsilon)
        unread = layers.graph.node("Gather", [queries, layers.graph.array(np.zeros(2 * heads.kv_width, int))], axis=1)
        # Its token runs in the place of the cache's last, and is turned as the one after that.
        rotary = replace(self.rotary(index), context_length=self.shape.context_length, first_position=1)
        mixed = layers.attend(layers.graph.node("Concat", [queries, unread], axis=1), layer, rotary)
        x = layers.linear(mixed, heads.q_width, {f"{module}.o_proj": self.width})
        return self.norm(layers, x, index, "post_attention_layernorm")


BY_KIND: dict[str, Callable[[Config], Head]] = {"mtp": QwenMtp, "eagle3": Eagle3, "assistant": GemmaAssistant}
