"""Keeps KV caches: the block pool, shared prefixes, and the host and disk tiers for evicted caches."""
