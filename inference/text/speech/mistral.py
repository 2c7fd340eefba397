"""Mistral, in three generations.

[TOOL_CALLS][{"name": "f", "arguments": {"a": 1}}]
[TOOL_CALLS]f[CALL_ID]a1b2c3d4e[ARGS]{"a": 1}
[TOOL_CALLS]f[ARGS]{"a": 1}
"""

from collections.abc import Sequence
from dataclasses import dataclass

from inference.text.chat import Tool
from inference.text.speech import schemas
from inference.text.speech.calls import CallFormat, Tools, json_call_rule, read_json_calls, read_name
from inference.text.speech.parts import Arguments, CallStart
from inference.text.speech.rules import Rules
from inference.text.speech.scanner import Reading, Scanner

CALLS, CALL_ID, ARGS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"


@dataclass
class Mistral(CallFormat):
    """The parser reads all three. The fields say which one a grammar asks for."""

    as_list: bool
    with_id: bool = False

    opener, markers = CALLS, (CALLS, CALL_ID, ARGS)

    def read_calls(self, scan: Scanner, tools: Tools) -> Reading[bool]:
        if not (name := (yield from read_name(scan))):
            return (yield from read_json_calls(scan))
        if (yield from scan.take(CALL_ID)):
            yield from read_name(scan)
        yield from scan.take(ARGS)
        if (yield from scan.skip_space()) != "{":
            return False
        scan.emit(CallStart, name)
        yield from scan.json_text(Arguments)
        return True

    def calls_rule(self, rules: Rules, tools: Sequence[Tool], most: int) -> str:
        if self.as_list:
            return f'" "? "[" {rules.several(json_call_rule(rules, tools), rules.text(", "), most)} "]"'
        between = f"{rules.marker(CALL_ID)} /[a-zA-Z0-9]{{9}}/ " * self.with_id + rules.marker(ARGS)
        call = rules.one_of(f"{rules.text(t.name)} {between} {rules.json(schemas.arguments_of(t))}" for t in tools)
        return rules.several(call, rules.marker(CALLS), most)
