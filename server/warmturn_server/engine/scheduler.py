"""Decides which tokens of which requests go into the next step. It touches no tensors."""

from collections import Counter, deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, takewhile
from time import monotonic

from warmturn_server.engine.pacing import Contest, PrefillBudget, TimeShare
from warmturn_server.engine.request import Request
from warmturn_server.errors import Reason, RequestError
from warmturn_server.kv_cache.lookup import CacheSource
from warmturn_server.kv_cache.manager import CacheManager
from warmturn_server.runtime.batch import ScheduledTokens, SequenceCache
from warmturn_server.telemetry.engine_stats import EngineStats

Batch = dict[Request, ScheduledTokens]

# A request waits for another to compute their common prefix only if that saves this many tokens.
_MIN_PREFIX_TO_WAIT_FOR = 32


@dataclass(frozen=True)
class BatchLimits:
    """The scheduler's limits, which come from the server's options."""

    prefill_chunk: int = 256  # prompt tokens in one step
    max_batch: int = 64  # requests that run at once
    max_queue: int = 1024  # requests that wait
    paces_prefill: bool = False  # makes chunks smaller beside running replies
    max_draft: int = 0  # draft tokens that one reply may have verified in a step
    shares_time: bool = False  # see `TimeShare`


class Scheduler:
    """Gives tenants equal numbers of places in the batch, and serves each tenant's requests in order of arrival.

    A tenant's oldest request is preempted only for another tenant's, so some request always advances.
    """

    def __init__(
        self,
        caches: CacheManager,
        limits: BatchLimits,
        max_length: int,
        stats: EngineStats,
        keeps_images_whole: bool = False,
    ) -> None:
        """`max_length` limits the tokens of one sequence. With `keeps_images_whole`, no chunk ends inside an image."""
        self._keeps_images_whole = keeps_images_whole
        self._caches = caches
        self._limits = limits
        self._max_length = max_length
        self._stats = stats
        self.prefill_budget = PrefillBudget()
        self.time_share = TimeShare()
        self.waiting = TenantQueues()
        self.background = TenantQueues()  # admitted only while nothing else waits
        self.running: dict[Request, SequenceCache] = {}  # oldest first
        # These hold a place in the batch while another request computes a common prefix of the given length.
        self.waiting_for_prefix: dict[Request, tuple[Request, int]] = {}
        self.paused: set[Request] = set()  # they hold no place, and their caches are idle
        self._newly_admitted: set[Request] = set()  # running, but not yet scheduled
        self._suspects: set[Request] = set()  # they were in a step that failed, so each takes its next alone
        self.in_flight: deque[Batch] = deque()  # what is left to take of the launched steps
        self.contest = Contest()  # of the latest batch

    def add(self, request: Request) -> Request | None:
        """Queues a request. If that overfills the queue, returns the one to refuse: this one, or another tenant's."""
        self._admit_waiting()
        self._caches.touch(request.cache_query.key)
        self._queue_of(request).add(request)
        # With no queue there is nowhere to wait while idle caches are saved in slices.
        self._admit_waiting(may_stall=not self._limits.max_queue)
        if request not in self.waiting or len(self.waiting) <= self._limits.max_queue:
            return None
        self.waiting.remove(refused := self.waiting.choose_to_refuse(request))
        return refused

    def remove(self, request: Request) -> None:
        """Forgets a request, if it is here. Its cache becomes idle."""
        self.paused.discard(request)
        if request in self.running:
            self.take_back(request)
            del self.running[request]
            self._suspects.discard(request)
            if request.images:
                request.images.close()
            if request.is_reply:
                self.time_share.note_reply(request.tenant)
            self._newly_admitted.discard(request)
            self._caches.unpin(request.cache_query.key)
        elif request in self.waiting_for_prefix:
            del self.waiting_for_prefix[request]
        elif request in (queue := self._queue_of(request)):
            queue.remove(request)

    def take_back(self, request: Request, *, is_suspect: bool = False) -> None:
        """Undoes a running request's part of the steps in flight, once the device is done with them."""
        for batch in self.in_flight:
            batch.pop(request, None)
        request.take_back()
        self._caches.take_back(self.running[request])
        if is_suspect:
            self._suspects.add(request)

    def pause(self, request: Request) -> None:
        """Sets a request aside until `resume`."""
        self.remove(request)
        self.paused.add(request)

    def resume(self, request: Request) -> None:
        """Puts a paused request at the front of its tenant's queue."""
        if request in self.paused:
            self.paused.remove(request)
            self.waiting.add(request, first=True)

    def schedule(self) -> Batch:
        """Returns the next batch: a token of every decoding request, then prefill chunks up to the budget.

        It counts tokens in flight as computed. A request that has none left to compute is in the batch with none.
        """
        batch = self._plan()
        if self._suspects and (suspect := next((request for request in batch if request in self._suspects), None)):
            self._suspects.remove(suspect)
            return {suspect: batch[suspect]}
        return batch

    def _plan(self) -> Batch:
        self._make_room_to_decode()
        self._requeue_prefix_waiters()
        self._admit_waiting()
        self._admit_background()
        for request in list(self._newly_admitted):
            if (cache := self.running[request]).is_restored:
                self._record_cache_hit(request, len(cache.token_ids))
        batch: Batch = {}
        prompts: dict[Request, int] = {}  # with the tokens that each has left
        for request, cache in self.running.items():
            if not cache.is_restored or request.is_waiting:
                continue
            count = request.length - cache.length
            if request.images and count > 0 and request.images.has_tokens_from(cache.length):
                if count := request.images.num_ready(cache.length, request.length):
                    prompts[request] = count
            elif count > 1:
                prompts[request] = count
            else:
                batch[request] = request.next_tokens(cache, max(0, count))
        if foreground := {request: count for request, count in prompts.items() if not request.is_background}:
            prompts = foreground
        quick = self._take_quick_prompts(batch, prompts) if self._limits.shares_time and batch else {}
        self.contest = Contest()
        if self._limits.shares_time and (fair := self._fair_step(batch, prompts)):
            return fair | quick
        if prompts:
            budget = self._limits.prefill_chunk - sum(len(scheduled.token_ids) for scheduled in quick.values())
            is_decoding = any(scheduled.token_ids for scheduled in batch.values())
            if self._limits.paces_prefill and (is_decoding or self._expects_a_turn(prompts)):
                budget = self.prefill_budget.chunk(budget)
            for request, count in self._with_whole_images(_split_among_tenants(prompts, budget)).items():
                batch[request] = self._next_tokens(request, count)
        return batch | quick

    def room_for_drafts(self, batch: Batch) -> dict[Request, int]:
        """Returns the most draft tokens that each decoding request of the latest batch may have."""
        return {
            request: most
            for request, scheduled in batch.items()
            if request.is_reply and self.contest.is_full and not request.num_in_flight
            if len(scheduled.token_ids) == scheduled.num_rows == 1 and not scheduled.image_rows
            if (most := min(self._limits.max_draft, request.most_draft_tokens(self._max_length))) > 0
        }

    def add_drafts(self, batch: Batch, drafts: Mapping[Request, Sequence[int]]) -> None:
        """Adds as much of the drafts as the pools have room for."""
        for request, draft in drafts.items():
            scheduled = batch[request]
            if draft and (count := self._caches.extend_for_draft(scheduled.cache, len(draft))):
                token_ids = [*scheduled.token_ids, *draft[:count]]
                batch[request] = scheduled._replace(token_ids=token_ids, num_rows=1 + count, num_draft_tokens=count)

    def _take_quick_prompts(self, batch: Batch, prompts: dict[Request, int]) -> Batch:
        """Takes the short prompts of tenants with no reply running out of `prompts`: they wait for no full step."""
        quick: Batch = {}
        replying, room = {request.tenant for request in batch} if prompts else set(), self._limits.prefill_chunk
        for request, count in list(prompts.items()):
            is_first = request.is_reply and request.tenant not in replying and count <= room
            if is_first and self.time_share.allows_quick_prompt(request.tenant, count):
                quick[request] = self._next_tokens(request, prompts.pop(request))
                room -= count
        return quick

    def _fair_step(self, batch: Batch, prompts: Collection[Request]) -> Batch | None:
        """Returns a step that evens out the tenants' tokens, if one tenant's work has had more than its time."""
        decoding = [request for request, scheduled in batch.items() if request.is_reply and scheduled.token_ids]
        if not (replies := Counter([request.tenant for request in decoding])):
            return None
        fewest = 1 if self.time_share.between_turns() - replies.keys() else min(replies.values())
        prefilling = {request.tenant for request in prompts}
        has_bystander = bool(prefilling and replies.keys() - prefilling)
        if replies.total() == fewest * len(replies) and not has_bystander:
            return None
        # A tenant that had many rows in the last full step sits out until the others have had as many.
        caught_up = fewest * (self.time_share.num_fair_steps + 2)
        sharing = [tenant for tenant, count in replies.items() if count < caught_up] or list(replies)
        places = Counter(dict.fromkeys(sharing, fewest))
        self.contest = self.time_share.decide(fewest, len(places))
        if self.contest.is_full:
            return None
        fair: Batch = {}
        for request in decoding:  # a tenant's oldest replies come first
            if places[request.tenant]:
                places[request.tenant] -= 1
                fair[request] = batch[request]
        return fair

    def _expects_a_turn(self, prompts: Collection[Request]) -> bool:
        """Returns whether another tenant's next turn is likely to arrive during this chunk, and wait for it."""
        return self.prefill_budget.is_known and self.time_share.expects_another({r.tenant for r in prompts})

    def _make_room_to_decode(self) -> None:
        size = self._caches.block_size
        for request, cache in [item for item in self.running.items() if item[0].length > size * len(item[1].blocks)]:
            while request in self.running and not self._caches.extend(cache, request.length):
                self._preempt(_choose_to_preempt(self.running))

    def _preempt(self, request: Request) -> None:
        self._stats.num_preemptions += request in self.running and not request.is_background
        self.remove(request)
        self._queue_of(request).add(request, first=True)

    def _queue_of(self, request: Request) -> "TenantQueues":
        return self.background if request.is_background else self.waiting

    def _admit_background(self) -> None:
        """Admits a background request, if none is running. Two would only delay each other."""
        if not self.background or self.waiting or self.waiting_for_prefix:
            return
        if len(self.running) < self._limits.max_batch and not any(request.is_background for request in self.running):
            request = self.background.next_up({})
            if self._start(request, may_stall=False):
                self.background.remove(request)

    def _admit_waiting(self, *, may_stall: bool = False) -> None:
        """Admits requests while there is room, and preempts for a tenant that has less than its share."""
        while self.waiting:
            placed = [*self.running, *self.waiting_for_prefix]
            places = Counter(request.tenant for request in placed)
            request, is_full = self.waiting.next_up(places), len(placed) >= self._limits.max_batch
            if not is_full and self._admit(request, may_stall=may_stall):
                self.waiting.remove(request)
            elif (
                places[request.tenant] + 1 < max(places.values(), default=0)
                or any(other.is_background for other in placed)
            ) and (is_full or not self._caches.has_room(request)):
                self._preempt(_choose_to_preempt(placed))
            else:
                return

    def _admit(self, request: Request, *, may_stall: bool) -> bool:
        if awaited := self._find_prefix_in_progress(request):
            self.waiting_for_prefix[request] = awaited
            return True
        return self._start(request, may_stall=may_stall)

    def _start(self, request: Request, *, may_stall: bool) -> bool:
        cache = self._caches.pin(request, may_stall=may_stall or not self.running)
        if cache is None:
            return False
        self.running[request] = cache
        self._newly_admitted.add(request)
        request.started_at = request.started_at or monotonic()
        return True

    def _find_prefix_in_progress(self, request: Request) -> tuple[Request, int] | None:
        """Returns a request that is prefilling a prefix worth waiting for, and that prefix's length."""
        query = request.cache_query
        if query.prefix_namespace is None or query.imported_snapshot is not None:
            return None
        best: tuple[Request, int] | None = None
        wanted = request.cacheable
        for other, cache in self.running.items():
            is_prefilling = len(cache.token_ids) < len(other.token_ids) - 1 and not other.is_background
            if is_prefilling and cache.prefix_namespace == query.prefix_namespace:
                shared = other.prompt.common_length(wanted)
                if shared > max(len(cache.token_ids), best[1] if best else 0):
                    best = other, shared
        if best and best[1] >= self._caches.best_source(request)[1] + _MIN_PREFIX_TO_WAIT_FOR:
            return best if self._caches.saved_key(request) is None else None
        return None

    def _requeue_prefix_waiters(self) -> None:
        for request, (other, length) in reversed(list(self.waiting_for_prefix.items())):
            if other not in self.running or len(self.running[other].token_ids) >= length:
                del self.waiting_for_prefix[request]
                self.waiting.add(request, first=True)

    def _record_cache_hit(self, request: Request, length: int) -> None:
        self._newly_admitted.remove(request)
        request.on_cached(length)
        hit = request.cache_hit
        if hit.source is None or length < hit.num_tokens:  # a preempted request may come back with less
            hit.num_tokens, hit.source = length, hit.latest_source if length else CacheSource.NONE

    def _next_tokens(self, request: Request, count: int) -> ScheduledTokens:
        cache = self.running[request]
        scheduled = request.next_tokens(cache, min(count, self._caches.step_limit(cache) or count))
        return scheduled._replace(image_rows=request.images.rows(scheduled.positions)) if request.images else scheduled

    def _with_whole_images(self, counts: dict[Request, int]) -> dict[Request, int]:
        """Ends chunks before the images that they would cut. The oldest that starts in one runs to its end."""
        may_overrun = True
        for request, cache in self.running.items() if self._keeps_images_whole else ():
            if (
                request in counts
                and request.images
                and (span := request.images.span_across(cache.length + counts[request]))
            ):
                if span.start > cache.length:
                    counts[request] = span.start - cache.length
                elif may_overrun:
                    counts[request], may_overrun = span.stop - cache.length, False
                else:
                    del counts[request]
        return counts


