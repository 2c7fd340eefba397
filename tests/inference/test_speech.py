"""Each format's parser on answers as models write them, and on whatever its own grammar lets through."""

import json
import random
from dataclasses import replace
from itertools import pairwise

import jsonschema
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from api.transcript import Transcript
from inference.constraints import Constraints
from inference.errors import PromptError
from inference.request import Draw, Grammar, Lexicon, Sampling
from inference.text.chat import Chat, Tool
from inference.text.speech import gemma
from inference.text.speech.harmony import Harmony
from inference.text.speech.hermes import Hermes
from inference.text.speech.llama3 import Llama3
from inference.text.speech.mistral import Mistral
from inference.text.speech.qwen_xml import QwenXml
from inference.text.speech.style import Parser, Style
from inference.text.speech.thinking import TAGS

PROPERTIES = {
    "s": {"type": "string"},
    "n": {"type": "integer"},
    "o": {"type": "object"},
    "b": {"type": "boolean"},
    "id": {"$ref": "#/properties/s"},
    "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
}
CHAT = Chat((), (Tool("f", "", {"type": "object", "properties": PROPERTIES}), Tool("g.h", "", {})))
FORMATS = {
    "hermes": Hermes(),
    "xml": QwenXml(),
    "llama": Llama3(),
    "mistral": Mistral(as_list=True),
    "mistral 11": Mistral(as_list=False, with_id=True),
    "mistral 13": Mistral(as_list=False),
    "gemma": gemma.GEMMA_4,
    "function gemma": gemma.FUNCTION_GEMMA,
    "harmony": Harmony(),
}
HARD = {"s": 'a "}</tool_call>\n\\ é', "n": -1, "o": {"k": [1.5, None, True]}}
J = json.dumps(HARD, ensure_ascii=False)
F, G = ("f", HARD), ("g.h", {})
XML = (
    f"<tool_call>\n<function=f>\n<parameter=s>\n{HARD['s']}\n</parameter>\n<parameter=n>\n-1\n</parameter>\n"
    '<parameter=o>\n{"k": [1.5, null, true]}\n</parameter>\n</function>\n</tool_call>'
)
ANSWERS = [
    ("hermes", "  Just <b>text</b> <tool \n", ["  Just <b>text</b> <tool \n"]),
    (
        "hermes",
        f'<think>\nHm <tool_call>\n</think>\n\nSure.\n<tool_call>\n{{"name": "f", "arguments": {J}}}\n</tool_call>\n'
        '<tool_call>{"name":"g.h"}</tool_call>\nDone',
        [{"Hm <tool_call>"}, "Sure.", F, G, "Done"],
    ),
    ("hermes", f'<tool_call>[{{"arguments": {J}, "name": "f"}}, {{"name": "g.h", "arguments": "{{}}"}}]', [F, G]),
    ("hermes", "Write \n<tool_call> and {then} <think>", ["Write \n<tool_call> and {then} <think>"]),
    ("hermes", '<tool_call>{"name": "f", "arguments": {"n": 1</tool_call>Oops', [("f", None), "Oops"]),
    ("hermes", f'{{"name": "f", "arguments": {J}}}\n', [F]),
    ("hermes", '[{"name": "Bob"}]', ['[{"name": "Bob"}]']),
    ("hermes", '{"name": "f", "why": 1}', ['{"name": "f", "why": 1}']),
    ("hermes", '<tool_call>{"name": "f", "args": {}}', ['<tool_call>{"name": "f", "args": {}}']),
    (
        "xml",
        '<tool_call><function=f><parameter=maybe>"C:\\new"</parameter><parameter=id>12</parameter></function>',
        [("f", {"maybe": '"C:\\new"', "id": "12"})],
    ),
    ("hermes", "<think>never ends ", [{"never ends "}]),
    ("hermes", "<think>\n\n</think>\n\nHi", ["Hi"]),
    ("xml", f"Look:\n\n{XML}\n<tool_call>\n<function=g.h>\n</function>\n</tool_call>", ["Look:", F, G]),
    (
        "xml",
        "<tool_call><function=f><parameter=s>\n 12\n\n</parameter><parameter=b>True</parameter>"
        "<parameter=maybe>\n12\n</parameter><parameter=other>\nNaN\n</parameter></function>",
        [("f", {"s": " 12\n", "b": True, "maybe": "12", "other": "NaN"})],
    ),
    ("xml", "<tool_call>\n<function=f>\n<parameter=s>\ncut of", [("f", None)]),
    ("llama", f'{{"name": "f", "parameters": {J}}}; {{"type": "function", "name": "g.h", "parameters": {{}}}}', [F, G]),
    ("llama", f'<|python_tag|>{{"name": "f", "parameters": {J}}}', [F]),
    ("llama", f"<function=f>{J}</function>", [F]),
    ("llama", ' {"name": "Bob", "parameters": {}} is JSON', [' {"name": "Bob", "parameters": {}} is JSON']),
    ("mistral", f'[TOOL_CALLS] [{{"name": "f", "arguments": {J}, "id": "a1b2c3d4e"}}, {{"name": "g.h"}}]', [F, G]),
    (
        "mistral",
        f"[THINK]Hm[/THINK]Ok[TOOL_CALLS]f[ARGS]{J}[TOOL_CALLS]g.h[CALL_ID]a1b2c3d4e[ARGS]{{}}",
        [{"Hm"}, "Ok", F, G],
    ),
    (
        "gemma",
        f'<|channel>thought\nHm\n<channel|><|tool_call>call:f{{s:<|"|>{HARD["s"]}<|"|>,n:-1,o:{{k:[1.5,None,true]}}}}'
        "<tool_call|><|tool_call>call:g.h{}<tool_call|>",
        [{"Hm"}, F, G],
    ),
    ("function gemma", "<start_function_call>call:f{s:<escape>a,b<escape>}<end_function_call>", [("f", {"s": "a,b"})]),
    (
        "harmony",
        "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>final<|message|>Hi",
        [{"Hm"}, "Hi"],
    ),
    (
        "harmony",
        "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
        f"<|channel|>commentary to=functions.f <|constrain|>json<|message|>{J}",
        ["Wait.", F],
    ),
    ("harmony", " to=functions.g.h<|channel|>commentary json<|message|>{}", [G]),
    ("harmony", "No header", ["No header"]),
]


