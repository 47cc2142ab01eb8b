"""POST /v1/completions, which continues plain text. With `echo` and `logprobs` it also scores the prompt."""

import asyncio
import re
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from warmturn_server.engine.sampling import Logprobs
from warmturn_server.errors import Reason, RequestError
from warmturn_server.frontend.http import fields
from warmturn_server.frontend.http.errors import bad_value, unsupported
from warmturn_server.frontend.http.exchange import Endpoint, Exchange
from warmturn_server.frontend.http.openai import choices, prompts
from warmturn_server.frontend.http.openai.choices import Choices, KeptAnswer
from warmturn_server.generation.chat_model import ChatModel
from warmturn_server.generation.events import Event, Finish, Token, discard
from warmturn_server.generation.scoring import Scores
from warmturn_server.generation.settings import Settings
from warmturn_server.generation.truncation import FittedPrompt
from warmturn_server.models.files import Json
from warmturn_server.runtime.batch import MAX_TOP_LOGPROBS
from warmturn_server.text.tokenizer import Tokenizer, TooManyTokensError
from warmturn_server.util.fair_pool import checkpoint
from warmturn_server.util.workers import off_loop, off_loop_if_large

_TOKENS_AT_ONCE = 128  # whose log-probabilities are encoded in one step
_LEAST_BYTES_PER_LOGPROB = 24  # as JSON, with its token
_SPACES = re.compile(rb"\s+")
_COLUMNS = "tokens", "token_logprobs", "top_logprobs", "text_offset"


class _Request(prompts.Completing, kw_only=True):
    prompt: str | list[Any]
    suffix: str = ""
    best_of: int | None = None
    max_tokens: Annotated[int, Meta(ge=-1)] = 16
    logprobs: Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)] | None = None
    echo: bool = False


@dataclass
class _Part:
    """Some of a choice: its echoed prompt, which is encoded once for all its choices, or generated tokens."""

    text: str = ""
    # For runs of tokens, the entries of each of `_COLUMNS` as JSON, with commas between but no brackets.
    runs: list[list[msgspec.Raw]] = field(default_factory=list)

    def __add__(self, other: "_Part") -> "_Part":
        return _Part(self.text + other.text, self.runs + other.runs)

    @property
    def size(self) -> int:
        return len(self.text) + sum(len(column) for run in self.runs for column in run)


class _ChoiceWriter:
    """Writes one choice, whole or in chunks."""

    def __init__(self, index: int, tokenizer: Tokenizer, has_logprobs: bool, echo: _Part, more: Json) -> None:
        self._more = more
        self._index, self._tokenizer, self._has_logprobs = index, tokenizer, has_logprobs
        self._offset = len(echo.text)
        self.unsent = echo

    async def write(self, token: Token, reason: str | None) -> msgspec.Raw:
        size = self.unsent.size // 64 + choices.logprobs_size(token.logprobs)  # copying is quick
        return await off_loop_if_large(size, self._write, token, reason)

    def _write(self, token: Token, reason: str | None) -> msgspec.Raw:
        runs = _encode_runs(self._tokenizer, token.ids, token.logprobs, self._offsets(token.ids))
        part, self.unsent = self.unsent + _Part(token.text, runs), _Part()
        columns = {name: [run[at] for run in part.runs] for at, name in enumerate(_COLUMNS)}
        shown = columns if self._has_logprobs else None
        choice = {"index": self._index, "text": part.text, "logprobs": shown, "finish_reason": reason}
        return msgspec.Raw(msgspec.json.encode(choice | self._more))

    def _offsets(self, ids: Sequence[int]) -> Iterator[int]:
        for token_id in ids:
            offset = self._offset
            self._offset += _num_characters(self._tokenizer.vocabulary.token_bytes[token_id])
            yield offset


