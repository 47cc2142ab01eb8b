"""Compiles grammars into matchers that give a token mask for each step. Compiling never runs on the engine thread."""

import asyncio
import hashlib
import json
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from subprocess import PIPE

import llguidance
import numpy as np
from numpy.typing import NDArray

from warmturn_server.errors import RequestError, invalid
from warmturn_server.text.grammar import trial
from warmturn_server.text.grammar.lark import Grammar
from warmturn_server.text.tokenizer import Tokenizer

_AT_ONCE = 2
_REMEMBERED = 4096
_NO_MATCH = "nothing that the model can write matches it"
_ERROR = re.compile(r"(?:at (\d+)\(\d+\): )?(?:failed to compile JSON schema: )?(.*?)(?:\n +\d+ \| .*)?", re.DOTALL)


class Matcher:
    """Follows one reply through its grammar."""

    def __init__(self, tokenizer: llguidance.LLTokenizer, grammar: Grammar, num_token_ids: int) -> None:
        self._grammar = grammar
        self._num_token_ids = num_token_ids
        self._matcher = llguidance.LLMatcher(tokenizer, grammar.source(), log_level=0, limits=trial.QUIET)
        self.forbidden()  # the first mask is the slow one

    @property
    def is_finished(self) -> bool:
        """Whether the grammar allows nothing more."""
        return self._matcher.is_stopped()

    def forbidden(self) -> NDArray[np.bool_]:
        """Returns a mask of the tokens that may not come next."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        allowed = np.unpackbits(bits, count=self._num_token_ids, bitorder="little").view(np.bool_)
        if self._matcher.is_error():
            raise _refusal(self._grammar, self._matcher.get_error())
        if not allowed.any():
            raise invalid(self._grammar.field, f"cannot be enforced: {_NO_MATCH}")
        return ~allowed

    def advance(self, token_id: int) -> None:
        """Moves past a token."""
        if not self._matcher.consume_token(token_id):
            raise _refusal(self._grammar, self._matcher.get_error())


class GrammarCompiler:
    """Compiles grammars for one tokenizer, and remembers those that are safe to compile."""

    def __init__(self, tokenizer: Tokenizer, end_token_ids: frozenset[int], num_token_ids: int) -> None:
        """Indexes the vocabulary now, since that holds the GIL and would stall streams."""
        end_ids = sorted(token_id for token_id in end_token_ids if 0 <= token_id < num_token_ids)
        vocabulary = llguidance.TokenizerWrapper(_Vocabulary(tokenizer, end_ids, num_token_ids))
        self._tokenizer = llguidance.LLTokenizer(vocabulary, eos_token=end_ids or None)
        self._num_token_ids = num_token_ids
        self._threads = ThreadPoolExecutor(_AT_ONCE, "grammar")
        self._trials = asyncio.Semaphore(_AT_ONCE)
        self._passed: dict[bytes, None] = {}  # digests, least recently used first

    async def compile(self, grammar: Grammar) -> Matcher:
        """Checks a grammar, and returns a matcher at its start."""
        await self.check(grammar)
        arguments = self._tokenizer, grammar, self._num_token_ids
        return await asyncio.get_running_loop().run_in_executor(self._threads, Matcher, *arguments)

    async def check(self, grammar: Grammar) -> None:
        """Raises if a grammar is invalid or too costly, by compiling it in a subprocess the first time."""
        source = grammar.source(with_tokens=False).encode()
        digest = hashlib.sha256(source).digest()
        if digest not in self._passed:
            async with self._trials:
                if digest not in self._passed:
                    await _compile_in_subprocess(grammar, source)
        self._passed[digest] = self._passed.pop(digest, None)
        if len(self._passed) > _REMEMBERED:
            del self._passed[next(iter(self._passed))]


async def _compile_in_subprocess(grammar: Grammar, source: bytes) -> None:
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-P", trial.__file__, stdin=PIPE, stdout=PIPE, stderr=PIPE, start_new_session=True
    )
    try:
        output, complaint = await process.communicate(source)
    finally:
        with suppress(ProcessLookupError):
            process.kill()
    if process.returncode and process.returncode < 0:
        limits = f"its references go too deep, or it needs over {trial.CPU_SECONDS} seconds to compile"
        raise invalid(grammar.field, f"cannot be enforced: it is too complex: {limits}")
    if not output:
        raise RuntimeError(f"the grammar compiler failed: {complaint.decode(errors='replace')[-1000:]}")
    if error := json.loads(output)["error"]:
        raise _refusal(grammar, error)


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
        """Tokenizes text that the grammar forces. The tokens must spell exactly that text."""
        token_ids = self._tokenizer.encode_continuation(data.decode())
        is_known = max(token_ids, default=0) < len(self.tokens)
        if is_known and b"".join(self.tokens[token_id] for token_id in token_ids) == data:
            return token_ids
        return [self._byte_ids[byte] for byte in data if byte in self._byte_ids]