def blocks(style, pieces, chat=CHAT):
    parser, answer = Parser(style, chat), Transcript(None)
    for part in [*(part for piece in pieces for part in parser.push(piece)), *parser.push("", last=True)]:
        answer.add(part)
    return answer.blocks


def meaning(found):
    """Text as itself, reasoning in a set, and a call as its name and arguments."""
    return [(b.name, b.arguments) if b.kind == "call" else b.text if b.kind == "text" else {b.text} for b in found]


@pytest.mark.parametrize(("name", "text", "expected"), ANSWERS, ids=[name for name, _, _ in ANSWERS])
def test_an_answer_is_read_whole_and_a_character_at_a_time(name, text, expected):
    assert meaning(blocks(Style(FORMATS[name]), [text])) == meaning(blocks(Style(FORMATS[name]), text)) == expected


@st.composite
def mangled(draw):
    """A real answer with stretches cut out and markers put in, and the places at which its stream is divided."""
    name, text, _ = draw(st.sampled_from(ANSWERS))
    scraps = st.sampled_from([*Style(FORMATS[name]).markers(CHAT), *'{}[]<>":,\\ \n', ""])
    for place, length, scrap in draw(
        st.lists(st.tuples(st.integers(0, len(text)), st.integers(0, 9), scraps), max_size=3)
    ):
        text = text[:place] + scrap + text[place + length :]
    text = text[: draw(st.just(len(text)) | st.integers(0, len(text)))]
    return name, text, sorted(draw(st.lists(st.integers(0, len(text)))))


