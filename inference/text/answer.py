"""From an answer's tokens to its parts: text, reasoning and calls."""

from collections.abc import Sequence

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
        self._one_call = bool(chat and not chat[0].parallel_calls)
        self._tokens = self._calls = self.reasoning_tokens = 0
        self.finish: Finish | None = None

    @property
    def stop_string(self) -> str:
        return self._stops.stopped

    def push(self, token: Token) -> list[Part]:
        if token.finish is Finish.STOP:
            text = ""
        elif token.id in self._markers:
            text = self._text.interrupt() + self._markers[token.id]
        else:
            text = self._text.push(token.id)
        text += self._text.flush() if token.finish else ""
        self._tokens += 1
        self.finish, parts = token.finish, list[Part]()
        for part in self._parser.push(text, last=bool(token.finish)) if self._parser else [Text(text)]:
            is_text, is_call = isinstance(part, Text), isinstance(part, CallStart)
            parts.append(Text(self._stops.push(part.text) if isinstance(part, Text) else self._stops.flush()))
            if self._stops.stopped or (is_call and self._calls and self._one_call):
                self.finish = Finish.STOP
                break
            self._calls += is_call
            self.reasoning_tokens = self._tokens if isinstance(part, Reasoning) else self.reasoning_tokens
            parts += [] if is_text else [part]
        if self.finish:
            parts.append(Text(self._stops.flush()))
        return [part for part in parts if part != Text("")]
