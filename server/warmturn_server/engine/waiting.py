"""The jobs that wait for a place in the batch: a line for each tenant."""

from collections import deque
from collections.abc import Iterator, Mapping
from itertools import chain

from warmturn_server.engine.request import Job


class WaitingLines:
    def __init__(self) -> None:
        self._lines: dict[str, deque[Job]] = {}
        self._count = 0  # other threads read it

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Job]:
        return chain.from_iterable(self._lines.values())

    def __contains__(self, job: Job) -> bool:
        return job in self._lines.get(job.tenant, ())

    def add(self, job: Job, *, first: bool = False) -> None:
        line = self._lines.setdefault(job.tenant, deque())
        line.insert(0 if first else len(line), job)
        self._count += 1

    def remove(self, job: Job) -> None:
        self._lines[job.tenant].remove(job)
        self._count -= 1
        if not self._lines[job.tenant]:
            del self._lines[job.tenant]

    def next_up(self, places: Mapping[str, int]) -> Job:
        """The first of the tenant with the fewest `places` in the batch; of equals, the oldest."""
        heads = (line[0] for line in self._lines.values())
        return min(heads, key=lambda job: (places.get(job.tenant, 0), job.submitted_at))

    def to_refuse(self, newcomer: Job) -> Job:
        """When the newcomer is one too many: the last of the longest line, so that no tenant can shut others out."""
        longest = max(self._lines.values(), key=len)
        is_longer = len(longest) > len(self._lines[newcomer.tenant])
        return longest[-1] if is_longer and longest[-1].started_at is None else newcomer
