"""Parts of a request that several dialects write alike."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field, model_validator

from api import limits
from api.body import Body, is_too_deep, whole_characters
from api.errors import Failure, Kind
from inference.text.chat import Json, Tool
from inference.text.speech.scanner import from_json

ANY_OBJECT: Json = {"type": "object"}
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal", "summary_text", "reasoning_text")


def only_text(what: object) -> ValueError:
    return ValueError(f"This node takes only text, and {what!r} is not supported. Leave it out")


def listed(item: type) -> BeforeValidator:
    """One string may stand for a list of it."""
    return BeforeValidator(lambda v: [v] if isinstance(v, str) else v, json_schema_input_type=str | list[item])  # type: ignore[valid-type]


def typed(model: type[Body]) -> BeforeValidator:
    """A word may stand for an object of that type."""
    return BeforeValidator(lambda v: {"type": v} if isinstance(v, str) else v, json_schema_input_type=str | model)


class TextPart(Body):
    type: str = "text"
    text: str

    @model_validator(mode="before")
    @classmethod
    def _is_text(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return {"text": data}
        if (kind := data.get("type") or "text") not in _TEXT_PARTS:
            raise only_text(kind)
        return {"text": data.get("refusal")} if kind == "refusal" else data


Content = Annotated[list[TextPart], listed(TextPart)]
Stops = Annotated[list[Annotated[str, Field(max_length=1024)]], Field(max_length=64), listed(str)]
Texts = Annotated[list[str], Field(max_length=limits.CHOICES), listed(str)]
Limit = Annotated[Annotated[int, Field(ge=1)] | None, BeforeValidator(lambda value: None if value == -1 else value)]
Alternatives = Annotated[int, Field(ge=0, le=20)]
ToolName = Annotated[str, Field(min_length=1, max_length=256)]


def text_of(content: list[TextPart]) -> str:
    return "\n".join(part.text for part in content)


def arguments_of(arguments: Json | str) -> Json:
    """Templates need an object. What a model once wrote wrongly comes back in the history, and is kept as text."""
    value = from_json(arguments or "{}") if isinstance(arguments, str) else arguments
    sound = isinstance(value, dict) and not is_too_deep(value)
    return dict(whole_characters(value)) if sound else {"arguments": arguments}


def thinking_of(effort: str | None) -> bool | str | None:
    """Templates that take an effort know low, medium and high."""
    beyond: dict[str | None, bool | str] = {"none": False, "minimal": False, "xhigh": "high", "max": "high"}
    return beyond.get(effort, effort)


def choose_tools(tools: list[Tool], mode: str, names: list[str]) -> tuple[tuple[Tool, ...], tuple[str, ...]]:
    """`Chat.tools` and `Chat.must_call`. `mode` is none, auto or required. Any `names` narrow the choice."""
    offered = [tool.name for tool in tools]
    if len(tools) > limits.TOOLS:
        raise Failure(Kind.INVALID, f"tools: The limit is {limits.TOOLS}. Send fewer.", "tools")
    if unknown := [name for name in names if name not in offered]:
        raise Failure(Kind.INVALID, f"tool_choice: {unknown[0]!r} is not among the tools. Add it there.", "tool_choice")
    if mode != "required":
        return tuple(tool for tool in tools if mode == "auto" and tool.name in (names or offered)), ()
    if not tools:
        raise Failure(Kind.INVALID, "tool_choice: A call is required, but no tool is given. Add one.", "tool_choice")
    return tuple(tools), tuple(names or offered)


class Function(Body):
    name: ToolName
    description: str = ""
    parameters: Json = Field(default_factory=dict)
    strict: bool = False

    def to_tool(self) -> Tool:
        return Tool(self.name, self.description, self.parameters or {"type": "object", "properties": {}}, self.strict)


class SamplingFields(Body):
    seed: int | None = None
    temperature: float | None = Field(None, ge=0, le=100)
    top_k: int | None = Field(None, ge=-1, lt=2**63)
    top_p: float | None = Field(None, ge=0, le=1)
    min_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)

    def sampling(self, choice: int = 0) -> dict[str, Any]:
        sampling = self.model_dump(include=set(SamplingFields.model_fields), exclude_none=True)
        if self.top_k == -1:  # other servers' way to turn it off
            sampling["top_k"] = 0
        if self.seed is not None:
            sampling["seed"] = (self.seed + choice) % 2**64
        return sampling


class Named(Body):
    model: str = ""

    @property
    def model_name(self) -> str | None:
        return self.model.strip() or None