async def create(http: Exchange) -> None:
    """Continues each prompt `n` times."""
    request, given, settings = await http.read(partial(_read, http))
    generator, tokenizer = http.generator, http.generator.model.tokenizer
    await generator.check(settings, raw=True)
    runner = Choices(http, "cmpl", "text_completion", request.cache_group())
    kept, num_top = KeptAnswer(http), request.logprobs
    all_ids = [await _prompt_ids(http, request, own) for own in given]
    if request.truncate_prompt_tokens:  # an echo shows what was kept
        given = list(map(list, all_ids))
    if request.stream:
        http.keep_alive()
    if request.echo and num_top is not None:
        num_kept = sum(map(len, all_ids)) * (1 if request.stream else request.n)
        kept.check(num_kept * (1 + num_top) * _LEAST_BYTES_PER_LOGPROB)

    async def echo_of(index: int) -> _Part:
        """Returns a prompt as the start of its choices. Its first token has no log-probability."""
        own, ids = given[index], all_ids[index]
        echo = _Part(own if isinstance(own, str) else await off_loop(len(ids), tokenizer.decode, ids))
        kept.add(len(echo.text))
        if num_top is None:
            return echo
        spell = tokenizer.spell if isinstance(own, str) else tokenizer.vocabulary.token_bytes.__getitem__
        offsets = _offsets_in(echo.text, map(spell, ids))
        echo.runs = _encode_runs(tokenizer, ids[:1], [None], offsets)

        async def keep(scores: Scores) -> None:
            work = choices.logprobs_size(scores.logprobs)
            runs = await off_loop_if_large(work, _encode_runs, tokenizer, scores.token_ids, scores.logprobs, offsets)
            kept.add(_Part("", runs).size)
            echo.runs += runs

        if len(ids) > 1:
            # With the first token as its context the cache stays, and the choices go on from it.
            await http.backend.scorer(http.generator, http.tenant).score(
                ("", ids[1:]), ("", ids[:1]), runner.cache(), False, keep, num_top
            )
        return echo

    async def choice(index: int) -> tuple[Finish | None, msgspec.Raw]:
        writer = _ChoiceWriter(
            index, tokenizer, num_top is not None, echoes[index // request.n], scored[index // request.n]
        )

        async def send_chunk(token: Token, reason: str | None) -> None:
            async with sending:  # each choice's first chunk is a copy of its echo, so only one is made at a time
                await http.send_events({**runner.head, "choices": [await writer.write(token, reason)]})

        async def send(event: Event) -> None:
            assert isinstance(event, Token)  # plain text has no calls or reasoning
            if writer.unsent.text or event.text or event.logprobs:
                await send_chunk(event, None)

        finish, rest = None, Token("", ())
        if request.max_tokens:
            arguments = (
                FittedPrompt(list(all_ids[index // request.n])),
                choices.for_choice(settings, index % request.n),
                (),
            )
            answer = await generator.stream(
                runner.cache(), *arguments, send if request.stream else discard, continues_text=True
            )
            finish = answer.finish
            if not request.stream:
                rest = Token(answer.message.text, answer.ids, answer.logprobs)
        reason = "stop" if finish and finish.reason not in choices.CUT_SHORT else "length"
        if not request.stream:
            return finish, await writer.write(rest, reason)
        await send_chunk(rest, reason)
        return finish, msgspec.Raw()

    async def scores_of(index: int) -> Json:
        if request.prompt_logprobs is None:
            return {}
        return {"prompt_logprobs": await prompts.prompt_logprobs(http, runner, all_ids[index], request.prompt_logprobs)}

    scored = [await scores_of(index) for index in range(len(all_ids))]
    echoes = await runner.map(len(all_ids), echo_of) if request.echo else [_Part()] * len(all_ids)
    if request.stream:  # a chunk and its event, counted while the call can still be refused
        http.hold(2 * max(echo.size for echo in echoes))
    sending = asyncio.Lock()
    finishes, encoded = zip(*await runner.run(len(all_ids) * request.n, choice), strict=True)
    by_prompt = (list(filter(None, finishes[at : at + request.n])) for at in range(0, len(finishes), request.n))
    usage = choices.usage_of(sum(map(len, all_ids)), by_prompt)
    if request.stream:
        await runner.end_stream(request.stream_options, usage)
    else:
        await runner.send(encoded, usage)


async def _prompt_ids(http: Exchange, request: _Request, prompt: str | list[int]) -> Sequence[int]:
    """Returns a prompt's validated tokens, as an array, since a list takes ten times the memory.

    The caller writes all of a prompt that has no suffix, so there a control token's spelling is that token.
    """
    generator, tokenizer = http.generator, http.generator.model.tokenizer
    start, pieces = tokenizer.start_ids * (request.add_special_tokens is not False), [""]
    if not isinstance(prompt, str):
        start = prompt
    elif request.suffix:
        pieces = prompts.infill_pieces(tokenizer, prompt, request.suffix)[0]
    else:
        pieces = await off_loop_if_large(len(prompt), tokenizer.split_marked_up, prompt)
        has_start = not pieces[0] and [tokenizer.control_ids[own] for own in pieces[1:2]] == start
        start = start if prompt and not has_start else []
    if request.truncate_prompt_tokens:
        return array("i", await request.cut(http, start, generator.encode(pieces), request.max_tokens))
    # Without a reply, a prompt may fill the context.
    work = sum(map(len, pieces)) + len(start)
    return await off_loop(work, _whole_prompt, generator.model, start, pieces, bool(request.max_tokens))


def _whole_prompt(model: ChatModel, start: list[int], pieces: list[str], needs_reply: bool) -> Sequence[int]:
    maximum = model.context_length - needs_reply
    try:
        if (least := sum(map(len, pieces)) // model.tokenizer.longest_token) > maximum:
            raise TooManyTokensError(least)
        ids = start + model.token_cache.encode(pieces, maximum)
    except TooManyTokensError as error:
        message = f"prompt has at least {error.count} tokens; the model's context allows {maximum}: shorten it"
        raise RequestError(Reason.CONTEXT_EXCEEDED, message, actual=error.count, maximum=maximum) from None
    return array("i", model.input_ids("", ids, needs_reply=needs_reply))


def _offsets_in(text: str, pieces: Iterable[bytes]) -> Iterator[int]:
    """Yields the character of `text` at which each token starts, given the tokens' bytes.

    A tokenizer may add a start token or a space that the text lacks, and drop the spaces around a control token.
    """
    data, position, offset = text.encode(), 0, 0
    for index, piece in enumerate(pieces):
        if not data.startswith(piece, position):
            found = _SPACES.match(data, position)
            after_spaces = found.end() if found else position
            if data.startswith(piece, after_spaces):
                position, offset = after_spaces, offset + after_spaces - position
            elif data.startswith(unspaced := piece.removeprefix(b" "), position):
                piece = unspaced
            elif not index:
                piece = b""
        yield offset
        offset += _num_characters(data[position : position + len(piece)])
        position += len(piece)


def _num_characters(data: bytes) -> int:
    """Counts the bytes that start a character, since a token may end inside one."""
    return sum(byte & 0xC0 != 0x80 for byte in data)


def _encode_runs(
    tokenizer: Tokenizer, ids: Sequence[int], logprobs: Sequence[Logprobs | None], offsets: Iterator[int]
) -> list[list[msgspec.Raw]]:
    """Returns the `runs` of a `_Part`, and takes an offset for each token that has a log-probability."""

    def spell(token_id: int) -> str:
        return tokenizer.spell(token_id).decode(errors="backslashreplace")

    def top(token_id: int, step: Logprobs) -> dict[str, float]:
        """The chosen token is always among them, as in OpenAI's."""
        shown: dict[str, float] = {}
        for other, logprob in (*step.top, (token_id, step.chosen)):
            shown.setdefault(spell(other), choices.finite(logprob))
        return shown

    runs = []
    for start in range(0, len(logprobs), _TOKENS_AT_ONCE):
        checkpoint()
        own = slice(start, start + _TOKENS_AT_ONCE)
        steps = list(zip(ids[own], logprobs[own], strict=True))
        columns = (
            [spell(token_id) for token_id, _ in steps],
            [step and choices.finite(step.chosen) for _, step in steps],
            [step and top(token_id, step) for token_id, step in steps],
            [next(offsets) for _ in steps],
        )
        runs.append([msgspec.Raw(msgspec.json.encode(column)[1:-1]) for column in columns])
    return runs


def _read(http: Exchange, body: Json) -> tuple[_Request, Sequence[str | list[int]], Settings]:
    request = http.fields.read(body, _Request)
    request.check()
    starts_at_gap = request.suffix and request.prompt == ""
    given = [""] if starts_at_gap else fields.read_texts(request.prompt, "prompt", choices.MAX_CHOICES)
    if len(given) * request.n > choices.MAX_CHOICES:
        raise bad_value("n", f"times the number of prompts may be at most {choices.MAX_CHOICES}")
    if request.best_of not in (None, request.n):
        raise unsupported("best_of", request.best_of)
    if request.n_predict is not None:
        request.max_tokens = request.n_predict
    if request.suffix:
        request.stop_token_ids += prompts.infill_pieces(http.generator.model.tokenizer, "", "")[1]
        if request.echo or request.truncate_prompt_tokens or len(given) > 1 or not isinstance(given[0], str):
            raise bad_value("suffix", "needs one prompt, as text, and neither echo nor truncate_prompt_tokens")
    output_format, request.prompt = ("response_format", request.response_format), ""  # which may take megabytes
    return request, given, request.settings(http, request.max_tokens or None, request.logprobs, output_format)


_FIELD_NAMES = {"text": "prompt", "token_ids": "prompt"}
ENDPOINTS = [Endpoint("POST", "/v1/completions", "CreateCompletion", create, field_names=_FIELD_NAMES)]
