"""The benchmark's rows, which warmturn and transformers both run."""

import random
from dataclasses import dataclass, field, replace


@dataclass(frozen=True)
class Workload:
    """`streams` prompts at once. With a reply of one token it measures prefill, and otherwise decode."""

    name: str
    streams: int
    prompt_tokens: int
    reply_tokens: int
    sampling: dict = field(default_factory=dict)  # greedy if empty

    @property
    def is_prefill(self):
        return self.reply_tokens == 1

    @property
    def counted_tokens(self):
        return self.streams * (self.prompt_tokens if self.is_prefill else self.reply_tokens)

    def prompts(self, number):
        """Decode rows have the same prompts in every round, so that they are cached. Prefill rows have new ones."""
        seeds = (f"{self.prompt_tokens} {stream} {self.is_prefill and number}" for stream in range(self.streams))
        return [random.Random(seed).choices(range(300, 1000), k=self.prompt_tokens) for seed in seeds]


ROUNDS = 3
_SAMPLED = {"temperature": 0.8, "top_p": 0.95, "repeat_penalty": 1.1}
ONE_STREAM = Workload("1 stream", 1, 16, 128)
MANY_STREAMS = Workload("64 streams at 1,024", 64, 1024, 128)
PREFILL = Workload("prefill of 4 x 2,048", 4, 2048, 1)
WORKLOADS = [
    ONE_STREAM,
    Workload("1 stream at 12,000", 1, 12_000, 64),
    MANY_STREAMS,
    Workload("64 streams at 1,024, top-p and penalty", 64, 1024, 128, _SAMPLED),
    Workload("256 streams at 256", 256, 256, 64),
    PREFILL,
]


def shrunk(workload):
    """Returns a form that takes moments, for a run that only has to reach its end."""
    sizes = min(workload.streams, 3), min(workload.prompt_tokens, 40), min(workload.reply_tokens, 4)
    return replace(workload, streams=sizes[0], prompt_tokens=sizes[1], reply_tokens=sizes[2])
