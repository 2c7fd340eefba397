"""From an answer's tokens to its parts: text, reasoning and calls."""

from collections.abc import Sequence
from typing import TypeGuard

from inference.request import Finish, Token
from inference.text.chat import Chat
from inference.text.speech.parts import CallStart, Part, Reasoning, Text
from inference.text.speech.style import Parser, Style
from inference.text.stream import Detokenizer, StopFilter
from inference.text.tokenizer import Tokenizer


class AnswerReader:
    """Stop strings apply to the text alone, never to reasoning or to a call's arguments."""

    def __init__(
        self, tokenizer: Tokenizer, prompt: Sequence[int], stops: Sequence[str], chat: tuple[Chat, Style] | None
    ) -> None:
        # A completion continues its prompt, so its first token may bring a space. A chat's answer starts afresh.
        self._text = Detokenizer(tokenizer.decode, () if chat and not chat[0].prefill else prompt)
        self._stops = StopFilter([*stops, *(tokenizer.chat_stops if chat else ())])
        self._parser = Parser(chat[1], chat[0]) if chat else None
        markers = chat[1].markers(chat[0]) if chat else set()
        self._markers = {token: spelling for spelling, token in tokenizer.controls.items() if spelling in markers}
        self._chat, self._taught = (chat[0], chat[1].taught) if chat else (Chat(()), False)
        self._tokens = self._calls = self.reasoning_tokens = 0
        self.finish: Finish | None = None

    @property
    def stop_string(self) -> str:
        return self._stops.stopped

    def push(self, token: Token) -> list[Part]:
        self._tokens += 1
        self.finish, text, parts = token.finish, self._text_of(token), list[Part]()
        for part in self._parser.push(text, last=bool(token.finish)) if self._parser else [Text(text)]:
            parts.append(Text(self._stops.push(part.text) if self._is_said(part) else self._stops.flush()))
            if self._stops.stopped or self._is_too_much(part):
                self.finish = Finish.STOP
                break
            parts += [] if isinstance(part, Text) else [part]
            self._calls += isinstance(part, CallStart)
            self.reasoning_tokens = self._tokens if isinstance(part, Reasoning) else self.reasoning_tokens
        if self.finish:
            parts.append(Text(self._stops.flush()))
        return [part for part in parts if part != Text("")]

    def _text_of(self, token: Token) -> str:
        if token.finish is Finish.STOP:
            return self._text.flush()
        if token.id in self._markers:
            return self._text.interrupt() + self._markers[token.id]
        return self._text.push(token.id) + (self._text.flush() if token.finish else "")

    def _is_said(self, part: Part) -> TypeGuard[Text]:
        """Where a call is required, text can only be the start of one that was cut off."""
        return isinstance(part, Text) and not self._chat.must_call and not self._is_too_much(part)

    def _is_too_much(self, part: Part) -> bool:
        """After a call, a model that was only told of tools goes on to invent the result."""
        second_call = isinstance(part, CallStart) and not self._chat.parallel_calls
        return bool(self._calls) and (second_call or (isinstance(part, Text) and self._taught))
