"""What every kind of tokenizer must do: turn text into ids and back."""

from collections.abc import Mapping, Sequence
from typing import Protocol

# A Unicode noncharacter. Put inside a control token's spelling, it stops the match; the vocabulary then drops it.
BREAK = "\ufdd0"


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
