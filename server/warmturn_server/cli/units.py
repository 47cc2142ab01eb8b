"""Reads the sizes and durations of the command line."""

import re

import typer

LONGEST_SECONDS = 100 * 365 * 86400

_SIZE = re.compile(r"(\d{1,20}(?:\.\d+)?) *(?:([kmgt])(i?))?b?", re.IGNORECASE)
_DURATION_PART = r"(\d{1,12}(?:\.\d+)?) *(ms|s|m|h|d|) *"
_SECONDS = {"ms": 0.001, "": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}


def parse_size(text: str | int) -> int:
    """Reads 2GiB, 2Gi, 500MB, 1.5g or a count of bytes. Units with an i are powers of 1,024."""
    match = _SIZE.fullmatch(str(text).strip())
    if not match:
        raise typer.BadParameter(f"{text!r} is not a size such as 512MiB or 2GiB")
    power = " kmgt".index(match[2].lower()) if match[2] else 0
    return int(float(match[1]) * (1024 if match[3] else 1000) ** power)


def parse_message_size(text: str | int) -> int:
    if not 1024 <= (size := parse_size(text)) < 1 << 31:
        raise typer.BadParameter("must be at least 1KiB and under 2GiB")
    return size


def parse_duration(text: str | float) -> float:
    """Reads 500ms, 10s, 1h30m, 30d or a count of seconds."""
    text = str(text).strip().lower()
    parts = re.findall(_DURATION_PART, text)
    if not parts or re.sub(_DURATION_PART, "", text) or (len(parts) > 1 and not all(unit for _, unit in parts)):
        raise typer.BadParameter(f"{text!r} is not a duration such as 10s, 1h30m or 30d")
    if (seconds := sum(float(count) * _SECONDS[unit] for count, unit in parts)) > LONGEST_SECONDS:
        raise typer.BadParameter("must be at most 100 years")
    return seconds


def parse_wait(text: str | float) -> float:
    if (seconds := parse_duration(text)) < 0.5:
        raise typer.BadParameter("must be at least 500ms")
    return seconds
