"""Compiles grammars into matchers that give a token mask for each step. Neither runs on the engine thread."""

import asyncio
import copy
import hashlib
import re
import time
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import Future
from contextlib import asynccontextmanager, nullcontext, suppress
from functools import partial
from threading import Event
from typing import NamedTuple
from weakref import WeakValueDictionary

import llguidance
import numpy as np
from numpy.typing import NDArray

from warmturn_server.errors import RequestError, invalid
from warmturn_server.text.grammar import sandbox, trial
from warmturn_server.text.grammar.lark import Grammar
from warmturn_server.text.grammar.numbers import NumberLimit
from warmturn_server.text.tokenizer import Tokenizer
from warmturn_server.util.fair_pool import FairPool, current_tenant, pace_bulk_work
from warmturn_server.util.host_time import host_time
from warmturn_server.util.tenant_semaphore import TenantSemaphore

Mask = NDArray[np.bool_]

# Quick work has threads of its own, so that it never waits for a costly grammar's.
_quick, _slow = FairPool(4, "grammar"), FairPool(4, "slow-grammar", is_background=True)
_QUICK_COMPILE_SECONDS, _QUICK_MASK_SECONDS = 0.02, 0.003
_QUIET = llguidance.LLParserLimits(verbose_errors=False)
_REMEMBERED = 4096
_MOST_FORCED = 24  # tokens that are taken at once. The last of a long text may be cut otherwise than in the whole
# A large grammar's matcher may take hundreds of times its size. Small ones are bounded by the number of calls.
_LARGE_MATCHER_BYTES, _MATCHER_BYTES_PER_TENANT = 8 << 20, 128 << 20
_GBNF_RULE = re.compile(r"^[ \t]*+[\w-]++[ \t]*+::=", re.MULTILINE)
_NO_MATCH = "nothing that the model can write matches it"
_ERROR = re.compile(r"(?:at (\d+)\(\d+\): )?(?:failed to compile JSON schema: )?(.*?)(?:\n +\d+ \| .*)?", re.DOTALL)


