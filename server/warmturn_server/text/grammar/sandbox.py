"""Runs the jobs of trial.py, each in a process of its own, in turns between tenants."""

import json
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from subprocess import PIPE, Popen, TimeoutExpired
from typing import Any

from warmturn_server.text.grammar import trial
from warmturn_server.util.fair_pool import FairPool, checkpoint, current_tenant
from warmturn_server.util.host_time import host_time

_pool = FairPool(4, "grammar-trial", is_background=True)
_UNPACED_SECONDS, _POLL_SECONDS = 0.5, 0.05


async def run(job: Callable[[], None], data: bytes) -> Any:
    """Returns what a job of trial.py prints for `data`, or None if it ran into a limit."""
    return await _pool.run(partial(_run, job.__name__, data, current_tenant.get()))


def _run(job: str, data: bytes, tenant: str) -> Any:
    """Runs the process, which inherits this thread's low priority. It is stopped while its tenant is out of time."""
    command = [sys.executable, "-P", trial.__file__, job]
    # Its own group keeps Ctrl-C from it. With its own session, Linux would ignore its priority.
    with Popen(command, stdin=PIPE, stdout=PIPE, stderr=PIPE, process_group=0) as process:
        assert process.stdin is not None
        try:
            with suppress(BrokenPipeError), process.stdin as stdin:
                process.stdin = None  # or `communicate` would flush it
                stdin.write(data)
            paced_from = time.monotonic() + _UNPACED_SECONDS
            while True:
                checkpoint()
                if time.monotonic() > paced_from:
                    must_wait = host_time.delay(tenant) > 0
                    process.send_signal(signal.SIGSTOP if must_wait else signal.SIGCONT)
                    host_time.charge(tenant, 0 if must_wait else _POLL_SECONDS)
                with suppress(TimeoutExpired):
                    output, complaint = process.communicate(timeout=_POLL_SECONDS)
                    break
        finally:
            process.kill()
    if process.returncode < 0 and process.returncode != -signal.SIGKILL:  # which is not the input's doing
        return None
    if not output:
        raise RuntimeError(f"{job} failed: {complaint.decode(errors='replace')[-1000:]}")
    return json.loads(output)
