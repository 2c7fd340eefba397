"""What every kind of tokenizer must do: turn text into ids and back."""

import re
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from typing import Protocol

# A Unicode noncharacter. Put inside a control token's spelling, it stops the match; the vocabulary then drops it.
BREAK = "\ufdd0"
_FIRST_LOOK_CHARACTERS = 200_000
# Byte-level BPE spells a visible Latin-1 byte as itself, and the others with the letters from U+0100 on.
_VISIBLE = [byte for byte in range(256) if chr(byte).isprintable() and byte != 32]
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE} | {
    chr(256 + index): byte for index, byte in enumerate(byte for byte in range(256) if byte not in _VISIBLE)
}


class Vocabulary(Protocol):
    description: str
    in_process: bool
    controls: Mapping[str, int]  # by spelling
    named: Mapping[str, str]  # bos_token, eos_token and the like, where the vocabulary itself knows them

    def token_id(self, spelling: str) -> int | None: ...

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        """Control tokens in the text count, unless a BREAK divides them."""

    def decode(self, ids: Sequence[int]) -> str:
        """Control tokens and unknown ids give no text."""

    def pieces(self) -> list[bytes]:
        """By id, what each token adds in the middle of a text. It may be part of a character."""


def piece_of(text: str, spelling: str) -> bytes:
    """`text` is how the token decodes, which hides any bytes that are not a whole character."""
    if "\ufffd" in text:
        if byte := re.fullmatch("<0x([0-9A-Fa-f]{2})>", spelling):
            return bytes.fromhex(byte[1])
        if all(letter in _BYTE_OF for letter in spelling):
            return bytes(_BYTE_OF[letter] for letter in spelling)
    return text.encode(errors="replace")


def spelled(vocabulary: Vocabulary, ids: Sequence[int]) -> str:
    """The text, with its control tokens written out."""
    controls = {token: spelling for spelling, token in vocabulary.controls.items()}
    runs = groupby(ids, controls.__contains__)
    return "".join("".join(controls[t] for t in run) if named else vocabulary.decode(list(run)) for named, run in runs)


def up_to(limit: int, characters: int, encode_start: Callable[[int], list[int]]) -> list[int]:
    """Stops early at a start that is well over `limit` tokens: a pasted log would take gigabytes to finish."""
    size = _FIRST_LOOK_CHARACTERS
    while True:
        ids = encode_start(size)
        if size >= characters or len(ids) > 1.1 * limit + 100:
            return ids
        size *= 2
