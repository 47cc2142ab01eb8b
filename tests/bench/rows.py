"""The workloads that warmturn and its peers all run. Each gives its rows' values for one round; more is better."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

from tests.bench.machine_limits import Steps
from warmturn_server.startup.device_check import SAMPLE_TEXT
from warmturn_server.text.tokenizer import Tokenizer

SHORT, LONG, EIGHT = "Decode, short context", "Decode, 2,048 of context", "Decode, 8 streams at 1,024"
PREFILL_512, PREFILL_2048, TURNS, INT4 = "Prefill of 512", "Prefill of 2,048", "Turns, 32 sessions", "Decode, int4"
K_QUANT, INT4_K = "Decode, Q4_K_M", "Decode, int4 against Q4_K_M"
DRAFT, DRAFT_ALONE = "Draft model, against llama-server's", "Draft model, against none"
DRAFT_EIGHT = "Draft model, 8 streams, against none"
EDIT, FORCED_JSON = "Editing a file", "Forced JSON, against no drafts"
PROSE_ONE, PROSE_EIGHT = "Free prose, against no drafts", "Free prose, 8 streams, against no drafts"
# The target, and the floor.
GOALS = {
    SHORT: (1.3, 1.15),
    LONG: (1.6, 1.4),
    EIGHT: (1.8, 1.5),
    PREFILL_512: (1.6, 1.3),
    PREFILL_2048: (1.6, 1.3),
    TURNS: (2.5, 2),
    INT4: (1.1, 1.1),
    INT4_K: (1.35, 1.15),
    K_QUANT: (1.2, 1.2),
    DRAFT_ALONE: (1.6, 1.35),
    DRAFT: (1.4, 1.2),
    DRAFT_EIGHT: (1, 0.95),
    EDIT: (2, 1.5),
    FORCED_JSON: (1.5, 1.25),
    **dict.fromkeys([PROSE_ONE, PROSE_EIGHT], (1, 0.97)),
}
# What a row counts, and the model's steps that give so many.
WORK = {
    **dict.fromkeys(
        [SHORT, INT4, INT4_K, K_QUANT, DRAFT, DRAFT_ALONE, EDIT, FORCED_JSON, PROSE_ONE], (1, [Steps(1, 1, 64)])
    ),
    LONG: (1, [Steps(1, 1, 2080)]),
    EIGHT: (8, [Steps(1, 8, 1048, 8)]),
    **dict.fromkeys([DRAFT_EIGHT, PROSE_EIGHT], (8, [Steps(1, 8, 64, 8)])),
    PREFILL_512: (512, [Steps(1, 512, 256)]),
    PREFILL_2048: (2048, [Steps(1, 2048, 1024)]),
    TURNS: (8, [Steps(1, 8 * 30, 590, 8), Steps(15, 8, 610, 8)]),  # the template adds 10 tokens to a message
}


class Workloads:
    def __init__(self, checkpoint, short_reply=128):
        self._tokenizer = Tokenizer.read(checkpoint)
        self._text = self._tokenizer.encode([SAMPLE_TEXT * 40])
        self._short_reply = short_reply
        self._warmed = set()

    def prompt(self, length, *seed):
        """The same for the same `seed`, and sharing no prefix with others."""
        return (random.Random(str((length, *seed))).sample(range(1000, 9000), 4) + self._text)[:length]

    def short(self, contender, number):
        return {
            SHORT: _checked(
                contender.complete(self.prompt(16, number), self._short_reply), self._short_reply
            ).decode_rate
        }

    def int4(self, contender, number):
        return {INT4: self.short(contender, number)[SHORT]}

    def int4_k(self, contender, number):
        return {INT4_K: self.short(contender, number)[SHORT]}

    def k_quant(self, contender, number):
        return {K_QUANT: _checked(contender.complete(self.prompt(16, number), 48), 48).decode_rate}

    def medium(self, contender, number):
        return {PREFILL_512: 512 / _checked(contender.complete(self.prompt(512, number), 1), 1).first}

    def long(self, contender, number):
        streamed = _checked(contender.complete(self.prompt(2048, number), 64), 64)
        return {PREFILL_2048: 2048 / streamed.first, LONG: streamed.decode_rate}

    def eight(self, contender, number):
        prompts = [self.prompt(1024, stream) for stream in range(8)]
        if contender not in self._warmed:
            together(lambda prompt: contender.complete(prompt, 1), prompts)
            self._warmed.add(contender)
        seconds, replies = together(lambda prompt: contender.complete(prompt, 48), prompts)
        if any(
            (reply.num_cached is not None and reply.num_cached < 1020) or reply.num_tokens != 48 for reply in replies
        ):
            raise RuntimeError(f"the prompts were to be cached: {replies}")
        return {EIGHT: 8 * 48 / seconds}

    def turns(self, contender, number):
        def text(length, *seed):
            return self._tokenizer.decode(self.prompt(length, *seed), include_special=False)

        sessions = [[text(20, number, session, turn) for turn in range(4)] for session in range(32)]
        system_prompt = text(500)
        # llama-server computes the system prompt once for each slot, which is a cost of starting and not of a turn.
        together(lambda slot: contender.converse(system_prompt, [text(20, number, slot)], 16), range(8))
        seconds, counts = together(lambda messages: contender.converse(system_prompt, messages, 16), sessions)
        if counts != [[16] * 4] * 32:
            raise RuntimeError(f"a reply had the wrong length: {counts}")
        return {TURNS: 32 * 4 / seconds}


def _checked(streamed, num_tokens):
    if streamed.num_tokens != num_tokens or (streamed.num_cached or 0) > 3:
        raise RuntimeError(f"the prompt was to be new, and the reply {num_tokens} tokens: {streamed}")
    return streamed


def together(work, items):
    with ThreadPoolExecutor(8) as pool:
        start = time.perf_counter()
        results = list(pool.map(work, items))
        return time.perf_counter() - start, results
