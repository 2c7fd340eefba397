"""A model's text side: its vocabulary, its way to write a chat and the tokens that end an answer."""

import hashlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

from inference.errors import PromptError
from inference.request import Lexicon
from inference.text.chat import Chat
from inference.text.declared import Declared
from inference.text.prompts import ChatFormat, Prompt, PromptWriter, write_plain
from inference.text.vocabulary import Vocabulary, spelled, up_to

_NO_LIMIT = 2**62
_SPEAKERS = ("System", "User", "Assistant", "Tool")
_INFILLS = (  # each with the tokens that show a model to know it
    ("<|fim_prefix|>{before}<|fim_suffix|>{after}<|fim_middle|>", ("<|fim_prefix|>", "<|fim_middle|>")),
    ("<fim_prefix>{before}<fim_suffix>{after}<fim_middle>", ("<fim_prefix>", "<fim_middle>")),
    ("[SUFFIX]{after}[PREFIX]{before}", ("[SUFFIX]", "[PREFIX]")),
)


class Tokenizer:
    """Safe to call from several threads. Where `in_process` is false, any call may block."""

    def __init__(
        self, vocabulary: Vocabulary, declared: Declared, chat: ChatFormat | None, tool_chat: ChatFormat | None = None
    ) -> None:
        """`tool_chat` is for chats with tools, where the model has a template just for those."""
        self._vocabulary = vocabulary
        self._writer = PromptWriter(vocabulary, chat or ChatFormat("", write_plain))
        self._tool_writer = PromptWriter(vocabulary, tool_chat) if tool_chat else None
        self.description: str = vocabulary.description
        self.in_process: bool = vocabulary.in_process
        self.controls: Mapping[str, int] = vocabulary.controls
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

    @cached_property
    def lexicon(self) -> Lexicon:
        """It takes up to a second the first time."""
        controls, pieces = set(self.controls.values()), self._vocabulary.pieces()
        texts = tuple(b"" if token in controls else piece for token, piece in enumerate(pieces))
        return Lexicon(hashlib.sha256(repr(texts).encode()).hexdigest(), texts)

    @cached_property
    def infill(self) -> str | None:
        known = (form for form, tokens in _INFILLS if None not in map(self._vocabulary.token_id, tokens))
        return next(known, None)

    @property
    def reasons(self) -> bool:
        return bool(self._writer.thinking or self._writer.manners.calls.answer_header)

    def encode(self, text: str, limit: int = _NO_LIMIT) -> list[int]:
        """A raw prompt: control tokens in it count, and the model's own BOS is added unless it is there."""
        return self._one_bos(up_to(limit, len(text), lambda size: self._vocabulary.encode(text[:size], True)))

    def encode_infill(self, before: str, after: str, limit: int = _NO_LIMIT) -> list[int]:
        if self.infill is None:
            raise PromptError("suffix: This model has no tokens for filling in the middle. Use a code model.")
        return self.encode(self.infill.format(before=before, after=after), limit)

    def encode_chat(self, chat: Chat, limit: int = _NO_LIMIT) -> Prompt:
        prompt = None
        if chat.tools and self._tool_writer:
            with suppress(PromptError):  # the other template may do better
                prompt = self._tool_writer.write(chat, limit)
        prompt = prompt or self._writer.write(chat, limit)
        bos = [] if self.template_origin or self._bos is None else [self._bos]
        return replace(prompt, tokens=self._one_bos(bos + prompt.tokens))

    def decode(self, ids: Sequence[int]) -> str:
        return self._vocabulary.decode(ids) if ids else ""

    def spell(self, ids: Sequence[int]) -> str:
        """As `decode`, with control tokens written out."""
        return spelled(self._vocabulary, ids)

    def piece(self, token: int) -> bytes:
        pieces = self.lexicon.pieces
        return (pieces[token] if token < len(pieces) else b"") or self.spell([token]).encode()

    def _one_bos(self, ids: list[int]) -> list[int]:
        leading = next((place for place, token in enumerate(ids) if token != self._bos), len(ids))
        return ids[max(leading - 1, 0) :]
