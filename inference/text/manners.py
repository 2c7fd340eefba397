"""What a chat template can do. Its source does not say, so it is given small conversations and watched."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from inference.errors import PromptError, SlowTemplateError
from inference.text.chat import Json
from inference.text.speech import gemma, hermes, mistral
from inference.text.speech.calls import CallFormat
from inference.text.speech.harmony import Harmony
from inference.text.speech.llama3 import Llama3
from inference.text.speech.qwen_xml import QwenXml

# Each format, by how a call of the tool `probe1` looks in it.
_FORMATS: dict[str, CallFormat] = {
    r"to=functions\.probe1": Harmony(),
    r"<tool_call>\s*<function=probe1>": QwenXml(),
    r'<tool_call>\s*\[?{\s*"name":\s*"probe1"': hermes.Hermes(),
    r"\[TOOL_CALLS\]probe1\[CALL_ID\]": mistral.Mistral(as_list=False, with_id=True),
    r"\[TOOL_CALLS\]probe1\[ARGS\]": mistral.Mistral(as_list=False),
    r"\[TOOL_CALLS\]\s*\[": mistral.Mistral(as_list=True),
    r"<\|tool_call>call:probe1": gemma.GEMMA_4,
    r"<start_function_call>call:probe1": gemma.FUNCTION_GEMMA,
    r'{"name": "probe1", "parameters"': Llama3(),
}
_PARAMETERS = {"type": "object", "properties": {"a": {"type": "string", "description": "b"}}, "required": ["a"]}
_TOOLS = [{"type": "function", "function": {"name": "probe0", "description": "c", "parameters": _PARAMETERS}}]


@dataclass(frozen=True)
class Manners:
    calls: CallFormat
    lists_tools: bool  # and the model was trained to call them in that format
    writes_calls: bool  # and their results
    parallel_calls: bool
    text_beside_calls: bool
    first_system: bool
    system_with_calls: bool  # it is kept when the last message is a result
    later_system: bool  # in its place
    must_alternate: bool


def find_manners(write: Callable[[Sequence[Json], Sequence[Json] | None], str]) -> Manners:
    def shown(*turns: Json, tools: Sequence[Json] | None = None) -> str:
        try:
            return write(turns, tools)
        except SlowTemplateError:
            raise
        except PromptError:
            return "" if tools else shown(*turns, tools=_TOOLS)  # a template for tools may need some

    def say(role: str, number: int) -> Json:
        return {"role": role, "content": f"words{number}"}

    def round_trip(count: int, text: str = "", before: Sequence[Json] = (), after: Sequence[Json] = ()) -> str:
        ids = {f"probe{number}": f"abcdefgh{number}" for number in range(1, count + 1)}
        calls = [
            {"id": i, "type": "function", "function": {"name": n, "arguments": {"a": "b"}}} for n, i in ids.items()
        ]
        results = [{"role": "tool", "content": f"gave{i}", "tool_call_id": i, "name": n} for n, i in ids.items()]
        turn = {"role": "assistant", "content": text, "tool_calls": calls}
        return shown(*before, say("user", 0), turn, *results, *after, tools=_TOOLS)

    called, listing = round_trip(1), shown(say("user", 0), tools=_TOOLS)
    known = next((form for sign, form in _FORMATS.items() if re.search(sign, called)), None)
    writes_calls = known is not None and "gaveabcdefgh1" in called
    later = shown(say("system", 0), say("user", 1), say("assistant", 2), say("system", 3), say("user", 4))
    return Manners(
        calls=known or (Harmony() if Harmony.answer_header in later else hermes.Hermes()),
        lists_tools="probe0" in listing and (known is not None or ("probe1" not in called and hermes.OPEN in listing)),
        writes_calls=writes_calls,
        parallel_calls=round_trip(2).count("probe2") >= called.count("probe1"),
        text_beside_calls=bool(round_trip(1, text="words1")),
        first_system="words0" in shown(say("system", 0), say("user", 1)),
        system_with_calls=not writes_calls or "words9" in round_trip(1, before=[say("system", 9)]),
        later_system=0 <= later.find("words0") < later.find("words2") < later.find("words3"),
        must_alternate=not shown(say("user", 0), say("user", 1))
        or (writes_calls and not round_trip(1, after=[say("user", 1)])),
    )
