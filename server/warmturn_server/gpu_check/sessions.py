"""Checks through gRPC: caches that come back from each tier, and tokens that the device samples."""

import random
import string
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from warmturn import Client, Message, Reply, Session
from warmturn_server.gpu_check.processes import serving
from warmturn_server.gpu_check.report import CheckFailedError
from warmturn_server.models.compiled_model import FloatType
from warmturn_server.models.compiler import manifest

# In nats. Rounding to fp16 costs a few thousandths, and another session's cache most of one.
TOLERANCE = 0.05
_LETTERS = dict.fromkeys(map(ord, string.ascii_lowercase), 50.0)  # so that a reply tokenizes as it was written


class Load(NamedTuple):
    """How many sessions there are, and the tokens of each one's system prompt, of a reply, and of the KV budget."""

    num_sessions: int
    prompt_tokens: int
    reply_tokens: int
    budget_tokens: int  # for a few sessions, on the device and again on the host


FULL, BRIEF = Load(20, 600, 8, 4608), Load(9, 250, 3, 1536)


def warm_equals_cold(model: Path, *options: object, load: Load, kv_type: FloatType | None = None) -> str:
    """Resumes sessions from every tier and from a fork's parent, and compares each reply with a cold run."""
    shape = manifest.read(model)[0].shape
    budget = load.budget_tokens * shape.kv_size * (kv_type or FloatType.FP16).dtype.itemsize
    budget += (12 if shape.matrix_state_size else 24) * shape.most_state_bytes
    options += ("--kv-dtype", kv_type) if kv_type else ()
    # Dense caches double as they grow, and a fork copies its parent's.
    device = budget * (2 if "dense" in options else 1) + 2 * shape.most_state_bytes
    with (
        serving(
            "--model",
            model,
            "--kv-memory",
            device,
            "--kv-host-memory",
            budget + budget // 6,
            "--no-prefix-sharing",
            *options,
        ) as address,
        Client(address, timeout=600) as client,
    ):
        sessions, errors = [], dict[str, list[float]]()
        for number in range(load.num_sessions):
            letters = random.Random(number).sample(string.ascii_letters, 5)
            text = "".join(letter * (load.prompt_tokens // 5) for letter in letters)
            sessions.append(
                client.create_session(
                    system_prompt=text, token_bias=_LETTERS, max_tokens=load.reply_tokens, top_logprobs=0
                )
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


def sampling_matches_the_cpu(model: Path, reference: Path, *options: object) -> str:
    """Generates side by side, and checks that each token is among the top k of `reference`, the model for a CPU."""
    top_ks, shortfalls = [1, 1, 1, 2, 5, 5, 20, 64], []

    def generate(seed: int) -> tuple[list[int], Reply]:
        prompt, top_k = random.Random(seed).choices(range(256), k=4 + seed), top_ks[seed]
        turn = client.complete(
            prompt, seed=seed, max_tokens=12, ignore_eos=True, temperature=3 * (top_k > 1), top_k=top_k
        )
        return prompt, turn.result()

    with (
        serving("--model", model, "--kv-memory", "64MiB", *options) as address,
        serving(
            "--model", reference, "--kv-memory", "64MiB", "--device", "cpu", "--data-dir", reference.parent
        ) as cpu_address,
        Client(address, timeout=600) as client,
        Client(cpu_address, timeout=600) as cpu,
        ThreadPoolExecutor(8) as pool,
    ):
        for top_k, (prompt, reply) in zip(top_ks, pool.map(generate, range(len(top_ks))), strict=True):
            rows = np.array([row.logits for row in cpu.logits([*prompt, *reply.ids])])[len(prompt) - 1 : -1]
            shortfalls += list(
                np.sort(rows[:, : client.get_model().vocab_size])[:, -top_k] - rows[range(len(rows)), reply.ids]
            )
    return _judged(shortfalls, f"{len(shortfalls)} tokens, at most {max(0, *shortfalls):.4f} below the CPU's top k")


def _judged(errors: Iterable[float], figures: str) -> str:
    if not all(error <= TOLERANCE for error in errors):  # NaN fails
        raise CheckFailedError(f"{figures} (limit {TOLERANCE})")
    return f"{figures} (limit {TOLERANCE})"
