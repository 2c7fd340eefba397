"""A conversation, whichever dialect it came in and whichever template it is for."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

Json = dict[str, Any]


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    parameters: Json  # a JSON schema
    strict: bool = False  # the arguments of its calls must be enforced, in full


@dataclass(frozen=True)
class Call:
    name: str
    arguments: Json
    id: str = ""


@dataclass(frozen=True)
class Message:
    role: str  # system, user, assistant or tool
    content: str
    calls: tuple[Call, ...] = ()
    reasoning: str = ""
    call_id: str = ""  # these two say which call a tool's message answers; without them it is matched by order
    tool_name: str = ""


@dataclass(frozen=True)
class Chat:
    messages: tuple[Message, ...]
    tools: tuple[Tool, ...] = ()
    must_call: tuple[str, ...] = ()  # the answer has to be calls, of tools among these
    parallel_calls: bool = True
    think: bool | str | None = None  # whether to reason, or how hard; None leaves it to the model
    prefill: str = ""  # the start of the answer
    template_options: Mapping[str, Any] = field(default_factory=dict)