class Matcher:
    """Follows one reply through its grammar."""

    is_active = True

    def __init__(self, tokenizer: llguidance.LLTokenizer, grammar: Grammar, numbers: NumberLimit, tenant: str) -> None:
        self._grammar = grammar
        self._numbers, self._latest_bytes = numbers, b""
        self._tenant = tenant
        self._matcher = llguidance.LLMatcher(tokenizer, grammar.source(), log_level=0, limits=_QUIET)
        self._forced: list[int] = []  # the next tokens, where the grammar leaves no choice
        self._knows_forced, self._mask_seconds = Event(), 0.0
        self._mask: Future[Mask] | None = self._mask_now()  # the first is the slow one
        self._mask_seconds = 0.0
        self.is_finished = self._matcher.is_stopped()  # whether the grammar allows nothing more

    @property
    def is_complete(self) -> bool:
        """Whether the text so far matches the grammar, which may still allow more. No mask may be in the making."""
        return self._matcher.is_accepting()

    def forbidden(self) -> Future[Mask]:
        """Returns the future mask of the tokens that may not come next. A worker thread computes it."""
        if not self._mask:
            self._knows_forced.clear()
            self._mask = self._mask_now() if self._forced else self._pool.submit(self._tenant, self._compute_mask)
        return self._mask

    def forced(self, timeout: float) -> Sequence[int]:
        """Returns the next tokens if it allows no others, or none if that is not known within `timeout` seconds."""
        self.forbidden()
        return self._forced if self._knows_forced.wait(timeout if self._pool is _quick else 0) else ()

    def forbidden_after(self, draft: Sequence[int]) -> Future[list[Mask]]:
        """Returns the masks that follow each draft token, while those are allowed. `forbidden` must be ready."""
        ahead = copy.copy(self)
        ahead._matcher, ahead._knows_forced = self._matcher.deep_copy(), Event()

        def masks() -> list[Mask]:
            found: list[Mask] = []
            with suppress(RequestError):  # the draft is off the grammar
                for token_id in draft:
                    ahead.advance(token_id)
                    if ahead.is_finished:
                        break
                    found.append(ahead._compute_mask())
            return found

        return self._pool.submit(self._tenant, masks)

    def advance(self, token_id: int) -> None:
        """Moves past a token. No mask may be in the making."""
        self._mask, self._forced = None, self._forced[1:]
        if self._grammar.has_schema:
            self._latest_bytes = self._numbers.latest_bytes(self._latest_bytes, token_id)
        if not self._matcher.consume_token(token_id):
            raise _refusal(self._grammar, self._matcher.get_error())
        self.is_finished = self._matcher.is_stopped()

    def restart(self, token_ids: Sequence[int]) -> bool:
        """Goes back to the grammar's start, and then past these tokens. Returns False if it does not allow them."""
        self._matcher.reset()
        self._mask, self._forced, self._latest_bytes, self.is_finished = None, [], b"", False
        if self._matcher.validate_tokens(list(token_ids)) < len(token_ids):
            return False
        for token_id in token_ids:
            self.advance(token_id)
        return True

    @property
    def _pool(self) -> FairPool:
        return _quick if self._mask_seconds < _QUICK_MASK_SECONDS else _slow

    def _mask_now(self) -> Future[Mask]:
        mask: Future[Mask] = Future()
        mask.set_result(self._compute_mask())
        return mask

    def _compute_mask(self) -> Mask:
        started_at = time.thread_time()
        if not self._forced:
            self._forced = self._matcher.compute_ff_tokens()[:_MOST_FORCED]
            self._mask_seconds = time.thread_time() - started_at
        self._knows_forced.set()
        if self._forced:
            forbidden = np.ones(self._numbers.num_token_ids, np.bool_)
            forbidden[self._forced[0]] = False
            return forbidden
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._mask_seconds = time.thread_time() - started_at
        allowed = np.unpackbits(bits, count=self._numbers.num_token_ids, bitorder="little").view(np.bool_)
        if self._matcher.is_error():
            raise _refusal(self._grammar, self._matcher.get_error())
        if not allowed.any():
            raise invalid(self._grammar.field, f"cannot be enforced: {_NO_MATCH}")
        return ~self._numbers.narrow(allowed, self._latest_bytes)


class _Verdict(NamedTuple):
    """The outcome of a trial compile."""

    error: str
    seconds: float = 0
    num_bytes: int = 0


class MatcherFactory:
    """Compiles grammars that have passed `GrammarChecker`, for one tokenizer."""

    def __init__(self, tokenizer: Tokenizer, end_token_ids: frozenset[int], num_token_ids: int) -> None:
        """Indexes the vocabulary now, since that holds the GIL and would stall streams."""
        end_ids = sorted(token_id for token_id in end_token_ids if 0 <= token_id < num_token_ids)
        vocabulary = llguidance.TokenizerWrapper(_Vocabulary(tokenizer, end_ids, num_token_ids))
        self._tokenizer = llguidance.LLTokenizer(vocabulary, eos_token=end_ids or None)
        self._numbers = NumberLimit(tokenizer.vocabulary.token_bytes[:num_token_ids])

    async def open(self, grammar: Grammar, *, is_quick: bool) -> Matcher:
        """Returns a matcher at a grammar's start."""
        pool = _quick if is_quick else _slow
        return await pool.run(partial(Matcher, self._tokenizer, grammar, self._numbers, current_tenant.get()))


