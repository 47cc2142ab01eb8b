"""POST /v1/completions, which continues plain text. With `echo` and `logprobs` it also scores the prompt."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from warmturn_server.engine.sampling import Logprobs
from warmturn_server.frontend.http import choices, fields
from warmturn_server.frontend.http.choices import Choices, NumChoices, StreamOptions
from warmturn_server.frontend.http.errors import bad_value, unsupported
from warmturn_server.frontend.http.exchange import Endpoint, Exchange
from warmturn_server.generation.events import Event, Finish, Token, discard
from warmturn_server.generation.limits import MAX_TOP_LOGPROBS
from warmturn_server.generation.scoring import Scores
from warmturn_server.generation.truncation import Prompt
from warmturn_server.models.files import Json
from warmturn_server.text.tokenizer import Tokenizer
from warmturn_server.util.workers import off_loop, off_loop_if_large


class _Request(fields.Sampling, kw_only=True):
    model: str
    prompt: str | list[Any]
    n: NumChoices = 1
    best_of: int | None = None
    max_tokens: Annotated[int, Meta(ge=0)] = 16
    logprobs: Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)] | None = None
    echo: bool = False
    stream_options: StreamOptions | None = None


@dataclass
class _Echo:
    """A prompt as the start of its choices. Its first token has no log-probability."""

    text: str = ""
    ids: Sequence[int] = ()
    logprobs: list[Logprobs | None] = field(default_factory=list)


class _ChoiceWriter:
    """Writes one choice, whole or in chunks."""

    def __init__(self, index: int, tokenizer: Tokenizer, has_logprobs: bool) -> None:
        self._index, self._tokenizer, self._has_logprobs = index, tokenizer, has_logprobs
        self._offset = 0

    def write(
        self, text: str, ids: Sequence[int], logprobs: Sequence[Logprobs | None], reason: str | None
    ) -> msgspec.Raw:
        shown = self._logprobs(ids, logprobs) if self._has_logprobs else None
        choice = {"index": self._index, "text": text, "logprobs": shown, "finish_reason": reason}
        return msgspec.Raw(msgspec.json.encode(choice))

    def _logprobs(self, ids: Sequence[int], logprobs: Sequence[Logprobs | None]) -> Json:
        offsets = []
        for token_id in ids:
            offsets.append(self._offset)
            # Counts the bytes that start a character, since a token may end inside one.
            self._offset += sum(byte & 0xC0 != 0x80 for byte in self._tokenizer.vocabulary.token_bytes[token_id])
        return {
            "tokens": list(map(self._spell, ids)),
            "token_logprobs": [step and choices.finite(step.chosen) for step in logprobs],
            "top_logprobs": [step and self._top(token_id, step) for token_id, step in zip(ids, logprobs, strict=True)],
            "text_offset": offsets,
        }

    def _top(self, token_id: int, step: Logprobs) -> dict[str, float]:
        """The chosen token is always among them, as in OpenAI's."""
        top: dict[str, float] = {}
        for other, logprob in (*step.top, (token_id, step.chosen)):
            top.setdefault(self._spell(other), choices.finite(logprob))
        return top

    def _spell(self, token_id: int) -> str:
        return self._tokenizer.spell(token_id).decode(errors="backslashreplace")


async def create(http: Exchange) -> None:
    """Continues each prompt `n` times."""
    generator, tokenizer = http.backend.generator, http.backend.model.chat.tokenizer
    request, given = await http.read(_read)
    settings = request.settings(generator.limits, request.max_tokens or None, request.logprobs)
    prompts = []
    for own in given:
        text, ids = (own, []) if isinstance(own, str) else ("", own)
        if request.max_tokens:
            prompts.append(await generator.text_prompt(text, ids, settings))
        else:  # so it may fill the context
            prompts.append(Prompt(await off_loop(len(own), generator.model.input_ids, text, ids)))
    runner, num_top = Choices(http, "cmpl", "text_completion"), request.logprobs

    async def echo_of(index: int) -> _Echo:
        text, ids = given[index], prompts[index].token_ids
        echo = _Echo(text if isinstance(text, str) else await off_loop(len(ids), tokenizer.decode, ids))
        if num_top is not None:
            echo.ids, echo.logprobs = ids, [None]

        async def keep(scores: Scores) -> None:
            echo.logprobs += scores.logprobs

        if num_top is not None and len(ids) > 1:
            # With the first token as its context the cache stays, and the choices go on from it.
            await http.backend.scorer(http.tenant).score(
                ("", ids[1:]), ("", ids[:1]), runner.cache(), False, keep, num_top
            )
        return echo

    async def choice(index: int) -> tuple[Finish | None, msgspec.Raw]:
        writer, echo = _ChoiceWriter(index, tokenizer, num_top is not None), echoes[index // request.n]

        async def send(event: Event) -> None:
            nonlocal echo
            assert isinstance(event, Token)  # plain text has no calls or reasoning
            if echo.text or event.text or event.logprobs:
                chunk, echo = await _after_echo(writer, echo, event, None), _Echo()
                await http.send_events({**runner.head, "choices": [chunk]})

        finish, rest = None, Token("", ())
        if request.max_tokens:
            arguments = prompts[index // request.n], choices.for_choice(settings, index % request.n), ()
            answer = await generator.stream(
                runner.cache(), *arguments, send if request.stream else discard, continues_text=True
            )
            finish, rest = (
                answer.finish,
                rest if request.stream else Token(answer.message.text, answer.ids, answer.logprobs),
            )
        last = await _after_echo(
            writer, echo, rest, "stop" if finish and finish.reason not in choices.CUT_SHORT else "length"
        )
        if request.stream:
            await http.send_events({**runner.head, "choices": [last]})
        return finish, last

    echoes = await runner.run(len(prompts), echo_of) if request.echo else [_Echo()] * len(prompts)
    finishes, encoded = zip(*await runner.run(len(prompts) * request.n, choice), strict=True)
    by_prompt = (list(filter(None, finishes[at : at + request.n])) for at in range(0, len(finishes), request.n))
    usage = choices.usage_of(sum(len(prompt.token_ids) for prompt in prompts), by_prompt)
    if request.stream:
        await runner.end_stream(request.stream_options, usage)
    else:
        await http.send_json({**runner.head, "choices": encoded, "usage": usage})


async def _after_echo(writer: _ChoiceWriter, echo: _Echo, token: Token, reason: str | None) -> msgspec.Raw:
    ids, logprobs = [*echo.ids, *token.ids], [*echo.logprobs, *token.logprobs]
    return await off_loop_if_large(256 * len(logprobs), writer.write, echo.text + token.text, ids, logprobs, reason)


def _read(body: Json) -> tuple[_Request, Sequence[str | list[int]]]:
    request = fields.read_body(body, _Request)
    prompts = fields.read_texts(request.prompt, "prompt", choices.MAX_CHOICES)
    if len(prompts) * request.n > choices.MAX_CHOICES:
        raise bad_value("n", f"times the number of prompts may be at most {choices.MAX_CHOICES}")
    if request.best_of not in (None, request.n):
        raise unsupported("best_of", request.best_of)
    return request, prompts


_FIELD_NAMES = {"text": "prompt", "token_ids": "prompt"}
ENDPOINTS = [Endpoint("POST", "/v1/completions", "CreateCompletion", create, field_names=_FIELD_NAMES)]
