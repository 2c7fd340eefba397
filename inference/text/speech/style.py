"""How one answer will be marked up: its parser, and the grammar that holds it to what was asked."""

from collections.abc import Mapping
from dataclasses import dataclass

from inference.text.chat import Chat, Json
from inference.text.speech import schemas
from inference.text.speech.calls import Allowed, CallFormat
from inference.text.speech.parts import Part
from inference.text.speech.rules import Rules
from inference.text.speech.scanner import Reading, Scanner
from inference.text.speech.thinking import TAGS, Tags, read_thinking

_MOST_CALLS = 16  # under a grammar; a small model may repeat one call for ever


@dataclass(frozen=True)
class Style:
    calls: CallFormat
    thinking: Tags | None = None  # if the model may reason in this answer
    opening: str = ""  # the markers of the answer that the prompt already ends with
    taught: bool = False  # the model knows `calls` only from the prompt

    def markers(self, chat: Chat) -> set[str]:
        calls = self.calls.markers if chat.tools or self.calls.answer_header else ()
        return {*calls, *(marker for tags in TAGS for marker in (tags.open, tags.close))}

    def grammar(self, chat: Chat, schema: Json | None, controls: Mapping[str, int]) -> str | None:
        """None where a model that knows its format is free to use it. A grammar also fixes the order of arguments."""
        guarded = chat.tools and (self.taught or any(tool.strict for tool in chat.tools))
        if not (chat.must_call or schema is not None or (guarded and not chat.prefill)):
            return None
        # A model that was only told of tools does not know when to stop, if all that it may write is another call.
        several = chat.parallel_calls and not (self.taught and (chat.must_call or schema is not None))
        allowed = Allowed(
            tools=[tool for tool in chat.tools if tool.name in chat.must_call] or chat.tools,
            most_calls=_MOST_CALLS if several else 1,
            prose=not chat.must_call and schema is None,
            schema=None if chat.must_call or schema is None else schemas.answer_of(schema),
        )
        rules = Rules(controls)
        thoughts = self.thinking.rule(rules, self.opening == self.thinking.open) if self.thinking else ""
        return rules.source(f"{thoughts} {self.calls.answer_rule(rules, allowed)}")


class Parser:
    def __init__(self, style: Style, chat: Chat) -> None:
        self._scan = Scanner()
        self._scan.text, self._reading = style.opening, self._read(style, chat)

    def push(self, text: str, last: bool = False) -> list[Part]:
        scan = self._scan
        scan.text, scan.ended, scan.parts = scan.text + text, last, []
        next(self._reading, None)
        return scan.parts

    def _read(self, style: Style, chat: Chat) -> Reading[None]:
        if not chat.prefill:
            yield from read_thinking(self._scan)
        yield from style.calls.read(self._scan, {tool.name: tool for tool in chat.tools})
