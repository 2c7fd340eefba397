"""gpt-oss. An answer is a row of messages, and each one's header says whether it is reasoning, a call or text.

<|channel|>analysis<|message|>…<|end|><|start|>assistant<|channel|>final<|message|>…
<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"a": 1}
"""

import re
from collections.abc import Sequence

from inference.text.chat import Tool
from inference.text.speech import schemas
from inference.text.speech.calls import Allowed, CallFormat, Tools
from inference.text.speech.parts import Arguments, CallStart, Reasoning, Text
from inference.text.speech.rules import ANY_TEXT, Rules
from inference.text.speech.scanner import Reading, Scanner

START, CHANNEL, CONSTRAIN, MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
_ENDS = ("<|end|>", "<|call|>", "<|return|>")


class Harmony(CallFormat):
    opener, markers = CHANNEL, (START, CHANNEL, CONSTRAIN, MESSAGE, *_ENDS)
    answer_header = f"{CHANNEL}final{MESSAGE}"

    def read(self, scan: Scanner, tools: Tools) -> Reading[None]:
        while (yield from self.read_calls(scan, tools)):
            pass
        yield from scan.until(into=Text)

    def read_calls(self, scan: Scanner, tools: Tools) -> Reading[bool]:
        """One message, of any kind."""
        if not (first := (yield from scan.take(START, CHANNEL, "to="))):
            return False
        header, whole = yield from scan.until(MESSAGE)
        recipient = re.search(r"to=(?:functions\.)?([^\s<]+)", first + header)
        if whole and recipient and tools:
            scan.emit(CallStart, recipient[1])
            yield from scan.until(*_ENDS, into=Arguments)
        else:
            aside = recipient or f"{CHANNEL}analysis" in first + header
            yield from scan.until(*_ENDS, into=Reasoning if aside else Text)
        return True

    def answer_rule(self, rules: Rules, allowed: Allowed) -> str:
        channel, message = rules.marker(CHANNEL), rules.marker(MESSAGE)
        rest = f'{rules.through(_ENDS[0])} {rules.marker(START)} "assistant"'
        asides = '("analysis" | "commentary")' if allowed.prose else '"analysis"'
        bodies = [ANY_TEXT] if allowed.prose else [rules.json(allowed.schema)] if allowed.schema else []
        choices = [f'{channel} "final" {message} {body}' for body in bodies]
        if allowed.tools:
            choices.append(f'{channel} "commentary" {self.calls_rule(rules, allowed.tools, allowed.most_calls)}')
        return f"({channel} {asides} {message} {rest}){{0,2}} {rules.one_of(choices)}"

    def calls_rule(self, rules: Rules, tools: Sequence[Tool], most: int) -> str:
        """A call ends its turn."""
        as_json = f'" " {rules.marker(CONSTRAIN)}? "json" {rules.marker(MESSAGE)}'
        return rules.one_of(
            f"{rules.text(f' to=functions.{t.name}')} {as_json} {rules.json(schemas.arguments_of(t))}" for t in tools
        )
