"""Gemma 4, and FunctionGemma under other tags. It is JSON with bare keys, and a token in place of quotes and escapes.

<|tool_call>call:f{a:1,b:<|"|>text<|"|>}<tool_call|>
"""

from collections.abc import Sequence

from inference.text.chat import Json, Tool
from inference.text.speech import schemas
from inference.text.speech.calls import CallFormat, Tools, read_name
from inference.text.speech.parts import Arguments, CallStart
from inference.text.speech.rules import Rules
from inference.text.speech.scanner import Reading, Scanner, from_json, to_json

_MARKS = {"{": "{", "}": "}", "[": "[", "]": "]", ",": ", ", ":": ": "}


class Gemma(CallFormat):
    def __init__(self, opener: str, closer: str, quote: str) -> None:
        self.opener, self._closer, self._quote = self.markers = opener, closer, quote

    def read_calls(self, scan: Scanner, tools: Tools) -> Reading[bool]:
        if not ((yield from scan.take("call:")) and (name := (yield from read_name(scan)))):
            return False
        if (yield from scan.skip_space()) != "{":
            return False
        scan.emit(CallStart, name)
        yield from self._read_arguments(scan)
        yield from scan.take(self._closer)
        return True

    def _read_arguments(self, scan: Scanner) -> Reading[None]:
        depth = 0
        while character := (yield from scan.skip_space()):
            if character in _MARKS:
                scan.at, depth = scan.at + 1, depth + (character in "{[") - (character in "}]")
                scan.emit(Arguments, _MARKS[character])
                if not depth:
                    return
            elif character == '"':
                yield from scan.json_text(Arguments)
            elif character != "<":
                word = (yield from scan.while_(lambda c: c not in _MARKS and c != "<")).strip()
                is_key = (yield from scan.peek()) == ":"
                scan.emit(Arguments, to_json(word if is_key else None if word == "None" else from_json(word, word)))
            elif (yield from scan.take(self._quote)):
                yield from scan.string_until(self._quote)
            else:
                return

    def calls_rule(self, rules: Rules, tools: Sequence[Tool], most: int) -> str:
        calls = (f"{rules.text(f'call:{t.name}')} {self._arguments_rule(rules, t)}" for t in tools)
        call = rules.one_of([f"{rules.one_of(calls)} {rules.marker(self._closer)}"])
        return rules.several(call, rules.marker(self.opener), most)

    def _arguments_rule(self, rules: Rules, tool: Tool) -> str:
        """Values other than plain strings are held to ordinary JSON, which the parser reads too."""
        schema, quote = schemas.arguments_of(tool), rules.marker(self._quote)
        if (fields := schemas.fields_of(schema)) is None:
            return rules.json(schema)

        def value(node: Json) -> str:
            if not schemas.is_plain_string(node):
                return rules.json(node)
            if "enum" in node:
                return rules.one_of(f"{quote} {rules.text(str(choice))} {quote}" for choice in node["enum"])
            return f"{quote} {rules.through(self._quote)}"

        ordered = sorted(fields, key=lambda field: field[0].lower())  # as its template does
        items = [(f"{rules.text(f'{name}:')} {value(node)}", required) for name, required, node in ordered]
        return f'"{{" {rules.in_order(items, rules.text(","))} "}}"'


GEMMA_4 = Gemma("<|tool_call>", "<tool_call|>", '<|"|>')
FUNCTION_GEMMA = Gemma("<start_function_call>", "<end_function_call>", "<escape>")