class GrammarChecker:
    """Remembers which grammars are safe to compile and which are not, and bounds each tenant's matchers."""

    def __init__(self) -> None:
        self._verdicts: dict[bytes, _Verdict] = {}  # by digest, least recently used first
        self._trial_locks: WeakValueDictionary[bytes, asyncio.Lock] = WeakValueDictionary()
        self._matcher_bytes = TenantSemaphore(_MATCHER_BYTES_PER_TENANT)

    @asynccontextmanager
    async def admitting(self, grammar: Grammar) -> AsyncIterator[bool]:
        """Checks a grammar, waits until its tenant has room for a matcher, and yields whether it compiles quickly."""
        verdict = await self.check(grammar)
        if not (is_quick := verdict.seconds < _QUICK_COMPILE_SECONDS):
            await pace_bulk_work()
            host_time.charge(current_tenant.get(), verdict.seconds)
        is_large = verdict.num_bytes > _LARGE_MATCHER_BYTES
        async with self._matcher_bytes.hold(verdict.num_bytes) if is_large else nullcontext():
            yield is_quick

    async def check(self, grammar: Grammar) -> _Verdict:
        """Returns what a grammar takes to compile, or raises if it is invalid or too costly.

        The first time, it compiles the grammar in a subprocess to find out.
        """
        source, tenant = grammar.source(with_tokens=False).encode(), current_tenant.get()
        digest = hashlib.sha256(tenant.encode() + b"/" + source).digest()
        async with self._trial_locks.setdefault(digest, asyncio.Lock()):  # copies wait for the first one's verdict
            if not (verdict := self._verdicts.pop(digest, None)):
                outcome = await sandbox.run(trial.compile_grammar, source)
                verdict = _Verdict(**outcome) if outcome else _Verdict(trial.TOO_COMPLEX)
            self._verdicts[digest] = verdict
        if len(self._verdicts) > _REMEMBERED:
            del self._verdicts[next(iter(self._verdicts))]
        if verdict.error:
            raise _refusal(grammar, verdict.error)
        return verdict


async def in_lark(source: str, field: str) -> str:
    """Returns a grammar that is in Lark or in GBNF, in Lark."""
    if not _GBNF_RULE.search(source):
        return source
    outcome = await sandbox.run(trial.convert_gbnf, source.encode()) or {"error": trial.TOO_COMPLEX}
    if "error" in outcome:
        raise invalid(field, f"is not usable GBNF: {outcome['error']}")
    return str(outcome["lark"])


def _refusal(grammar: Grammar, error: str) -> RequestError:
    match = _ERROR.fullmatch(error.replace("<non-verbose/>", "").strip())
    assert match
    # A regex error repeats the pattern before it gives the cause.
    reason = " ".join(match[2].rpartition("\nerror: ")[2].split())
    if reason.startswith("NoExtension"):
        reason = _NO_MATCH
    return invalid(grammar.field_at(int(match[1] or 0)), f"cannot be enforced: {reason:.600}")


class _Vocabulary:
    """Adapts our tokenizer to llguidance. Control tokens are special to it, so that text never matches them."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, end_ids: list[int], num_token_ids: int) -> None:
        self._tokenizer = tokenizer
        self.eos_token_id = end_ids[0] if end_ids else None
        self.special_token_ids = sorted({*end_ids, *(i for i in tokenizer.control_ids.values() if i < num_token_ids)})
        self.tokens = tokenizer.vocabulary.token_bytes[:num_token_ids]
        for token_id in self.special_token_ids:
            self.tokens[token_id] = b"<%d>" % token_id
        self._byte_ids = {data[0]: token_id for token_id, data in enumerate(self.tokens) if len(data) == 1}

    def __call__(self, data: bytes) -> list[int]:
        """Tokenizes the start of a text that the grammar forces. The tokens must spell exactly that start.

        llguidance asks again at every token and uses only the first, so the whole text would take quadratic time.
        """
        text = data[: max(256, 2 * self._tokenizer.longest_token)].decode(errors="ignore")
        data, token_ids = text.encode(), self._tokenizer.encode_continuation(text)
        is_known = max(token_ids, default=0) < len(self.tokens)
        if is_known and b"".join(self.tokens[token_id] for token_id in token_ids) == data:
            return token_ids
        return [self._byte_ids[byte] for byte in data if byte in self._byte_ids]
