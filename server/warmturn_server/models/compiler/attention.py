"""The attention node and its cache inputs: the only part of a graph that depends on the KV layout."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from warmturn_server.errors import StartupError
from warmturn_server.models.compiled_model import Device, FloatType, Layout, Target
from warmturn_server.models.compiler.graph import Graph, Shape


@dataclass(frozen=True)
class Heads:
    """The numbers of query and KV heads, and their size."""

    count: int
    kv_count: int
    size: int

    def __post_init__(self) -> None:
        if self.size % 16 or not 0 < self.size <= 256:
            raise StartupError(f"a head size of {self.size} is not supported: it must be a multiple of 16, up to 256")
        if self.count % self.kv_count:
            raise StartupError("config.json: num_attention_heads must be a multiple of num_key_value_heads")

    @property
    def q_width(self) -> int:
        """The width of all query heads together."""
        return self.count * self.size

    @property
    def kv_width(self) -> int:
        """The width of all key heads together, and also of all value heads."""
        return self.kv_count * self.size


@dataclass(frozen=True)
class Site:
    """One layer's attention, about to be added to `graph`."""

    graph: Graph
    target: Target
    kv_type: FloatType
    heads: Heads
    layer: int
    window: int | None  # how many of the latest tokens a token sees, itself included
    qkv: str
    rotary: list[str]

    @property
    def attributes(self) -> dict[str, int]:
        """The node attributes that every attention operator takes."""
        heads = self.heads
        return {"num_heads": heads.count, "kv_num_heads": heads.kv_count, "local_window_size": self.window or -1}

    def past(self, key_shape: Shape, value_shape: Shape) -> list[str]:
        """Adds the layer's key and value cache inputs."""
        return [
            self.graph.input(f"past_key_values.{self.layer}.key", self.kv_type.dtype, key_shape),
            self.graph.input(f"past_key_values.{self.layer}.value", self.kv_type.dtype, value_shape),
        ]

    def paging(self) -> list[str]:
        """Adds the inputs that describe a paged batch."""
        return [
            self.graph.input("cumulative_sequence_length", np.int32, ["sequences_and_one"]),
            self.graph.input("past_seqlens", np.int32, ["sequences"]),
            self.graph.input("block_table", np.int32, ["sequences", "table_width"]),
        ]


def kernel(device: Device, layout: Layout) -> Callable[[Site], str]:
    """Returns the function that adds an attention node for a device and layout."""
    if layout is Layout.DENSE:
        return _dense
    return _paged_cuda if device is Device.CUDA else _paged_cpu


def _paged_cpu(site: Site) -> str:
    heads, head_size, block_size = site.heads.kv_count, site.heads.size, site.target.block_size
    past = site.past(["blocks", heads, head_size, block_size], ["blocks", heads, block_size, head_size])
    inputs = [site.qkv, *past, *site.paging(), *site.rotary]
    return site.graph.node("warmturn::PagedAttention", inputs, (), **site.attributes)


def _paged_cuda(site: Site) -> str:
    pool: Shape = ["blocks", site.target.block_size, site.heads.kv_count, site.heads.size]
    # Without these bounds on the host, the kernel synchronises with the device in every layer.
    bounds = site.graph.input("attention_metadata", np.int32, [2])
    inputs = [site.qkv, "", "", *site.past(pool, pool), *site.paging(), *site.rotary, *[""] * 6, bounds]
    return site.graph.node("com.microsoft::PagedAttention", inputs, (), do_rotary=1, **site.attributes)


def _dense(site: Site) -> str:
    graph = site.graph
    cache: Shape = [1, site.heads.kv_count, "capacity", site.heads.size]
    present = [graph.output(f"present.{site.layer}.{part}", site.kv_type.dtype, cache) for part in ("key", "value")]
    lengths = [graph.input("seqlens_k", np.int32, [1]), graph.input("total_sequence_length", np.int32, [1])]
    batch_of_one = graph.node("Unsqueeze", [site.qkv, graph.integers(0)])
    inputs = [batch_of_one, "", "", *site.past(cache, cache), *lengths, *site.rotary]
    outputs = [graph.fresh_name("attention"), *present]
    mixed = graph.node("com.microsoft::GroupQueryAttention", inputs, outputs, do_rotary=1, **site.attributes)
    return graph.node("Squeeze", [mixed, graph.integers(0)])
