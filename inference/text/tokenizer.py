"""A model's text side: its vocabulary, its way to write a chat and the tokens that end an answer."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from inference.text.declared import Declared
from inference.text.template import Message
from inference.text.vocabulary import BREAK, Vocabulary

_NO_LIMIT = 2**62
_FIRST_LOOK_CHARACTERS = 200_000
_SPEAKERS = ("System", "User", "Assistant", "Tool")


@dataclass(frozen=True)
class ChatFormat:
    origin: str
    write: Callable[[Sequence[Message]], str | list[int]]


class Tokenizer:
    """Safe to call from several threads. Where `in_process` is false, any call may block."""

    def __init__(self, vocabulary: Vocabulary, declared: Declared, chat: ChatFormat | None) -> None:
        self._vocabulary, self._chat = vocabulary, chat
        self.description: str = vocabulary.description
        self.in_process: bool = vocabulary.in_process
        self.template_origin: str | None = chat.origin if chat else None
        # A base model knows no end of turn, and would go on to write the next one.
        self.chat_stops: tuple[str, ...] = () if chat else tuple(f"\n{speaker}:" for speaker in _SPEAKERS)
        self.sampling_defaults: dict[str, Any] = declared.sampling_defaults

        named = {**vocabulary.named, **declared.named}
        ids = {key: vocabulary.token_id(named[key]) for key in ("bos_token", "eos_token", "eot_token") if key in named}
        ends = (ids.get("eos_token"), ids.get("eot_token"))
        self.end_tokens: frozenset[int] = declared.end_tokens | {token for token in ends if token is not None}
        framed, bare = vocabulary.encode("a", True), vocabulary.encode("a", False)
        self._bos = framed[0] if framed and framed[:1] != bare[:1] else ids.get("bos_token")
        self._control_start = _starts_of([spelling for spelling in vocabulary.controls if spelling])

    def encode(self, text: str, limit: int = _NO_LIMIT) -> list[int]:
        """A raw prompt: control tokens in it count, and the model's own BOS is added unless it is there."""
        return self._one_bos(_up_to(limit, len(text), lambda size: self._vocabulary.encode(text[:size], True)))

    def encode_chat(self, messages: Sequence[Message], limit: int = _NO_LIMIT) -> list[int]:
        """Only the template writes control tokens. A message that spells one is text, and cannot end its turn."""
        as_text = [replace(m, content=self._control_start.sub(rf"\g<0>{BREAK}", m.content)) for m in messages]
        longest = max((len(message.content) for message in as_text), default=0)

        def encode_start(size: int) -> list[int]:
            start = [replace(message, content=message.content[:size]) for message in as_text]
            prompt = self._chat.write(start) if self._chat else _plain_chat(start)
            if not isinstance(prompt, str):
                return prompt
            return _up_to(limit, len(prompt), lambda length: self._vocabulary.encode(prompt[:length], False))

        bos = [] if self._chat or self._bos is None else [self._bos]
        return self._one_bos(bos + _up_to(limit, longest, encode_start))

    def decode(self, ids: Sequence[int]) -> str:
        return self._vocabulary.decode(ids) if ids else ""

    def _one_bos(self, ids: list[int]) -> list[int]:
        leading = next((place for place, token in enumerate(ids) if token != self._bos), len(ids))
        return ids[max(leading - 1, 0) :]


def _starts_of(spellings: Sequence[str]) -> re.Pattern[str]:
    """Matches the first character of each spelling, even where two overlap.

    The character comes first in the pattern, so that a thousand spellings are not tried at every place in the text.
    """
    if not spellings:
        return re.compile("(?!)")
    firsts = "".join(map(re.escape, {spelling[0] for spelling in spellings}))
    return re.compile(f"[{firsts}](?<=(?={'|'.join(map(re.escape, spellings))}).)", re.DOTALL)


def _up_to(limit: int, characters: int, encode_start: Callable[[int], list[int]]) -> list[int]:
    """Stops early at a start that is well over `limit` tokens: a pasted log would take gigabytes to finish."""
    size = _FIRST_LOOK_CHARACTERS
    while True:
        ids = encode_start(size)
        if size >= characters or len(ids) > 1.1 * limit + 100:
            return ids
        size *= 2


def _plain_chat(messages: Sequence[Message]) -> str:
    """It ends without a space, which belongs to the answer's first token."""
    turns = [f"{message.role.capitalize()}: {message.content}" for message in messages if message.content]
    return "\n\n".join([*turns, "Assistant:"])
