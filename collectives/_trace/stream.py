"""Reads a JSON document one value at a time, since `json.load` needs six times its size."""

import codecs
import json
import re
from collections.abc import Iterator
from typing import Any, BinaryIO

_BYTES_A_READ = 1 << 20
_LONGEST_VALUE = 1 << 26
_CONTEXT = 200
_SPACE = re.compile(r"[ \t\n\r]*")


class TooLargeError(Exception):
    """The file has more bytes than the limit."""


class BrokenJsonError(Exception):
    """The text is not JSON."""

    def __init__(self, problem: str, line: int, column: int, ending: str | None) -> None:
        self.problem, self.line, self.column = problem, line, column
        self.ending = ending
        """The end of the text, if the problem lies on its last line."""


class JsonStream:
    """Holds a window of the text, and lets the standard decoder parse each value in it."""

    def __init__(self, file: BinaryIO, most_bytes: int) -> None:
        self._file, self._bytes_left = file, most_bytes
        first = self._read(_BYTES_A_READ)
        self._decoder = codecs.getincrementaldecoder(json.detect_encoding(first))("surrogatepass")
        self._parse = json.JSONDecoder().raw_decode
        self._text = self._decoder.decode(first)
        self._position = self._lines_dropped = self._columns_dropped = 0
        self.opening = self._text.strip()[:_CONTEXT]

    def peek(self) -> str:
        """The next character that is not a space, or "" at the end."""
        while True:
            spaces = _SPACE.match(self._text, self._position)
            assert spaces is not None
            self._position = spaces.end()
            if self._position < len(self._text) or not self._extend():
                return self._text[self._position : self._position + 1]

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = self._parse(self._text, self._position)
            except json.JSONDecodeError as error:
                offset = error.pos - self._position
                if len(self._text) - self._position > _LONGEST_VALUE or not self._extend():
                    raise self._broken(error.msg, offset) from None
                continue
            length = end - self._position
            # A number that the window cuts short would still parse.
            if len(self._text) - end > _CONTEXT or not self._extend():
                self._position += length
                return value

    def items(self) -> Iterator[Any]:
        """The values of the list that comes next."""
        for _ in self._members("[", "]"):
            yield self.value()

    def keys(self) -> Iterator[str]:
        """The keys of the object that comes next. The caller reads each one's value."""
        for _ in self._members("{", "}"):
            if self.peek() != '"':
                raise self._broken("Expecting property name enclosed in double quotes")
            key = self.value()
            self._expect(":")
            yield key

    def require_end(self) -> None:
        if self.peek():
            raise self._broken("Extra data")

    def _members(self, opening: str, closing: str) -> Iterator[None]:
        self._expect(opening)
        if self.peek() != closing:
            yield
            while self.peek() != closing:
                self._expect(",")
                yield
        self._expect(closing)

    def _expect(self, delimiter: str) -> None:
        if self.peek() != delimiter:
            raise self._broken(f"Expecting {delimiter!r} delimiter")
        self._position += 1

    def _extend(self) -> bool:
        """Drop the text that has been parsed, and read more. False at the end of the file."""
        cut = max(self._position - _CONTEXT, 0)
        self._lines_dropped, self._columns_dropped = self._locate(cut)
        data = self._read(max(_BYTES_A_READ, len(self._text) - self._position))
        self._text = self._text[cut:] + self._decoder.decode(data, final=not data)
        self._position -= cut
        return bool(data)

    def _read(self, size: int) -> bytes:
        data = self._file.read(size)
        self._bytes_left -= len(data)
        if self._bytes_left < 0:
            raise TooLargeError
        return data

    def _locate(self, position: int) -> tuple[int, int]:
        """The line and column in the file, both from 0."""
        if newlines := self._text.count("\n", 0, position):
            return self._lines_dropped + newlines, position - self._text.rindex(
                "\n", 0, position
            ) - 1
        return self._lines_dropped, self._columns_dropped + position

    def _broken(self, problem: str, offset: int = 0) -> BrokenJsonError:
        line, column = self._locate(self._position + offset)
        is_last = not self._extend() and "\n" not in self._text[self._position + offset :].rstrip()
        ending = self._text.rstrip()[-_CONTEXT:] if is_last else None
        return BrokenJsonError(problem, line + 1, column + 1, ending)
