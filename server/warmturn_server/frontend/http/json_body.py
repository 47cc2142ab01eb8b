"""Decodes a request's JSON in bounded steps.

A decoder holds the GIL until it is done, and a few bytes of JSON can make a large object. So a body's nesting and its
values are counted first, and a large body is decoded a slice at a time.
"""

import re
import time
from typing import Any

import msgspec
import numpy as np

from warmturn_server.frontend.http.errors import HttpError
from warmturn_server.generation.limits import Limits
from warmturn_server.models.files import Json
from warmturn_server.text import json_text
from warmturn_server.util.fair_pool import checkpoint

MAX_DEPTH = 2 * json_text.MAX_DEPTH  # so that a field that is too deep is usually refused by its name
_SLICE_BYTES, _SCAN_BYTES = 16 << 10, 64 << 10
_MEMORY_PER_VALUE, _MEMORY_PER_CONTAINER = 40, 120  # roughly, in bytes
_NOT_SPACE = re.compile(rb"[^ \t\r\n]")
_CLOSERS = {b"[": b"]", b"{": b"}"}


class JsonBody:
    """A body whose nesting and numbers of values are within the limits."""

    def __init__(self, data: bytes | bytearray, limits: Limits) -> None:
        """Counts what the body holds, and raises if that is too much. Nothing is decoded yet."""
        self._data, self._limits = data, limits
        self._num_values = self._num_containers = 0
        # Where the commas and colons outside strings are, and how deep.
        self._separators = self._depths = np.empty(0, np.int32)
        if len(data) > _SLICE_BYTES or data.count(b"[") + data.count(b"{") > MAX_DEPTH:
            self._scan()

    @property
    def memory(self) -> int:
        """Estimates the bytes that its decoded values take, besides their text."""
        return _MEMORY_PER_VALUE * self._num_values + _MEMORY_PER_CONTAINER * self._num_containers

    def decode(self) -> Json:
        """Returns the body's object. An empty body is an empty object."""
        try:
            if len(self._data) <= _SLICE_BYTES:
                return msgspec.json.decode(self._data or b"{}", type=dict)
            msgspec.json.decode(self._data, type=msgspec.Raw)  # checks the syntax, which the slicing relies on
            if isinstance(value := self._value(0, len(self._data), 1), dict):
                return value
            raise _invalid("it is another kind of value")
        except (msgspec.DecodeError, UnicodeError) as error:
            raise _invalid(str(error)) from None

    def _scan(self) -> None:
        separators, depths, start, depth, is_in_string = [], [], 0, 0, False
        while start < len(self._data):
            text = self._data[start : start + _SCAN_BYTES].replace(b"\\\\", b"__").replace(b'\\"', b"__")
            codes = np.frombuffer(text, np.uint8)
            in_string = np.logical_xor.accumulate(codes == ord('"')) ^ is_in_string
            codes = np.where(in_string, 0, codes)
            opens, closes = ((codes == one) | (codes == other) for one, other in (b"[{", b"]}"))
            levels = depth + np.cumsum(opens.view(np.int8) - closes.view(np.int8), dtype=np.int32)
            found = np.flatnonzero((codes == ord(",")) | (codes == ord(":")))
            self._num_containers += int(np.count_nonzero(opens))
            self._num_values += len(found)
            if levels.max() > MAX_DEPTH:
                raise _invalid(f"it is nested more than {MAX_DEPTH} deep")
            _check_count(self._num_containers, "arrays and objects", self._limits.max_json_containers)
            _check_count(self._num_values, "keys and values", self._limits.max_json_values)
            separators.append((start + found).astype(np.int32))
            depths.append(levels[found].astype(np.uint8))
            depth, is_in_string = int(levels[-1]), bool(in_string[-1])
            start += len(text) + text.endswith(b"\\")  # past the character that it escapes
            checkpoint()
        self._separators, self._depths = np.concatenate(separators), np.concatenate(depths)

    def _value(self, start: int, end: int, depth: int) -> Any:
        """Decodes the value between two positions. An array's or object's own separators are at `depth`."""
        data, first = self._data, _NOT_SPACE.search(self._data, start)
        assert first is not None
        opener = bytes(first[0])
        if end - start <= _SLICE_BYTES or not (closer := _CLOSERS.get(opener)):
            return msgspec.json.decode(memoryview(data)[start:end])
        inside = slice(*self._separators.searchsorted(np.array([start, end], np.int32)))
        own = self._separators[inside][self._depths[inside] == depth]
        is_object = opener == b"{"
        colons, commas = (own[::2], own[1::2]) if is_object else (own[:0], own)
        _check_count(len(colons), "keys in one object", self._limits.max_json_containers)
        # Member `i` lies between `edges[i]` and `edges[i + 1]`.
        edges = np.concatenate([[first.start()], commas, [data.rindex(closer, start, end)]])
        result: Any = {} if is_object else []
        add, index = result.update if is_object else result.extend, 0
        if (member := _NOT_SPACE.search(data, first.end())) and member.start() == edges[-1]:
            return result
        while index < len(edges) - 1:
            following = max(index + 1, int(edges.searchsorted(edges[index] + _SLICE_BYTES, "right")) - 1)
            left, right = int(edges[index]) + 1, int(edges[following])
            if right - left <= _SLICE_BYTES:
                add(msgspec.json.decode(opener + data[left:right] + closer))
            elif is_object:
                colon = int(colons[index])
                result[msgspec.json.decode(data[left:colon])] = self._value(colon + 1, right, depth + 1)
            else:
                result.append(self._value(left, right, depth + 1))
            index = following
            checkpoint()
            time.sleep(0)  # hands the GIL to a thread that waits for it
        return result


def _check_count(count: int, what: str, maximum: int) -> None:
    if count > maximum:
        message = f"the body has more than {maximum} {what}, which is the limit (--max-message-size raises it)"
        raise HttpError(413, "request_too_large", message)


def _invalid(problem: str) -> HttpError:
    return HttpError(400, "invalid_json", f"the body is not a usable JSON object: {problem}")
