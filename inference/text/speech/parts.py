"""What an answer is made of. Neighbours of one kind belong together, however they are cut."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Text:
    text: str


@dataclass(frozen=True)
class Reasoning:
    text: str


@dataclass(frozen=True)
class CallStart:
    name: str


@dataclass(frozen=True)
class Arguments:
    """Some of the JSON of the last call's arguments."""

    text: str


Part = Text | Reasoning | CallStart | Arguments
