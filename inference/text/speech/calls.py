"""What the formats of tool calls have in common."""

from abc import ABC, abstractmethod
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass

from inference.text.chat import Json, Tool
from inference.text.speech import schemas
from inference.text.speech.parts import Arguments, CallStart, Text
from inference.text.speech.rules import ANY_TEXT, Rules
from inference.text.speech.scanner import Reading, Scanner, from_json, to_json

Tools = Mapping[str, Tool]  # by name


@dataclass(frozen=True)
class Allowed:
    """What a grammar lets an answer be."""

    tools: Sequence[Tool]
    most_calls: int
    prose: bool
    schema: Json | None  # ready to be enforced


class CallFormat(ABC):
    """By default an answer is prose, in which `opener` begins a call."""

    opener: str
    markers: tuple[str, ...]  # all that the parser must see, though they may be control tokens
    answer_header = ""  # what stands before the first word of even a plain answer

    def under_grammar(self) -> "CallFormat":
        """The format as its grammar has it, where a parser must know."""
        return self

    def read(self, scan: Scanner, tools: Tools) -> Reading[None]:
        while True:
            start = scan.at
            prose, marker = yield from scan.until(*([self.opener] if tools else []), into=Text, trim=bool(tools))
            if not marker:
                return
            body = scan.at
            if (yield from self.read_calls(scan, tools)):
                yield from scan.skip_space()
            else:
                scan.emit(Text, scan.text[start + len(prose) : body])
                scan.at = body

    @abstractmethod
    def read_calls(self, scan: Scanner, tools: Tools) -> Reading[bool]:
        """What follows the opener. False, with nothing emitted, if that is no call."""

    def answer_rule(self, rules: Rules, allowed: Allowed) -> str:
        calls = self.calls_rule(rules, allowed.tools, allowed.most_calls) if allowed.tools else ""
        if allowed.prose:
            return f"({rules.through(self.opener)} {calls})* {ANY_TEXT}"
        choices = [rules.json(allowed.schema)] if allowed.schema else []
        return rules.one_of([*choices, *[f"{rules.marker(self.opener)} {calls}"] * bool(calls)])

    @abstractmethod
    def calls_rule(self, rules: Rules, tools: Sequence[Tool], most: int) -> str:
        """What follows the first opener."""


def read_name(scan: Scanner) -> Reading[str]:
    yield from scan.skip_space()
    return (yield from scan.while_(lambda character: not character.isspace() and character not in '<>[]{}()"'))


def read_untagged(scan: Scanner, calls: Reading[bool] | None) -> Reading[None]:
    """Try for calls with no opener, at the start of an answer."""
    start = scan.at
    if calls and (yield from calls):
        yield from scan.skip_space()
    else:
        scan.at = start


def read_json_calls(scan: Scanner, names: Container[str] | None = None) -> Reading[bool]:
    """One {"name": …, "arguments": {…}}, or a list of them. `names` are the only ones that make it a call."""
    listed = yield from scan.take("[")
    if not (yield from _read_json_call(scan, names)):
        return False
    while True:
        end = scan.at
        yield from scan.take(",", ";")
        if not (yield from _read_json_call(scan, names)):
            scan.at = end
            break
    if listed:
        yield from scan.take("]")
    return True


def _read_json_call(scan: Scanner, names: Container[str] | None) -> Reading[bool]:
    """Arguments stream if the name came before them, as it nearly always does."""
    fields: dict[str, object] = {}
    started = False

    def name() -> str:
        value = fields.get("name")
        return value if isinstance(value, str) and (names is None or value in names) else ""

    going_on = yield from scan.take("{")
    while going_on and (yield from scan.skip_space()) == '"':
        key = from_json((yield from scan.json_text()))
        key = "arguments" if key == "parameters" else key
        if not (yield from scan.take(":")):
            break
        if key == "arguments" and name() and not started and (yield from scan.skip_space()) == "{":
            scan.emit(CallStart, name())
            started = True
            yield from scan.json_text(Arguments)
        else:
            fields[str(key)] = from_json((yield from scan.json_text()))
        going_on = yield from scan.take(",")
    closed = yield from scan.take("}")
    if started:
        return True
    # With no arguments it is a call only if a tag said so, and if it has nothing else that would be lost.
    bare = names is None and fields.keys() <= {"name", "type", "id"}
    arguments = fields.get("arguments", {} if bare else None)
    arguments = from_json(arguments) if isinstance(arguments, str) else arguments
    if not (closed and name() and isinstance(arguments, dict)):
        return False
    scan.emit(CallStart, name())
    scan.emit(Arguments, to_json(arguments))
    return True


def json_call_rule(rules: Rules, tools: Sequence[Tool], key: str = "arguments") -> str:
    def one(tool: Tool) -> str:
        head = rules.text(f'{{"name": {to_json(tool.name)}, "{key}": ')
        return f'{head} {rules.json(schemas.arguments_of(tool))} "}}"'

    return rules.one_of(map(one, tools))
