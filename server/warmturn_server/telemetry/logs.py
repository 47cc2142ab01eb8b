"""The log's two formats, and its line for each call."""

import json
import logging
import time
from datetime import UTC, datetime
from enum import StrEnum

from warmturn_server.telemetry.call import Call, current_call
from warmturn_server.util import progress

log = logging.getLogger(__name__)

_calls = logging.getLogger("warmturn_server.calls")
_REFUSALS_AT_ONCE, _REFUSALS_PER_SECOND = 100, 1


class LogFormat(StrEnum):
    """The values of `--log-format`."""

    TEXT = "text"
    JSON = "json"


class JsonFormatter(logging.Formatter):
    """Writes a record as one line of JSON, with the ids of the current call."""

    is_structured = True  # for `__main__`, which must work without this module's imports

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
        }
        if call := current_call.get():
            about = {name: getattr(call, name) for name in ("request_id", "method", "tenant", "session_id")}
            entry |= {name: value for name, value in about.items() if value}
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry | getattr(record, "fields", {}))


def start_logging(log_format: LogFormat) -> None:
    """Sends the log to standard error in this format."""
    is_json, handler = log_format is LogFormat.JSON, logging.StreamHandler()
    text = logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%dT%H:%M:%S")
    handler.setFormatter(JsonFormatter() if is_json else text)
    logging.basicConfig(handlers=[handler], force=True)
    logging.captureWarnings(is_json)
    logging.getLogger("warmturn_server").setLevel(logging.INFO)
    _calls.setLevel(logging.INFO if is_json else logging.WARNING)
    progress.shows_bars = not is_json


def log_call(call: Call) -> None:
    """Logs a call in JSON, and a refusal in text. It leaves out the error's message, which may quote the request."""
    if _calls.isEnabledFor(logging.INFO):
        seconds = round(time.monotonic() - call.started_at, 4)
        causes = {name: value for name, value in (("reason", call.reason), ("field", call.refused_field)) if value}
        _calls.info("call ended", extra={"fields": {"code": call.code, "seconds": seconds, **causes, **call.figures()}})
    elif call.reason and call.code != "INTERNAL":  # which has its own line
        _refusals.log(call)


class _RefusalLog:
    """Logs refusals at a bounded rate, with a token bucket. The next line counts those that were left out."""

    def __init__(self) -> None:
        self._allowance, self._counted_at, self._num_skipped = float(_REFUSALS_AT_ONCE), time.monotonic(), 0

    def log(self, call: Call) -> None:
        then, self._counted_at = self._counted_at, time.monotonic()
        self._allowance = min(_REFUSALS_AT_ONCE, self._allowance + (self._counted_at - then) * _REFUSALS_PER_SECOND)
        if self._allowance < 1:
            self._num_skipped += 1
            return
        who = f" of tenant {call.tenant}" * bool(call.tenant)
        where = f" in {call.refused_field}" * bool(call.refused_field)
        skipped = f"; {self._num_skipped} earlier refusals were not logged" * bool(self._num_skipped)
        log.info("refused %s%s: %s%s (request %s)%s", call.method, who, call.reason, where, call.request_id, skipped)
        self._allowance, self._num_skipped = self._allowance - 1, 0


_refusals = _RefusalLog()
