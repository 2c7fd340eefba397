"""Reading text that is still arriving.

A parser is a generator written as if the whole answer were there. Each step here yields until enough has come to
decide, so what a parser finds cannot depend on where the stream was cut.
"""

import json
from collections.abc import Callable, Generator
from typing import TypeAlias, TypeVar

from inference.text.speech.parts import Arguments, Part

T = TypeVar("T")
Reading: TypeAlias = Generator[None, None, T]
Sink = Callable[[str], Part]


class Scanner:
    def __init__(self) -> None:
        self.text, self.at, self.ended = "", 0, False  # a parser may set `at` back, until it has emitted
        self.parts: list[Part] = []

    def emit(self, kind: Sink | None, text: str) -> None:
        if kind and text:
            self.parts.append(kind(text))

    def peek(self) -> Reading[str]:
        """The next character; none at the end."""
        while self.at >= len(self.text) and not self.ended:
            yield
        return self.text[self.at : self.at + 1]

    def skip_space(self) -> Reading[str]:
        """Returns the character that follows."""
        while (character := (yield from self.peek())).isspace():
            self.at += 1
        return character

    def take(self, *markers: str) -> Reading[str]:
        """Pass whichever marker comes next, and the space before it. If none does, pass nothing and return nothing."""
        start = self.at
        yield from self.skip_space()
        while not (found := next((marker for marker in markers if self.text.startswith(marker, self.at)), "")):
            if self.ended or not self._may_begin(self.at, markers):
                self.at = start
                return ""
            yield
        self.at += len(found)
        return found

    def until(self, *markers: str, into: Sink | None = None, trim: bool = False) -> Reading[tuple[str, str]]:
        """The text up to the first marker or the end, and the marker, which is passed too.

        The text goes `into` a part as it comes. With `trim`, the space just before a marker is left out.
        """
        start = looked = self.at
        while True:
            found = [(place, marker) for marker in markers if (place := self.text.find(marker, looked)) >= 0]
            place, marker = min(found, default=(len(self.text), ""))
            if not marker and not self.ended:
                first = max(looked, place - max(map(len, markers), default=0))
                place = looked = next((i for i in range(first, place) if self._may_begin(i, markers)), place)
            piece = self.text[self.at : place]
            piece = piece.rstrip() if trim and (marker or not self.ended) else piece
            self.emit(into, piece)
            self.at += len(piece)
            if marker or self.ended:
                text, self.at = self.text[start : self.at], place + len(marker)
                return text, marker
            yield

    def while_(self, belongs: Callable[[str], bool]) -> Reading[str]:
        start = self.at
        while (character := (yield from self.peek())) and belongs(character):
            self.at += 1
        return self.text[start : self.at]

    def json_text(self, into: Sink | None = None) -> Reading[str]:
        """One JSON value as it is written, valid or not. A tag outside its strings ends it, as if it were closed."""
        if (yield from self.skip_space()) not in ("{", "[", '"'):
            return (yield from self.while_(lambda character: character.isalnum() or character in "+-."))
        start = given = self.at
        depth, quoted, escaped = 0, False, False
        while self.at == start or depth or quoted:
            if self.at == len(self.text):
                self.emit(into, self.text[given:])
                given = self.at
            character = yield from self.peek()
            if not character or (character == "<" and not quoted):
                break
            self.at += 1
            if quoted:
                quoted, escaped = escaped or character != '"', not escaped and character == "\\"
            else:
                quoted, depth = character == '"', depth + (character in "{[") - (character in "}]")
        self.emit(into, self.text[given : self.at])
        return self.text[start : self.at]

    def string_until(self, *markers: str) -> Reading[str]:
        """Emit the raw text up to a marker as a JSON string among the arguments. Returns the marker."""
        self.emit(Arguments, '"')
        _, marker = yield from self.until(*markers, into=lambda text: Arguments(to_json(text)[1:-1]))
        self.emit(Arguments, '"' if marker else "")
        return marker

    def _may_begin(self, place: int, markers: tuple[str, ...]) -> bool:
        return any(marker.startswith(self.text[place : place + len(marker)]) for marker in markers)


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def from_json(text: str, otherwise: object = None) -> object:
    """Strictly: what this returns can be sent to any client."""
    try:
        value = json.loads(text, strict=False)  # a model may break a line inside a string
        json.dumps(value, allow_nan=False)
    except (ValueError, RecursionError):
        return otherwise
    return value
