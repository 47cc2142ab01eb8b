"""Checks through gRPC: caches that come back from each tier, and tokens that the device helps to sample."""

import random
import string
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from tests.gpu_check.processes import serving
from tests.gpu_check.report import CheckFailedError
from tests.support.models import letters_only
from warmturn import Message

# In nats. Rounding to fp16 costs a few thousandths, and another session's cache most of one.
TOLERANCE = 0.05
# Of the device, the host and the disk: a few of that family's sessions fill each of the first two.
TIER_MIB = {"llama": (6, 3, 64), "lfm2": (6, 3, 64), "qwen3_5": (18, 27, 192), "gemma4": (18, 9, 192)}
_TIER_FLAGS = "--kv-memory", "--kv-host-memory", "--kv-disk"


def warm_equals_cold(model, data_dir, *options):
    """Resumes sessions from every tier and from a fork's parent, and compares each reply with a cold run."""
    tiers = [f"{flag}={size}MiB" for flag, size in zip(_TIER_FLAGS, TIER_MIB[model.name], strict=True)]
    with serving(model, data_dir, *tiers, "--no-prefix-sharing", *options) as server:
        client, sessions, errors = server.client, [], {}
        for number in range(20):
            text = "".join(letter * 100 for letter in random.Random(number).sample(string.ascii_letters, 6))
            sessions.append(client.create_session(system_prompt=text, **letters_only(8, top_logprobs=0)))
            sessions[-1].generate("Hi").result()
        replies = [(session, session.generate("And?").result()) for session in sessions[::-1]]
        replies.append((fork := sessions[0].fork(), fork.generate("Why?").result()))
        for session, reply in replies:
            errors.setdefault(reply.finish.cache_source, []).append(_error_from_cold(client, session, reply))
        # On a device that computes nothing, every cache would do as well as the right one.
        control = _error_from_cold(client, sessions[1], replies[0][1])
    if not control > TOLERANCE:
        raise CheckFailedError(f"another session's history gives the same log-probabilities, within {control:.4f}")
    worst = {source: np.max(errors.get(source, np.nan)) for source in ("device", "shared", "host", "disk")}
    figures = ", ".join(f"{source} {error:.4f}" for source, error in worst.items())
    return _judged(worst.values(), f"worst log-probability error: {figures} (limit {TOLERANCE})")


def _error_from_cold(client, session, reply):
    """Scores `reply` as the last message of `session` with no cache, and returns the largest difference."""
    messages = [Message("system", session.info().system_prompt), *list(session.messages())[:-1]]
    cold = client.score([*client.tokenize_chat(messages), *reply.ids]).logprobs[-len(reply.ids) :]
    return np.abs(np.subtract([token.chosen.logprob for token in reply.logprobs], cold)).max()


def sampling_matches_the_cpu(model, data_dir, *options):
    """Generates side by side, and checks that each token is among the top k of the CPU's logits."""
    top_ks = [1, 1, 1, 2, 5, 5, 20, 64]

    def generate(seed):
        prompt = random.Random(seed).choices(range(256), k=4 + seed)
        sampling = {"temperature": 3, "top_k": top_ks[seed]} if top_ks[seed] > 1 else {"temperature": 0}
        return prompt, server.client.complete(prompt, seed=seed, max_tokens=12, ignore_eos=True, **sampling).result()

    with serving(model, data_dir, "--kv-memory", "64MiB", *options) as server, ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(generate, range(len(top_ks))))
    shortfalls = []
    with serving(model, data_dir, "--device", "cpu", "--precision", "fp32", "--threads", 2) as reference:
        vocab_size = reference.client.get_model().vocab_size  # the head may have rows that only pad it
        for top_k, (prompt, reply) in zip(top_ks, replies, strict=True):
            rows = list(reference.client.logits([*prompt, *reply.ids]))[len(prompt) - 1 : -1]
            for row, token_id in zip(rows, reply.ids, strict=True):
                shortfalls.append(max(0, np.sort(row.logits[:vocab_size])[-top_k] - row.logits[token_id]))
    figures = f"{len(shortfalls)} tokens, at most {max(shortfalls):.4f} below the CPU's top k (limit {TOLERANCE})"
    return _judged(shortfalls, figures)


def _judged(errors, figures):
    if not all(error <= TOLERANCE for error in errors):  # NaN fails
        raise CheckFailedError(figures)
    return figures
