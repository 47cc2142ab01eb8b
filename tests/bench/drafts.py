"""SmolLM2-1.7B with the 135M as its draft model: against itself without, and against llama-server with the same."""

from contextlib import ExitStack

from tests.bench import contenders, gguf_file, speed
from tests.bench.rows import DRAFT, DRAFT_ALONE, DRAFT_EIGHT, together
from tests.bench.speed import OURS
from tests.support.logits import reference_tokenizer
from tests.support.models import REAL_MODEL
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


def measure(checkpoint, scratch, options):
    if options.model != speed.LARGE_MODEL:
        return True
    tokenizer, draft = reference_tokenizer(checkpoint), hub.locate(REAL_MODEL).folder

    def prompts(questions):
        return [contenders.chat_ids(tokenizer, [{"role": "user", "content": question}]) for question in questions]

    def one_stream(contender, number):
        chosen = [kind[(2 * number + index) % len(kind)] for kind in (PROSE, CODE) for index in range(2)]
        replies = [contender.complete(prompt, REPLY) for prompt in prompts(chosen)]
        return {DRAFT: sum(reply.num_tokens - 1 for reply in replies) / sum(r.last - r.first for r in replies)}

    def eight_streams(contender, number):
        chosen = prompts(PROSE[:4] + CODE[:4])
        together(lambda prompt: contender.complete(prompt, 1), chosen)
        return {DRAFT_EIGHT: 8 * 24 / together(lambda prompt: contender.complete(prompt, 24), chosen)[0]}

    with ExitStack() as stack:
        field = {
            name: stack.enter_context(contenders.warmturn_server(checkpoint, scratch, options.threads, *more))
            for name, more in {OURS: ["--draft-model", draft], PLAIN: []}.items()
        }
        ours, size = dict(field), speed.our_weight_bytes(field[OURS], scratch)
        weights = gguf_file.of(checkpoint, options.model, "Q8_0")
        drafting = "--spec-type", "draft-simple", "--spec-draft-model", gguf_file.of(draft, "135M", "Q8_0")
        for name, more in PEER_SETTINGS.items():
            server = contenders.llama_server(weights, options.threads, "auto", 1, *drafting, *more, is_native=True)
            field[name] = stack.enter_context(server)
        speed.warm_up(field)
        print(
            f"\nTokens a second, greedy, on prose and code: median (range) of {options.rounds} rounds\n\n{speed.HEADER}"
        )
        samples = speed.race(one_stream, field, options.rounds, drops_slow=False)
        samples[DRAFT_ALONE] = {OURS: samples[DRAFT][OURS], PLAIN: samples[DRAFT].pop(PLAIN)}
        samples |= speed.race(eight_streams, ours, options.rounds + 2, drops_slow=False)
        return speed.report(samples, checkpoint, size, options)
