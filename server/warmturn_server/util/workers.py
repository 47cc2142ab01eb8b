"""Runs a call's CPU work off the event loop. Large work has threads of its own, so small work never waits for it."""

import os
from collections.abc import AsyncIterator, Callable, Iterator
from functools import partial
from typing import ParamSpec, TypeVar

from warmturn_server.util.fair_pool import FairPool, pace_bulk_work

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# Tokenizing this many bytes takes a few milliseconds.
SMALL_BYTES = 16 << 10

_NUM_THREADS = min(max(2, (os.cpu_count() or 1) // 2), 16)
_small = FairPool(max(4, _NUM_THREADS), "small-work")
_large = FairPool(_NUM_THREADS, "large-work", is_background=True)


async def off_loop(
    size: int, work: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs
) -> Result:
    """Runs work on `size` bytes of input in a thread, for the current tenant."""
    if size > SMALL_BYTES:
        await pace_bulk_work()
    return await (_small if size <= SMALL_BYTES else _large).run(partial(work, *args, **kwargs))


async def off_loop_if_large(
    size: int, work: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs
) -> Result:
    """Like `off_loop`, for work that on a small input takes less time than reaching a thread."""
    return work(*args, **kwargs) if size <= SMALL_BYTES else await off_loop(size, work, *args, **kwargs)


async def steps_off_loop(size: int, steps: Iterator[Result]) -> AsyncIterator[Result]:
    """Runs each step of an iterator as a job of its own, so that other tenants' jobs can come between."""
    while (result := await off_loop(size, next, steps, None)) is not None:
        yield result
