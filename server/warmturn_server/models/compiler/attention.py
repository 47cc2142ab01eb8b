"""The attention node and its cache inputs: the only part of a graph that depends on the KV layout."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from warmturn_server.models.cache_specs import Heads
from warmturn_server.models.compiled_model import Device, FloatType, Layout, Target
from warmturn_server.models.compiler.graph import Graph, Shape


@dataclass(frozen=True)
class Site:
    """One layer's attention, about to be added to `graph`."""

    graph: Graph
    target: Target
    kv_type: FloatType
    heads: Heads
    layer: int
    cache_layer: int  # whose cache it uses. If that is an earlier one, it writes the same keys and values again
    window: int | None
    frees_blocks: bool  # the cache is in the window group
    qkv: str
    rotary: list[str]
    sinks: str = ""

    @property
    def attributes(self) -> dict[str, int]:
        """The node attributes that every attention operator takes."""
        heads = self.heads
        return {"num_heads": heads.count, "kv_num_heads": heads.kv_count, "local_window_size": self.window or -1}

    def past(self, key_shape: Shape, value_shape: Shape) -> list[str]:
        """Adds the layer's key and value cache inputs."""
        name = f"{'past_window' if self.frees_blocks else 'past_key_values'}.{self.cache_layer}"
        return [
            self.graph.input(f"{name}.key", self.kv_type.dtype, key_shape),
            self.graph.input(f"{name}.value", self.kv_type.dtype, value_shape),
        ]

    @property
    def num_blocks(self) -> str:
        """The name of the size of its group's pool."""
        return "window_blocks" if self.frees_blocks else "blocks"

    def paging(self) -> list[str]:
        """Adds the inputs that describe a paged batch."""
        table = "window_block_table" if self.frees_blocks else "block_table"
        return [
            self.graph.input("cumulative_sequence_length", np.int32, ["sequences_and_one"]),
            self.graph.input("past_seqlens", np.int32, ["sequences"]),
            self.graph.input(table, np.int32, ["sequences", "table_width"]),
        ]


def kernel(device: Device, layout: Layout) -> Callable[[Site], str]:
    """Returns the function that adds an attention node for a device and layout."""
    if layout is Layout.DENSE:
        return _dense
    return _paged_cuda if device is Device.CUDA else _paged_cpu


def _paged_cpu(site: Site) -> str:
    heads, head_size, block_size = site.heads.kv_count, site.heads.size, site.target.block_size
    past = site.past([site.num_blocks, heads, head_size, block_size], [site.num_blocks, heads, block_size, head_size])
    inputs = [site.qkv, *past, *site.paging(), *site.rotary, *filter(None, [site.sinks])]
    return site.graph.node("warmturn::PagedAttention", inputs, (), **site.attributes)


def _paged_cuda(site: Site) -> str:
    pool: Shape = [site.num_blocks, site.target.block_size, site.heads.kv_count, site.heads.size]
    # Without these bounds on the host, the kernel synchronises with the device in every layer.
    bounds = site.graph.input("attention_metadata", np.int32, [2])
    inputs = [site.qkv, "", "", *site.past(pool, pool), *site.paging(), *site.rotary, "", site.sinks, *[""] * 4, bounds]
    return site.graph.node("com.microsoft::PagedAttention", inputs, (), do_rotary=1, **site.attributes)


def _dense(site: Site) -> str:
    graph = site.graph
    cache: Shape = [1, site.heads.kv_count, "capacity", site.heads.size]
    reader = "" if site.layer == site.cache_layer else f".{site.layer}"
    names = [f"present.{site.cache_layer}.{part}{reader}" for part in ("key", "value")]
    present = [graph.output(name, site.kv_type.dtype, cache) for name in names]
    lengths = [graph.input("seqlens_k", np.int32, [1]), graph.input("total_sequence_length", np.int32, [1])]
    batch_of_one = graph.node("Unsqueeze", [site.qkv, graph.integers(0)])
    inputs = [batch_of_one, "", "", *site.past(cache, cache), *lengths, *site.rotary]
    inputs += ["", "", site.sinks] if site.sinks else []
    outputs = [graph.fresh_name("attention"), *present]
    mixed = graph.node("com.microsoft::GroupQueryAttention", inputs, outputs, do_rotary=1, **site.attributes)
    return graph.node("Squeeze", [mixed, graph.integers(0)])
