"""JSON schemas as people write them, made into ones that llguidance enforces.

Where a schema must hold exactly, a change here only ever narrows it, so every answer is valid under the original.
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from typing import Any

from llguidance import LLMatcher

from inference.errors import PromptError
from inference.text.chat import Json, Tool

_MAPS = ("properties", "patternProperties", "$defs", "definitions")
_CHOICES = ("anyOf", "oneOf", "allOf")
_CHILDREN = (*_CHOICES, "items", "prefixItems", "additionalProperties", "additionalItems")
_FORMATS = ("date-time", "date", "time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_SAFE_NUMBER = 2**53 - 1  # llguidance refuses some larger bounds, and JavaScript rounds larger integers
_SAY_NOTHING: Json = {"uniqueItems": False, "propertyNames": {"type": "string"}}
# Given free whitespace, a small model can go on with it for ever. Given none, it cannot write as it learned to.
_INDENTED = {"whitespace_pattern": r" |\n[ \t]{0,20}"}
_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_LENIENT = {"lenient": True, "coerce_one_of": True}


def answer_of(schema: Json) -> Json:
    return _exact(schema, _INDENTED, "The answer's schema")


def _exact(schema: Json, layout: Mapping[str, object], what: str) -> Json:
    # As it stands first: closing the branches of a oneOf would hide that they overlap.
    for form in (_narrowed(schema, close=False), _narrowed(schema)):
        if problem := _problem(json.dumps(form | {"x-guidance": layout})):
            raise PromptError(f"{what} cannot be enforced: {problem}. Simplify it, or leave that part out.")
    return form | {"x-guidance": layout}


def arguments_of(tool: Tool) -> Json:
    """Unless the tool is strict, what cannot be enforced is let go: an agent's tools are seldom its user's to edit."""
    schema = {"type": "object"} | tool.parameters
    if "object" not in types_of(schema, schema):
        raise PromptError(f"The parameters of the tool {tool.name} must be a schema of type object. Wrap them in one.")
    if tool.strict:
        return _exact(schema | {"type": "object"}, _ONE_LINE, f"The schema of the strict tool {tool.name}")

    def works(attempt: Json) -> bool:
        return not _problem(json.dumps(attempt))

    options = {"type": "object", "x-guidance": _ONE_LINE | _LENIENT}
    if works(whole := _narrowed(schema) | options):
        return whole
    whole = _rewritten(whole, lambda node: {key: value for key, value in node.items() if key != "pattern"})
    if isinstance(properties := whole.get("properties"), dict):
        alone = {name: whole | {"properties": {name: node}, "required": [name]} for name, node in properties.items()}
        whole["properties"] = {name: node if works(alone[name]) else {} for name, node in properties.items()}
    return whole if works(whole) else options


def types_of(schema: object, root: Json, depth: int = 8) -> set[str]:
    """The JSON types that it names, through references and choices. None if it names none."""
    if not isinstance(schema, dict) or not depth:
        return set()
    if declared := schema.get("type"):
        return set(re.findall(r"\w+", str(declared).lower()))
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    if isinstance(values, list):
        return set(map(type_name, values))
    choices = [choice for key in _CHOICES if isinstance(schema.get(key), list) for choice in schema[key]]
    if "$ref" in schema:
        target: object = root
        for step in str(schema["$ref"]).split("/")[1:]:
            target = target.get(step) if isinstance(target, dict) else None
        choices.append(target)
    return {kind for choice in choices for kind in types_of(choice, root, depth - 1)}


def type_name(value: object) -> str:
    names = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
    return names.get(type(value), "null")


def fields_of(schema: Json) -> list[tuple[str, bool, Json]] | None:
    """Each property's name, whether it is required, and a schema that stands alone. None unless that says it all."""
    shared = {key: schema[key] for key in ("$defs", "definitions", "x-guidance") if key in schema}
    properties, required = schema.get("properties", {}), schema.get("required", ())
    others = schema.keys() & {*_CHOICES, "$ref", "patternProperties", "minProperties", "maxProperties", "enum", "const"}
    references = (str(node["$ref"]) for node in _nodes(schema) if "$ref" in node)
    if (
        others
        or schema.get("additionalProperties") is not False
        or not all(isinstance(node, dict) and re.fullmatch(r"[\w.-]+", name) for name, node in properties.items())
        or not all(reference.startswith(("#/$defs/", "#/definitions/")) for reference in references)
    ):
        return None
    return [(name, name in required, node | shared) for name, node in properties.items()]


def is_plain_string(schema: object) -> bool:
    """Whether any text will do, or else any of an enum's."""
    if not isinstance(schema, dict) or str(schema.get("type")).lower() != "string":
        return False
    shaping = {"pattern", "minLength", "maxLength", "const", "$ref", *_CHOICES}
    return not (schema.keys() & shaping) and schema.get("format") not in _FORMATS


def _narrowed(schema: Json, close: bool = True) -> Json:
    # Closing one of several schemas that describe the same object would shut out the others' properties.
    combined = any(
        len(node.keys() & {"properties", "$ref", *_CHOICES}) > 1
        or ("required" in node and node.keys() & {"$ref", *_CHOICES})
        or (isinstance(node.get("allOf"), list) and len(node["allOf"]) > 1)
        for node in _nodes(schema)
    )

    def narrow(node: Json) -> Json:
        node = {key: value for key, value in node.items() if key not in _SAY_NOTHING or value != _SAY_NOTHING[key]}
        node.pop("x-guidance", None)
        if isinstance(node.get("type"), str):  # Google's libraries write STRING, and Ollama's "string, null"
            first, *others = kinds = node["type"].lower().split(", ")
            node["type"] = kinds if others else first
        if node.get("format") not in _FORMATS:  # the others are only remarks
            node.pop("format", None)
        for key in node.keys() & {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}:
            if type(node[key]) in (int, float):
                node[key] = min(node[key], _SAFE_NUMBER) if "ax" in key else max(node[key], -_SAFE_NUMBER)
        properties, required = node.get("properties"), node.get("required", [])
        if (
            close
            and not combined
            and isinstance(properties, dict)
            and isinstance(required, list)
            and all(isinstance(name, str) and name in properties for name in required)
            and not node.keys() & {"patternProperties", "minProperties"}
        ):
            node.setdefault("additionalProperties", False)  # or a model may invent properties without end
        return node

    result: Json = _rewritten(schema, narrow)
    return result


def _rewritten(schema: Any, change: Callable[[Json], Json]) -> Any:
    if isinstance(schema, list):
        return [_rewritten(item, change) for item in schema]
    if not isinstance(schema, dict):
        return schema
    node = dict(schema)
    for key, value in schema.items():
        if key in _CHILDREN:
            node[key] = _rewritten(value, change)
        elif key in _MAPS and isinstance(value, dict):
            node[key] = {name: _rewritten(child, change) for name, child in value.items()}
    return change(node)


def _nodes(schema: Json) -> Iterator[Json]:
    found: list[Json] = []

    def note(node: Json) -> Json:
        found.append(node)
        return node

    _rewritten(schema, note)
    return iter(found)


@lru_cache(maxsize=256)  # an agent sends the same tools every turn
def _problem(schema: str) -> str:
    failed, messages = LLMatcher.validate_grammar_with_warnings(LLMatcher.grammar_from_lark(f"start: %json {schema}"))
    if not failed:
        return ""
    cause = re.split(r"\n +\d+ \| ", messages[0])[0].rpartition("JSON schema: ")[2].partition(". Enable")[0]
    return " ".join(cause.split())[:300].rstrip(".")
