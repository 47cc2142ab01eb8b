"""Checks through gRPC: caches that come back from each tier, and tokens that the device samples."""

import random
import string
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from warmturn import Client, Message, Reply, Session
from warmturn_server.gpu_check.processes import serving
from warmturn_server.gpu_check.report import CheckFailedError
from warmturn_server.models.compiler import manifest

# In nats. Rounding to fp16 costs a few thousandths, and another session's cache most of one.
TOLERANCE = 0.05
_LETTERS = dict.fromkeys(map(ord, string.ascii_lowercase), 50.0)  # so that a reply tokenizes as it was written
_SESSION_TOKENS, _NUM_SESSIONS = 512, 9


def warm_equals_cold(model: Path, *options: object, has_fp8_cache: bool = False) -> str:
    """Resumes sessions from every tier and from a fork's parent, and compares each reply with a cold run."""
    shape = manifest.read(model)[0].shape
    # The device and the host hold about three sessions each.
    saved = _SESSION_TOKENS * shape.kv_size * (1 if has_fp8_cache else 2)
    saved += (4 if shape.matrix_state_size else 8) * shape.most_state_bytes
    options += ("--kv-dtype", "fp8") * has_fp8_cache
    device = 3 * saved + 2 * shape.most_state_bytes
    with (
        serving(
            "--model",
            model,
            "--kv-memory",
            device,
            "--kv-host-memory",
            3 * saved + saved // 2,
            "--no-prefix-sharing",
            *options,
        ) as address,
        Client(address, timeout=600) as client,
    ):
        sessions, errors = [], dict[str, list[float]]()
        for number in range(_NUM_SESSIONS):
            text = "".join(letter * 50 for letter in random.Random(number).sample(string.ascii_letters, 5))
            sessions.append(
                client.create_session(system_prompt=text, token_bias=_LETTERS, max_tokens=3, top_logprobs=0)
            )
            sessions[-1].generate("Hi").result()
        replies = [(session, session.generate("And?").result()) for session in sessions[::-1]]
        replies.append((fork := sessions[0].fork(), fork.generate("Why?").result()))
        for session, reply in replies:
            errors.setdefault(reply.finish.cache_source, []).append(_error_from_cold(client, session, reply))
        # On a device that computes nothing, every cache would do as well as the right one.
        control = max(_error_from_cold(client, session, replies[0][1]) for session in sessions[1:3])
    if not control > TOLERANCE:
        raise CheckFailedError(f"another session's history gives the same log-probabilities, within {control:.4f}")
    worst = {source: float(np.max(errors.get(source, np.nan))) for source in ("device", "shared", "host", "disk")}
    figures = ", ".join(f"{source} {error:.4f}" for source, error in worst.items())
    return _judged(worst.values(), f"worst log-probability error: {figures}")


def _error_from_cold(client: Client, session: Session, reply: Reply) -> float:
    """Scores `reply` as the last message of `session` with no cache, and returns the largest difference."""
    messages = [Message("system", session.info().system_prompt), *list(session.messages())[:-1]]
    cold = client.score(reply.ids, context=client.tokenize_chat(messages)).logprobs
    return float(np.abs(np.subtract([token.chosen.logprob for token in reply.logprobs], cold)).max())


def sampling_matches_the_logits(*options: object) -> str:
    """Generates side by side, and checks that each token is among the top k of the logits that the host is given."""
    top_ks, shortfalls = [1, 1, 1, 2, 5, 5, 20, 64], []

    def generate(seed: int) -> tuple[list[int], Reply]:
        prompt, top_k = random.Random(seed).choices(range(256), k=4 + seed), top_ks[seed]
        turn = client.complete(
            prompt, seed=seed, max_tokens=12, ignore_eos=True, temperature=3 * (top_k > 1), top_k=top_k
        )
        return prompt, turn.result()

    with (
        serving("--kv-memory", "64MiB", *options) as address,
        Client(address, timeout=600) as client,
        ThreadPoolExecutor(8) as pool,
    ):
        for top_k, (prompt, reply) in zip(top_ks, pool.map(generate, range(len(top_ks))), strict=True):
            rows = np.array([row.logits for row in client.logits([*prompt, *reply.ids])])[len(prompt) - 1 : -1]
            if not rows.std() > 0:
                raise CheckFailedError("all logits are the same")
            shortfalls += list(
                np.sort(rows[:, : client.get_model().vocab_size])[:, -top_k] - rows[range(len(rows)), reply.ids]
            )
    return _judged(shortfalls, f"{len(shortfalls)} tokens, at most {max(0, *shortfalls):.4f} below the top k")


def _judged(errors: Iterable[float], figures: str) -> str:
    if not all(error <= TOLERANCE for error in errors):  # NaN fails
        raise CheckFailedError(f"{figures} (limit {TOLERANCE})")
    return f"{figures} (limit {TOLERANCE})"