def check_fits(num_tokens: int, capacity: int) -> None:
    """Raises if a sequence of this length would not fit in the KV budget even alone."""
    if num_tokens > capacity:
        message = (
            f"this conversation alone needs a KV cache of {num_tokens} tokens, and the server's whole budget "
            f"holds {capacity}: shorten it, or raise --kv-memory"
        )
        raise RequestError(Reason.KV_BUDGET_EXCEEDED, message, actual=num_tokens, maximum=capacity)


def _choose_to_preempt(requests: Collection[Request]) -> Request:
    """Returns a background request, or else the youngest of the tenant that has the most."""
    places = Counter(request.tenant for request in requests)
    return max(reversed(list(requests)), key=lambda request: (request.is_background, places[request.tenant]))


def _split_among_tenants(pending: dict[Request, int], budget: int) -> dict[Request, int]:
    """Splits a step's prefill budget equally. What one tenant does not need goes to the others."""
    by_tenant: dict[str, dict[Request, int]] = {}
    for request, count in pending.items():
        by_tenant.setdefault(request.tenant, {})[request] = count
    counts: dict[Request, int] = {}
    for index, own in enumerate(sorted(by_tenant.values(), key=lambda own: sum(own.values()))):
        left = budget - sum(counts.values())
        counts |= _split_within_tenant(own, left // (len(by_tenant) - index))
    return counts


def _split_within_tenant(pending: dict[Request, int], budget: int) -> dict[Request, int]:
    """Gives half to the oldest prompt, so that it cannot starve, and the rest to the shortest ones."""
    oldest = next(iter(pending))
    counts = {oldest: min(pending[oldest], -(-budget // 2))}
    budget -= counts[oldest]
    for request in sorted(pending, key=pending.__getitem__):
        share = min(budget, pending[request] - counts.get(request, 0))
        counts[request] = counts.get(request, 0) + share
        budget -= share
    return {request: count for request, count in counts.items() if count}


class TenantQueues:
    """The requests that wait for a place in the batch, in one queue for each tenant."""

    def __init__(self) -> None:
        self._queues: dict[str, deque[Request]] = {}
        self._count = 0  # other threads read it

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Request]:
        return chain.from_iterable(self._queues.values())

    def __contains__(self, request: Request) -> bool:
        return request in self._queues.get(request.tenant, ())

    def add(self, request: Request, *, first: bool = False) -> None:
        """Puts a request behind those of its tenant that are at least as urgent, or at the front."""
        queue = self._queues.setdefault(request.tenant, deque())
        num_later = sum(1 for _ in takewhile(lambda other: other.priority > request.priority, reversed(queue)))
        queue.insert(0 if first else len(queue) - num_later, request)
        self._count += 1

    def remove(self, request: Request) -> None:
        """Takes a waiting request out."""
        self._queues[request.tenant].remove(request)
        self._count -= 1
        if not self._queues[request.tenant]:
            del self._queues[request.tenant]

    def next_up(self, places: Mapping[str, int]) -> Request:
        """Returns the oldest waiting request of the tenant with the fewest `places` in the batch."""
        heads = (queue[0] for queue in self._queues.values())
        return min(heads, key=lambda request: (places.get(request.tenant, 0), request.submitted_at))

    def choose_to_refuse(self, newcomer: Request) -> Request:
        """Returns the last request of the longest queue, so that no tenant can shut the others out."""
        longest = max(self._queues.values(), key=len)
        is_longer = len(longest) > len(self._queues[newcomer.tenant])
        return longest[-1] if is_longer and longest[-1].started_at is None else newcomer
