"""Leaves a reply's text free, and holds each tool call to a grammar from the moment that it begins."""

from collections.abc import Sequence
from concurrent.futures import Future

from warmturn_server.text.detokenizer import Detokenizer
from warmturn_server.text.grammar.compiler import Mask, Matcher
from warmturn_server.text.messages import ToolCall
from warmturn_server.text.reply import ReplyParser
from warmturn_server.text.tokenizer import Tokenizer


class CallConstraint:
    """The sampler's constraint under `tool_choice` auto: what other servers call a lazy grammar.

    It reads the reply with a parser of its own, since it takes each token as it is sampled, before the reply does.
    """

    is_finished = False  # only the model ends the reply

    def __init__(self, matcher: Matcher, parser: ReplyParser, tokenizer: Tokenizer) -> None:
        """`matcher` has the grammar of a call, from its opening on."""
        assert parser.format is not None
        self._matcher, self._format, self._names = matcher, parser.format, parser.schemas.keys()
        self._parser, self._tokenizer = parser, tokenizer
        self._detokenizer = Detokenizer(tokenizer, parser=parser)
        self.is_active = False
        self.held_calls: set[ToolCall] = set()  # those that the grammar held from start to end

    def forbidden(self) -> Future[Mask]:
        """Returns the future mask of the tokens that may not come next in a call."""
        return self._matcher.forbidden()

    def forbidden_after(self, draft: Sequence[int]) -> Future[list[Mask]]:
        """Returns the masks that follow each draft token, if the call goes on."""
        return self._matcher.forbidden_after(draft)

    def forced(self, timeout: float) -> Sequence[int]:
        """Returns the tokens that a call must go on with."""
        return self._matcher.forced(timeout)

    def advance(self, token_id: int) -> None:
        """Moves past a token, which may begin or end a call."""
        parts = self._detokenizer.push(token_id)
        if self.is_active:
            self._matcher.advance(token_id)
        elif (start := self._format.usual_spelling(self._parser.open_call, self._names)) is None:
            return
        elif not self._matcher.restart(self._token_ids(start)):
            # The token that opened the call went on with something that is off the grammar.
            self._detokenizer.flush()
            return
        self.is_active = True
        if self._matcher.is_complete:
            calls = {part for part in (*parts, *self._detokenizer.flush()) if isinstance(part, ToolCall)}
            self.held_calls |= calls
            # Without a closing tag, text after a call would make it text too. So only more calls or the end may follow.
            self.is_active = bool(calls) and not self._format.closing

    def _token_ids(self, text: str) -> list[int]:
        tokenizer, token_ids = self._tokenizer, []
        for index, piece in enumerate(tokenizer.split_marked_up(text)):
            token_ids += [tokenizer.control_ids[piece]] if index % 2 else tokenizer.encode_continuation(piece)
        return token_ids
