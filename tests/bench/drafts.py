"""Drafting against none, and against llama-server's: by default, and with SmolLM2-135M as the 1.7B's draft model."""

import inspect
import json
import time
from contextlib import ExitStack

from tests.bench import contenders, gguf_file, speed
from tests.bench.rows import DRAFT, DRAFT_ALONE, DRAFT_EIGHT, EDIT, FORCED_JSON, PROSE_EIGHT, PROSE_ONE, together
from tests.bench.speed import OURS
from tests.support.logits import reference_tokenizer
from tests.support.models import REAL_MODEL
from warmturn import Message
from warmturn_server.models import hub

PLAIN, REPLY = "warmturn without", 64
# Each round has two of each kind.
PROSE = [
    "Explain why the sky is blue.",
    "Write a short story about a lighthouse keeper.",
    "What should I consider before adopting a dog?",
    "Describe how bread is made.",
    "Write an email that invites a colleague to a planning meeting.",
    "Summarize the causes of the French Revolution.",
]
CODE = [
    "Write a Python function that checks whether a number is prime.",
    "Write a JavaScript function that groups an array of objects by a key.",
    "Write a Python class for a stack, with push, pop and peek.",
    "Write a C function that reverses a linked list.",
    "Write a Python function that counts the words in a text file.",
    "Write a binary search in Java.",
]
# llama-server does not adapt its drafts to the machine, so it runs with its defaults and with two other settings.
PEER_SETTINGS = {
    "native, its default of 3 tokens": [],
    "native, 2 tokens": ["--spec-draft-n-max", 2],
    "native, up to 8 above p = 0.6": ["--spec-draft-n-max", 8, "--spec-draft-p-min", 0.6],
}
LOOKUPS = {
    "native, ngram-simple": ["--spec-type", "ngram-simple"],
    "native, ngram-simple from 3 tokens": [
        "--spec-type",
        "ngram-simple",
        "--spec-ngram-simple-size-n",
        3,
        "--spec-ngram-simple-size-m",
        16,
    ],
    "native, ngram-mod": ["--spec-type", "ngram-mod"],
}
# Each round edits another function, so that no contender has seen its reply before.
EDITS = [(contenders.genai, "folder"), (speed.race, "samples"), (speed.add_peers, "field")]
KEYS = "customer_full_name", "customer_home_town", "preferred_delivery_day", "number_of_previous_orders"
SCHEMA = {"type": "object", "properties": {key: {"type": "string", "maxLength": 16} for key in KEYS}, "required": KEYS}
DEFAULTS = {"WARMTURN_SPECULATE": ""}
WORKLOADS = "prose", "json", "edit", "draft-model"


def decode_rate(replies):
    return sum(reply.num_tokens - 1 for reply in replies) / sum(reply.last - reply.first for reply in replies)


class Drafts:
    """The workloads. Each gives its rows' values for one round."""

    def __init__(self, checkpoint):
        self._tokenizer = reference_tokenizer(checkpoint)

    def prompts(self, questions):
        return [contenders.chat_ids(self._tokenizer, [{"role": "user", "content": question}]) for question in questions]

    def prose(self, contender, number):
        [prompt] = self.prompts([PROSE[number % len(PROSE)]])
        return {PROSE_ONE: contender.complete(prompt, REPLY).decode_rate}

    def prose_eight(self, contender, number):
        return {PROSE_EIGHT: self._eight(contender, PROSE + [f"{text} Be brief." for text in PROSE[:2]])}

    def json(self, contender, number):
        question = Message(
            "user", f"Ada King of Bath has ordered {number + 2} times, and likes Fridays. Give that as JSON."
        )
        turn = contender.client.chat([question], json_schema=json.dumps(SCHEMA), temperature=0)
        times = [time.perf_counter() for _ in turn]
        return {FORCED_JSON: (len(turn.result().ids) - 1) / (times[-1] - times[0])}

    def edit(self, contender, number):
        function, name = EDITS[number % len(EDITS)]
        source = inspect.getsource(function)
        [prompt] = self.prompts(
            [f"```python\n{source}```\nRename `{name}` to `kept{number}`, and give the whole function."]
        )
        prompt += self._tokenizer.encode("```python\n", add_special_tokens=False)
        return {EDIT: contender.complete(prompt, min(128, len(self._tokenizer.encode(source)))).decode_rate}

    def mixed(self, contender, number):
        chosen = [kind[(2 * number + index) % len(kind)] for kind in (PROSE, CODE) for index in range(2)]
        return {DRAFT: decode_rate([contender.complete(prompt, REPLY) for prompt in self.prompts(chosen)])}

    def mixed_eight(self, contender, number):
        return {DRAFT_EIGHT: self._eight(contender, PROSE[:4] + CODE[:4])}

    def _eight(self, contender, questions):
        together(lambda prompt: contender.complete(prompt, 1), chosen := self.prompts(questions))
        return 8 * 24 / together(lambda prompt: contender.complete(prompt, 24), chosen)[0]


def measure(checkpoint, scratch, options):
    """Prints a table, and returns whether the floors are met."""
    work, samples, is_large = Drafts(checkpoint), {}, options.model == speed.LARGE_MODEL
    chosen = [name for name in WORKLOADS[: None if is_large else 2] if name in (options.workloads or WORKLOADS)]

    def ours(stack, *more, env=DEFAULTS):
        return stack.enter_context(contenders.warmturn_server(checkpoint, scratch, options.threads, *more, env=env))

    def peers(stack, settings, *common):
        weights = gguf_file.of(checkpoint, options.model, "Q8_0")
        servers = (
            contenders.llama_server(weights, options.threads, "auto", 1, *common, *own, is_native=True)
            for own in settings.values()
        )
        return dict(zip(settings, map(stack.enter_context, servers), strict=True))

    def race(workload, field, rounds=options.rounds):
        speed.warm_up(field)
        samples.update(speed.race(workload, field, rounds, drops_slow=False))

    with ExitStack() as servers:
        both = {OURS: ours(servers), PLAIN: ours(servers, "--speculate", 0)}
        size, rounds = speed.our_weight_bytes(both[OURS], scratch), options.rounds * (1 if is_large else 6)
        for workload in [work.prose, work.prose_eight] * ("prose" in chosen) + [work.json] * ("json" in chosen):
            race(workload, both, rounds)
        if "edit" in chosen:
            with ExitStack() as stack:
                race(work.edit, both | peers(stack, LOOKUPS))
        if "draft-model" in chosen:
            both[OURS] = ours(servers, "--draft-model", draft := hub.locate(REAL_MODEL).folder)
            drafting = "--spec-type", "draft-simple", "--spec-draft-model", gguf_file.of(draft, "135M", "Q8_0")
            race(work.mixed, both | peers(servers, PEER_SETTINGS, *drafting))
            samples[DRAFT_ALONE] = {OURS: samples[DRAFT][OURS], PLAIN: samples[DRAFT].pop(PLAIN)}
            race(work.mixed_eight, both, options.rounds + 2)
    print(f"\nTokens a second, greedy: median (range)\n\n{speed.HEADER}")
    return speed.report(samples, checkpoint, size, options)
