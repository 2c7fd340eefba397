"""Llama 3.1 to 3.3. A call is a whole answer with no tag of its own, so only a tool's name makes it one.

{"name": "f", "parameters": {"a": 1}}
"""

from collections.abc import Sequence

from inference.text.chat import Tool
from inference.text.speech.calls import Allowed, CallFormat, Tools, json_call_rule, read_json_calls, read_untagged
from inference.text.speech.qwen_xml import read_function
from inference.text.speech.rules import Rules
from inference.text.speech.scanner import Reading, Scanner


class Llama3(CallFormat):
    opener = "<|python_tag|>"  # which it may leave out
    markers = (opener,)

    def read(self, scan: Scanner, tools: Tools) -> Reading[None]:
        yield from read_untagged(scan, self.read_calls(scan, tools) if tools else None)
        yield from super().read(scan, tools)

    def read_calls(self, scan: Scanner, tools: Tools) -> Reading[bool]:
        if (yield from scan.skip_space()) == "<":
            return (yield from read_function(scan, tools))
        return (yield from read_json_calls(scan, tools))

    def answer_rule(self, rules: Rules, allowed: Allowed) -> str:
        choices = [r"/[^{\[<\s](?s:.)*/"] if allowed.prose else [rules.json(allowed.schema)] if allowed.schema else []
        if allowed.tools:
            tag = rules.marker(self.opener) + "?" * (allowed.schema is None)  # else both would begin with a brace
            choices.append(f"{tag} {self.calls_rule(rules, allowed.tools, allowed.most_calls)}")
        return rules.one_of(choices)

    def calls_rule(self, rules: Rules, tools: Sequence[Tool], most: int) -> str:
        """It was trained to make one call a turn."""
        return json_call_rule(rules, tools, key="parameters")