@settings(max_examples=1000)
@given(mangled())
def test_the_result_does_not_depend_on_where_the_stream_is_cut(case):
    name, text, cuts = case
    ways = ([text], text, [text[a:b] for a, b in pairwise([0, *cuts, len(text)])])
    whole, *others = ([(b.kind, b.name, b.text) for b in blocks(Style(FORMATS[name]), pieces)] for pieces in ways)
    assert others == [whole, whole]


@pytest.mark.parametrize("name", ["hermes", "xml", "llama", "mistral", "gemma", "harmony"])
def test_arguments_stream_before_the_call_is_over(name):
    text = next(text for other, text, expected in ANSWERS if other == name and F in expected and "é" in text)
    *_, last = Parser(Style(FORMATS[name]), CHAT).push(text[: text.index("é")])
    assert last.text.endswith("\\\\ ")


def test_without_tools_a_call_is_text_and_a_prompt_may_have_opened_the_reasoning():
    text = '<tool_call>{"name": "f"}</tool_call> '
    assert meaning(blocks(Style(Hermes()), text, Chat(()))) == [text]
    assert meaning(blocks(Style(Hermes(), opening="<think>"), "Hm\n</think>\n\nHi")) == [{"Hm"}, "Hi"]


STRICT = {
    "type": "object",
    "$defs": {"Point": {"type": "object", "properties": {"x": {"type": "number"}}, "required": ["x"]}},
    "properties": {
        "Zone": {"type": "string", "enum": ["north", "1"]},
        "text": {"type": "string", "format": "path"},
        "code": {"type": "string", "pattern": "^[0-9]{3}$"},
        "count": {"type": "integer", "minimum": -9007199254740991, "maximum": 2**64},
        "points": {"type": "array", "items": {"$ref": "#/$defs/Point"}, "maxItems": 2, "uniqueItems": False},
        "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    },
    "required": ["text", "code"],
}
EITHER = {"anyOf": [{"properties": {key: {"type": "boolean"}}, "required": [key]} for key in "ab"]}
TOOLS = (
    Tool("f", "", STRICT, strict=True),
    Tool("either", "", EITHER, strict=True),
    Tool("none", "", {"properties": {}}),
)


def wander(style, chat, schema, as_controls, seeds):
    """Answers of a model that chooses at random among the tokens that the grammar allows."""
    markers = sorted(style.markers(chat))
    spellings = [*map(chr, range(32, 127)), "\n", "é", "</parameter>", *markers, ""]
    controls = {marker: spellings.index(marker, 98) for marker in markers} if as_controls else {}
    pieces = tuple(b"" if token in controls.values() else text.encode() for token, text in enumerate(spellings))
    weights = np.array([25.0 if len(text) != 1 or text in '"}],' else 1.0 for text in spellings])
    (constraints := Constraints()).learn(Lexicon("id", pieces))
    grammar, end = Grammar(style.grammar(chat, schema, controls), "id"), len(spellings) - 1
    for seed in range(seeds):
        rng, tokens = random.Random(seed), [0]
        while tokens[-1] != end:
            draw = Draw(tuple(tokens), 1, Sampling(), grammar=grammar, end_tokens=frozenset({end}), sequence=seed)
            tokens += rng.choices(range(end + 1), weights * constraints.allowed(draw, end + 1))
        yield blocks(
            replace(style, calls=style.calls.under_grammar()), [spellings[token] for token in tokens[1:]], chat
        )


@pytest.mark.parametrize(
    ("name", "as_controls"), [*((n, True) for n in FORMATS), *((n, False) for n in [*FORMATS][:-1])]
)
def test_whatever_a_grammar_allows_is_read_as_valid_calls(name, as_controls):
    thinking = None if name == "harmony" else TAGS[2 if "gemma" in name else 0]
    chat, called = Chat((), TOOLS, must_call=("f", "either", "none")), set()
    for answer in wander(Style(FORMATS[name], thinking), chat, None, as_controls, seeds=25):
        calls = [block for block in answer if block.kind != "reasoning"]
        assert calls and all(call.kind == "call" for call in calls)
        for call in (call for call in calls if call.kind == "call"):
            jsonschema.validate(call.arguments, {"type": "object"} | {t.name: t.parameters for t in TOOLS}[call.name])
            called.add(call.name)
    assert called == {"f", "either", "none"}


@pytest.mark.parametrize("name", FORMATS)
def test_one_named_call_or_a_schema_or_the_models_own_choice(name):
    style = Style(FORMATS[name], *(() if name == "harmony" else (TAGS[0], "<think>")))

    def kinds(chat, schema):
        answers = list(wander(style, chat, schema, True, seeds=30))
        for block in (block for answer in answers for block in answer if block.kind == "text" and schema):
            jsonschema.validate(json.loads(block.text), schema)
        return {tuple(b.name or b.kind for b in answer if b.kind != "reasoning") for answer in answers}

    assert kinds(Chat((), TOOLS, ("either",), parallel_calls=False), None) == {("either",)}
    assert kinds(Chat(()), STRICT) == {("text",)}
    assert kinds(Chat((), TOOLS[1:2], parallel_calls=False), STRICT) == {("text",), ("either",)}
    assert {"text", "either"} == {kind for answer in kinds(Chat((), TOOLS[1:2]), None) for kind in answer}


def test_a_model_that_knows_its_tools_is_left_free_unless_one_is_strict():
    assert Style(Hermes()).grammar(CHAT, None, {}) is None
    assert Style(Hermes(), taught=True).grammar(CHAT, None, {}) and Style(Hermes()).grammar(Chat((), TOOLS), None, {})


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "string", "pattern": "^(?!a)"}, "look-around"),
        ({"$ref": "#/nowhere"}, "nowhere"),
        ({"type": "string", "minLength": 3, "maxLength": 2}, "unsatisfiable"),
        ({"type": "text"}, "text"),
        (
            {
                "oneOf": [
                    {"properties": {k: {"const": 1} for k in ks}, "required": [*ks], "type": "object"}
                    for ks in ("a", "ab")
                ]
            },
            "oneOf",
        ),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_name_but_for_an_ordinary_tool(schema, words):
    parameters = {"type": "object", "properties": {"a": schema, "b": {"const": 1}}, "required": ["a", "b"]}
    with pytest.raises(PromptError, match=f"schema cannot be enforced: .*{words}"):
        Style(Hermes()).grammar(Chat(()), parameters, {})
    with pytest.raises(PromptError, match="strict tool f"):
        Style(Hermes()).grammar(Chat((), (Tool("f", "", parameters, strict=True),)), None, {})
    for (call,) in wander(Style(Hermes()), Chat((), (Tool("f", "", parameters),), ("f",), False), None, False, 2):
        assert call.arguments["b"] == 1


def test_a_schema_in_several_parts_keeps_the_properties_of_each():
    schema = {"allOf": [{"type": "object", "properties": {key: {"const": 1}}, "required": [key]} for key in "ab"]}
    for (text,) in wander(Style(Hermes()), Chat(()), schema, False, 3):
        jsonschema.validate(json.loads(text.text), schema)


@pytest.mark.parametrize(
    ("schema", "start", "length"),
    [
        ({"type": "number"}, "[1.", 32),
        ({"type": "string"}, '["', 50),
        ({"pattern": "^[0-9A-Z]{60}$"}, '["', 50),
    ],
)
def test_a_model_that_loves_zeros_ends_its_number_but_may_fill_a_string(schema, start, length):
    (constraints := Constraints()).learn(Lexicon("id", tuple(bytes([byte]) for byte in range(128))))
    grammar, text = Grammar(Style(Hermes()).grammar(Chat(()), {"items": schema}, {}), "id"), b" " + start.encode()
    while text.count(b"0") < 50 and constraints.allowed(Draw(tuple(text), 1, Sampling(), grammar=grammar), 128)[48]:
        text += b"0"
    assert text.count(b"0") == length
