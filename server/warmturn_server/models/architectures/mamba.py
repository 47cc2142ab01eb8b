"""The Mamba-2 layer that hybrid models have in place of most attentions."""

import math
from dataclasses import dataclass

from warmturn_server.errors import StartupError, quoted
from warmturn_server.models.cache_specs import RecurrentSpec
from warmturn_server.models.compiler.activations import Gate
from warmturn_server.models.compiler.layers import Layers
from warmturn_server.models.config import Config

# As older and newer versions of transformers write it.
_NO_LIMITS = [0, math.inf], [0, {"__float__": "Infinity"}]


@dataclass(frozen=True)
class Mamba:
    """The sizes of a model's Mamba-2 layers."""

    width: int
    num_heads: int
    head_size: int
    state_size: int
    num_groups: int
    conv_length: int
    epsilon: float

    def check(self, config: Config) -> None:
        """Raises for sizes or settings that the kernels lack."""
        if self.num_heads % self.num_groups or self.conv_length < 2:
            raise StartupError("config.json: Mamba's heads must be a multiple of its groups, and its kernel 2 or more")
        for key in ("time_step_limit", "mamba_dt_limit"):
            if key in config and config.get(key) not in _NO_LIMITS:
                raise StartupError(f"config.json: a {key} of {quoted(config.get(key))} is not supported")

    @property
    def spec(self) -> RecurrentSpec:
        """The state of one layer."""
        conv_width = self.num_heads * self.head_size + 2 * self.num_groups * self.state_size
        return RecurrentSpec(self.conv_length, conv_width, (self.num_heads, self.head_size, self.state_size))

    def add(self, layers: Layers, x: str, layer: int, module: str, scale: float = 1) -> str:
        """Adds a layer, whose result is multiplied by `scale`."""
        graph, inner, key_width = layers.graph, self.num_heads * self.head_size, self.num_groups * self.state_size
        widths = inner, self.spec.conv_width, self.num_heads
        gate, x, time_steps = graph.split(layers.linear(x, self.width, {f"{module}.in_proj": sum(widths)}), *widths)
        x = graph.node("com.microsoft::QuickGelu", [layers.convolve(x, layer, f"{module}.conv1d")], alpha=1.0)
        x, keys, queries = graph.split(x, inner, key_width, key_width)
        scanned = layers.mamba_scan(graph.node("Concat", [queries, keys, x], axis=1), time_steps, layer, module)
        skips = layers.checkpoint.tensor(f"{module}.D", self.num_heads)
        skipped = graph.node("Mul", [x, layers.computed(skips.label, lambda: skips.read().repeat(self.head_size))])
        x = Gate.SILU.apply(graph, gate, graph.node("Add", [scanned, skipped]))
        x = layers.rms_norm_each(x, None, inner // self.num_groups, inner, self.epsilon)
        x = layers.scale_by_weight(x, f"{module}.norm.weight", inner)
        return layers.linear(x, inner, {f"{module}.out_proj": self.width}, scale=scale)
