"""From a chat to the tokens of its prompt, and to the style in which the model will answer."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from inference.errors import PromptError, SlowTemplateError
from inference.text.chat import Call, Chat, Json, Message, Tool
from inference.text.fitting import fit
from inference.text.manners import Manners, find_manners
from inference.text.speech.hermes import Hermes
from inference.text.speech.style import Style
from inference.text.speech.thinking import TAGS
from inference.text.vocabulary import BREAK, Vocabulary, spelled, up_to

Write = Callable[[Sequence[Json], Sequence[Json] | None, Mapping[str, Any]], str | list[int]]
_TAIL_TOKENS = 24


@dataclass(frozen=True)
class ChatFormat:
    origin: str
    write: Write  # from messages, tools and options
    source: str = ""  # any text in which the model's reasoning tags would be found


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    style: Style


class PromptWriter:
    def __init__(self, vocabulary: Vocabulary, chat_format: ChatFormat) -> None:
        self._vocabulary, self._write = vocabulary, chat_format.write
        self.thinking = next((tags for tags in TAGS if tags.close in chat_format.source), None)
        self._control_start = _starts_of([spelling for spelling in vocabulary.controls if spelling])

    @cached_property
    def manners(self) -> Manners:
        return find_manners(lambda turns, tools: self._text_of(self._write(turns, tools, {})))

    def write(self, chat: Chat, limit: int) -> Prompt:
        """Only the template writes control tokens. A message that spells one is text, and cannot end its turn."""
        chat = self._as_text(chat)
        try:
            return self._prompt(chat, self.manners, limit)
        except PromptError as error:
            uses_tools = chat.tools or any(message.calls for message in chat.messages)
            if isinstance(error, SlowTemplateError) or not (uses_tools and self.manners.writes_calls):
                raise
        # Templates stumble over many real schemas and histories. Any model can be told of tools in words.
        calls = self.manners.calls if self.manners.calls.answer_header else Hermes()
        return self._prompt(chat, replace(self.manners, calls=calls, lists_tools=False, writes_calls=False), limit)

    def _prompt(self, chat: Chat, manners: Manners, limit: int) -> Prompt:
        think = False if chat.prefill else chat.think
        options: Json = {} if think is None else {"enable_thinking": bool(think), "thinking": bool(think)}
        if think is False or isinstance(think, str):
            options["reasoning_effort"] = think or "low"
        options |= chat.template_options
        style = Style(manners.calls, taught=not manners.lists_tools)

        def encode_start(size: int) -> list[int]:
            nonlocal style
            start = tuple(replace(message, content=message.content[:size]) for message in chat.messages)
            prompt = self._write(*fit(replace(chat, messages=start), manners), options)
            style, rest = self._begin_answer(style, chat, self._text_of(prompt[-_TAIL_TOKENS:]).rstrip())
            if not isinstance(prompt, str):
                return prompt + self._vocabulary.encode(rest[:size], False)
            text = prompt + rest
            return up_to(limit, len(text), lambda length: self._vocabulary.encode(text[:length], False))

        tokens = up_to(limit, max([len(chat.prefill), *(len(m.content) for m in chat.messages)]), encode_start)
        return Prompt(tokens, style)

    def _begin_answer(self, style: Style, chat: Chat, tail: str) -> tuple[Style, str]:
        """A template may end its prompt inside the reasoning, or after it. Also gives what to add to the prompt."""
        opened = next((tags for tags in TAGS if tail.endswith(tags.open + tags.label)), None)
        if chat.prefill:
            header = style.calls.answer_header
            return replace(style, opening=header), (f"{opened.close}\n\n" if opened else header) + chat.prefill
        if opened:
            return replace(style, thinking=opened, opening=opened.open), ""
        closed = chat.think is False or any(tail.endswith(tags.close) for tags in TAGS)
        return replace(style, thinking=None if closed else self.thinking), ""

    def _text_of(self, prompt: str | list[int]) -> str:
        return prompt if isinstance(prompt, str) else spelled(self._vocabulary, prompt)

    def _as_text(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._control_start.sub(rf"\g<0>{BREAK}", value)
        if isinstance(value, list | tuple):
            return type(value)(map(self._as_text, value))
        if isinstance(value, dict):
            return {self._as_text(key): self._as_text(item) for key, item in value.items()}
        if isinstance(value, Chat | Message | Call | Tool):
            return type(value)(*map(self._as_text, vars(value).values()))
        return value


def write_plain(turns: Sequence[Json], tools: Sequence[Json] | None, options: Mapping[str, Any]) -> str:
    """For a model with no template. It ends without a space, which belongs to the answer's first token."""
    said = [f"{turn['role'].capitalize()}: {turn['content']}" for turn in turns if turn["content"]]
    return "\n\n".join([*said, "Assistant:"])


def _starts_of(spellings: Sequence[str]) -> re.Pattern[str]:
    """Matches the first character of each spelling, even where two overlap.

    The character comes first in the pattern, so that a thousand spellings are not tried at every place in the text.
    """
    if not spellings:
        return re.compile("(?!)")
    firsts = "".join(map(re.escape, {spelling[0] for spelling in spellings}))
    return re.compile(f"[{firsts}](?<=(?={'|'.join(map(re.escape, spellings))}).)", re.DOTALL)
