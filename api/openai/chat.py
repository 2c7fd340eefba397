"""/v1/chat/completions."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AliasChoices, BeforeValidator, Field, model_validator

from api.body import Body
from api.delivery import Frames
from api.fields import (
    ANY_OBJECT,
    Alternatives,
    Content,
    Function,
    Limit,
    ToolName,
    arguments_of,
    choose_tools,
    text_of,
    thinking_of,
    typed,
)
from api.openai.choices import Choice, ChoicesBody, ChoicesReply
from api.service import Event, Finished, Request, Started
from api.transcript import Block, logprobs_of
from inference.text.chat import Call, Chat, Json, Message
from inference.text.speech.parts import Arguments, CallStart, Reasoning, Text


class CalledFunction(Body):
    name: ToolName
    arguments: str | Json = ""


class ChatCall(Body):
    id: str = ""
    function: CalledFunction

    def to_call(self) -> Call:
        return Call(self.function.name, arguments_of(self.function.arguments), self.id)


class ChatMessage(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content
    reasoning_content: Annotated[str, BeforeValidator(lambda value: value if isinstance(value, str) else "")] = Field(
        "", validation_alias=AliasChoices("reasoning_content", "reasoning")
    )
    tool_calls: list[ChatCall] = Field(default_factory=list)
    function_call: CalledFunction | None = None  # the older form
    tool_call_id: str = ""
    name: str = ""

    @model_validator(mode="before")
    @classmethod
    def _may_be_silent(cls, data: Any) -> Any:
        silent = isinstance(data, dict) and data.get("role") in ("assistant", "tool") and data.get("content") is None
        return {**data, "content": ""} if silent else data

    def to_message(self) -> Message:
        role, text = "system" if self.role == "developer" else self.role, text_of(self.content)
        if role == "assistant":
            calls = self.tool_calls + ([ChatCall(function=self.function_call)] if self.function_call else [])
            return Message(role, text, tuple(call.to_call() for call in calls), self.reasoning_content)
        return Message(role, text, call_id=self.tool_call_id, tool_name=self.name if role == "tool" else "")


class ChatTool(Body):
    type: Literal["function"] = "function"
    function: Function


class AllowedTools(Body):
    mode: Literal["auto", "required"]
    tools: list[ChatTool]


class ChatToolChoice(Body):
    type: Literal["none", "auto", "required", "function", "allowed_tools"] = "function"
    function: Function | None = None
    allowed_tools: AllowedTools | None = None

    def mode_and_names(self) -> tuple[str, list[str]]:
        if self.allowed_tools:
            return self.allowed_tools.mode, [tool.function.name for tool in self.allowed_tools.tools]
        named = [self.function.name] if self.function else []
        return self.type if self.type in ("none", "auto") else "required", named


class NamedSchema(Body):
    shape: Json = Field(default_factory=lambda: ANY_OBJECT, alias="schema")


class ResponseFormat(NamedSchema):
    """llama.cpp's clients put the schema beside the type."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _has_its_schema(self) -> "ResponseFormat":
        if self.type == "json_schema" and "shape" not in (self.json_schema or self).model_fields_set:
            raise ValueError("The type json_schema needs a schema. Give one, or use json_object")
        return self

    def to_schema(self) -> Json | None:
        return None if self.type == "text" else (self.json_schema or self).shape


class ChatBody(ChoicesBody):
    UNSUPPORTED: ClassVar[dict[str, tuple[Any, ...]]] = {
        "functions": ([],),
        "audio": (),
        "modalities": (["text"], []),
        "web_search_options": (),
        "echo": (False,),
        "suffix": ("",),
    }

    messages: list[ChatMessage] = Field(min_length=1)
    max_tokens: Limit = None
    max_completion_tokens: Limit = None
    tools: list[ChatTool] = Field(default_factory=list)
    tool_choice: Annotated[ChatToolChoice, typed(ChatToolChoice)] = ChatToolChoice(type="auto")
    parallel_tool_calls: bool = True
    response_format: ResponseFormat = ResponseFormat()
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    reasoning_effort: str | None = None
    chat_template_kwargs: Json = Field(default_factory=dict)

    def to_requests(self) -> list[Request]:
        tools = [tool.function.to_tool() for tool in self.tools]
        chat = Chat(
            tuple(message.to_message() for message in self.messages),
            *choose_tools(tools, *self.tool_choice.mode_and_names()),
            parallel_calls=self.parallel_tool_calls and not self.tool_choice.function,
            think=thinking_of(self.reasoning_effort),
            template_options=self.chat_template_kwargs,
        )
        limit, schema = self.max_completion_tokens or self.max_tokens, self.response_format.to_schema()
        alternatives = self.top_logprobs if self.logprobs or self.top_logprobs else None
        return [
            Request(self.model_name, chat, limit, tuple(self.stop), self.sampling(choice), schema, alternatives)
            for choice in range(self.n)
        ]


class ChatReply(ChoicesReply):
    """The role, and a call's id and name, are sent once: clients concatenate repeats."""

    prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(self, body: ChatBody, requests: Sequence[Request]) -> None:
        super().__init__(body, requests)
        self._introduced: set[int] = set()
        self._open = set(range(len(requests)))

    def take(self, event: Choice) -> Frames:
        (index, happening), frames = event, super().take(event)
        if isinstance(happening, Finished):
            self._open.discard(index)
        if isinstance(happening, Started) and happening.warning and isinstance(frames[0], dict):
            frames[0]["warning"] = happening.warning
        return frames

    def beat(self) -> Frames:
        """A comment would not reset LangChain's timer."""
        return [self.chunk(index, {"delta": self._role(index)}) for index in sorted(self._open)[:1]]

    def pieces(self, index: int, event: Event) -> list[Json]:
        calls = self.answers[index].calls
        match event:
            case Started() | Finished():
                return [{"delta": self._role(index)}]
            case Text(text):
                return [{"delta": {"content": text}}]
            case Reasoning(text):
                return [{"delta": {"reasoning_content": text}}]
            case CallStart():
                return [{"delta": {"tool_calls": [{"index": len(calls) - 1, **_call(calls[-1])}]}}]
            case Arguments(text):
                return [{"delta": {"tool_calls": [{"index": len(calls) - 1, "function": {"arguments": text}}]}}]
        return []

    def content(self, index: int) -> Json:
        answer = self.answers[index]
        message: Json = {"role": "assistant", "content": answer.joined("text")}
        if reasoning := answer.joined("reasoning"):
            message["reasoning_content"] = reasoning
        if answer.calls:
            message |= {"content": message["content"] or None, "tool_calls": list(map(_call, answer.calls))}
        return {"message": message}

    def logprobs(self, index: int, first: int) -> Json:
        return {"content": logprobs_of(self.answers[index].scores[first:]), "refusal": None}

    def _role(self, index: int) -> Json:
        known = index in self._introduced
        self._introduced.add(index)
        return {} if known else {"role": "assistant", "content": ""}


def _call(block: Block) -> Json:
    return {"id": f"call_{block.key}", "type": "function", "function": {"name": block.name, "arguments": block.text}}
