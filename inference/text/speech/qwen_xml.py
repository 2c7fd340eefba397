"""Qwen3-Coder and Qwen 3.5. Values are bare, so only the tool's schema tells the string 1 from the number.

<tool_call>
<function=f>
<parameter=a>
1
</parameter>
</function>
</tool_call>
"""

from collections.abc import Sequence
from dataclasses import dataclass

from inference.text.chat import Json, Tool
from inference.text.speech import schemas
from inference.text.speech.calls import CallFormat, Tools, read_name
from inference.text.speech.hermes import CLOSE, OPEN
from inference.text.speech.parts import Arguments, CallStart
from inference.text.speech.rules import Rules
from inference.text.speech.scanner import Reading, Scanner, from_json, to_json

_VALUE_ENDS = ("\n</parameter>", "</parameter>")
_FROM_PYTHON = {"True": "true", "False": "false", "None": "null"}  # as its template prints them


@dataclass
class QwenXml(CallFormat):
    in_json: bool = False  # every value but a plain string, as the grammar has them

    opener, markers = OPEN, (OPEN, CLOSE)

    def under_grammar(self) -> CallFormat:
        return QwenXml(in_json=True)

    def read_calls(self, scan: Scanner, tools: Tools) -> Reading[bool]:
        if found := (yield from read_function(scan, tools, self.in_json)):
            yield from scan.take(CLOSE)
        return found

    def calls_rule(self, rules: Rules, tools: Sequence[Tool], most: int) -> str:
        functions = (f"{rules.text(f'<function={t.name}>')} {_arguments_rule(rules, t)}" for t in tools)
        call = rules.one_of([f'"\\n" {rules.one_of(functions)} "\\n</function>\\n" {rules.marker(CLOSE)}'])
        return rules.several(call, f'"\\n" {rules.marker(OPEN)}', most)


def read_function(scan: Scanner, tools: Tools, in_json: bool = False) -> Reading[bool]:
    """The arguments may also be one JSON object, as Llama writes them."""
    if not ((yield from scan.take("<function=")) and (name := (yield from read_name(scan)))):
        return False
    if not (yield from scan.take(">")):
        return False
    scan.emit(CallStart, name)
    if (yield from scan.skip_space()) == "{":
        yield from scan.json_text(Arguments)
    else:
        yield from _read_parameters(scan, tools[name].parameters if name in tools else {}, in_json)
    yield from scan.take("</function>")
    return True


def _read_parameters(scan: Scanner, schema: Json, in_json: bool) -> Reading[None]:
    properties = schema["properties"] if isinstance(schema.get("properties"), dict) else {}
    scan.emit(Arguments, "{")
    comma = ""
    while (yield from scan.take("<parameter=")):
        key, _ = yield from scan.until(">")
        scan.emit(Arguments, f"{comma}{to_json(key)}: ")
        comma = ", "
        if (yield from scan.peek()) == "\n":
            scan.at += 1
        if schemas.is_plain_string(properties.get(key)):
            end = yield from scan.string_until(*_VALUE_ENDS)
        else:
            text, end = yield from scan.until(*_VALUE_ENDS)
            types = set() if in_json else schemas.types_of(properties.get(key), schema)
            scan.emit(Arguments, to_json(_value(text, types)) if end else "")
        if not end:  # cut off, and it must not look whole
            return
    scan.emit(Arguments, "}")


def _value(text: str, types: set[str]) -> object:
    """Where a string will do, the text is one, unless it is JSON of another type that will do too."""
    value = from_json(_FROM_PYTHON.get(text.strip(), text), otherwise=text)
    kind = schemas.type_name(value)
    fits = kind != "string" and (kind in types or (kind == "integer" and "number" in types))
    return text if "string" in types and not fits else value


def _arguments_rule(rules: Rules, tool: Tool) -> str:
    schema, end = schemas.arguments_of(tool), rules.text(_VALUE_ENDS[0])
    if (fields := schemas.fields_of(schema)) is None:
        return f'"\\n" {rules.json(schema)}'

    def value(node: Json) -> str:
        if not schemas.is_plain_string(node):
            return f"{rules.json(node)} {end}"
        if "enum" in node:
            return rules.one_of(rules.text(f"{choice}{_VALUE_ENDS[0]}") for choice in node["enum"])
        return rules.through(_VALUE_ENDS[1])

    heads = (rules.text(f"\n<parameter={name}>\n") for name, _, _ in fields)
    return rules.in_order(
        [(f"{h} {value(node)}", needed) for h, (_, needed, node) in zip(heads, fields, strict=True)], ""
    )
