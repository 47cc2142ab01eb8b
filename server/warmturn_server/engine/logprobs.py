"""The model's own probabilities, from logits that no setting has touched."""

from dataclasses import dataclass

import numpy as np

from warmturn_server.runtime.batch import Logits


@dataclass(frozen=True, slots=True)
class Logprobs:
    chosen: float
    top: tuple[tuple[int, float], ...]  # token ids with theirs, best first


def log_normalizer(logits: Logits) -> float:
    """A token's log-probability is its logit less this. Rows that pad the head count, as they do in training."""
    highest = logits.max()
    return float(highest + np.log(np.exp(logits - highest).sum(dtype=np.float64)))


def logprobs_of(logits: Logits, chosen: int, num_top: int, num_token_ids: int) -> Logprobs:
    offset, count = log_normalizer(logits), min(num_top, num_token_ids)
    ids = np.argpartition(logits[:num_token_ids], -count)[-count:].tolist() if count else []
    ranked = sorted(ids, key=lambda token_id: (-logits[token_id], token_id))
    return Logprobs(float(logits[chosen]) - offset, tuple((i, float(logits[i]) - offset) for i in ranked))
