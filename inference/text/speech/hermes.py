"""Hermes, Qwen 2.5 and 3, SmolLM and many more; also how we ask a model that knows no tools to call them.

<tool_call>
{"name": "f", "arguments": {"a": 1}}
</tool_call>
"""

from collections.abc import Sequence

from inference.text.chat import Call, Message, Tool
from inference.text.speech.calls import CallFormat, Tools, json_call_rule, read_json_calls, read_untagged
from inference.text.speech.rules import Rules
from inference.text.speech.scanner import Reading, Scanner, to_json

OPEN, CLOSE = "<tool_call>", "</tool_call>"


class Hermes(CallFormat):
    opener, markers = OPEN, (OPEN, CLOSE)

    def read(self, scan: Scanner, tools: Tools) -> Reading[None]:
        """Smaller models often forget the tags. A grammar does not see such a call, so its tool must not be strict."""
        lenient = [name for name, tool in tools.items() if not tool.strict]
        yield from read_untagged(scan, read_json_calls(scan, lenient) if lenient else None)
        yield from super().read(scan, tools)

    def read_calls(self, scan: Scanner, tools: Tools) -> Reading[bool]:
        if found := (yield from read_json_calls(scan)):
            yield from scan.take(CLOSE)
        return found

    def calls_rule(self, rules: Rules, tools: Sequence[Tool], most: int) -> str:
        call = rules.one_of([f'"\\n" {json_call_rule(rules, tools)} "\\n" {rules.marker(CLOSE)}'])
        return rules.several(call, f'"\\n" {rules.marker(OPEN)}', most)


def write_call(call: Call) -> str:
    return f"{OPEN}\n{to_json({'name': call.name, 'arguments': call.arguments})}\n{CLOSE}"


def write_results(results: Sequence[Message]) -> str:
    """As the user's words. Given them in tags, or without the last line, small models just repeat the call."""
    said = (f"{f'The tool {r.tool_name}' if r.tool_name else 'A tool'} returned:\n{r.content}" for r in results)
    return "\n\n".join([*said, "If that is enough, answer me in plain words."])


def describe(tools: Sequence[Tool]) -> str:
    """It does not mention results: small models that read of them go on to invent one."""
    listed = (to_json({"name": t.name, "description": t.description, "parameters": t.parameters}) for t in tools)
    return "\n".join(
        [
            "You can call these tools. Each is given with a JSON schema of its arguments.",
            "<tools>",
            *listed,
            "</tools>",
            "To call one, reply in exactly this form:",
            f'{OPEN}\n{{"name": "...", "arguments": {{...}}}}\n{CLOSE}',
            "Call a tool only if the user asks for what it does. Otherwise answer normally.",
        ]
    )
