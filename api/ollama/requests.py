"""Ollama's request bodies, and their translation to the internal request."""

import re
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, AliasChoices, Field

from api.body import Body
from api.errors import Failure, Kind
from api.fields import (
    ANY_OBJECT,
    Alternatives,
    Named,
    SamplingFields,
    Stops,
    Texts,
    choose_tools,
    only_text,
    thinking_of,
)
from api.openai.chat import ChatCall, ChatTool
from api.service import Infill, Request
from inference.text.chat import Chat, Json, Message


def _none(images: list[Any]) -> list[Any]:
    if images:
        raise only_text("an image")
    return images


Images = Annotated[list[Any], AfterValidator(_none)]


class ModelBody(Body):
    model: str = Field(min_length=1, validation_alias=AliasChoices("model", "name"))
    stream: bool = True


class Options(SamplingFields):
    """`num_ctx` and the others about loading are ignored: a client's wish must not reload the whole cluster."""

    num_predict: int = -1
    stop: Stops = Field(default_factory=list)
    repetition_penalty: float | None = Field(None, ge=0, le=100, alias="repeat_penalty")

    def sampling(self, choice: int = 0) -> dict[str, Any]:
        unset = {"seed": self.seed == -1, "repetition_penalty": (self.repetition_penalty or 0) < 0.01}
        return {name: value for name, value in super().sampling().items() if not unset.get(name)}


class AnswerBody(Named):
    stream: bool = True
    options: Options = Options.model_validate({})
    format: Literal["", "json"] | Json = ""
    think: bool | str | None = None
    keep_alive: float | str | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0

    @property
    def unloads(self) -> bool:
        return re.fullmatch(r"0+(\.0*)?(ms|s|m|h)?", str(self.keep_alive)) is not None

    def _chat(self, messages: list[Message], tools: list[ChatTool], prefill: str = "") -> Chat:
        offered, _ = choose_tools([tool.function.to_tool() for tool in tools], "auto", [])
        think = thinking_of(self.think) if isinstance(self.think, str) else self.think
        return Chat(tuple(messages), offered, think=think, prefill=prefill)

    def _request(self, prompt: Chat | Infill | str) -> Request:
        options, schema = self.options, self.format if isinstance(self.format, dict) else ANY_OBJECT
        return Request(
            self.model_name,
            prompt,
            options.num_predict if options.num_predict > 0 else None,
            tuple(options.stop),
            options.sampling(),
            schema if self.format else None,
            self.top_logprobs if self.logprobs else None,
        )


class OllamaMessage(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str = ""
    thinking: str = ""
    images: Images = Field(default_factory=list)
    tool_calls: list[ChatCall] = Field(default_factory=list)
    tool_name: str = ""
    tool_call_id: str = ""

    def to_message(self) -> Message:
        calls = tuple(call.to_call() for call in self.tool_calls if self.role == "assistant")
        role = "system" if self.role == "developer" else self.role
        return Message(role, self.content, calls, self.thinking, self.tool_call_id, self.tool_name)


class OllamaChatBody(AnswerBody):
    messages: list[OllamaMessage] = Field(default_factory=list)
    tools: list[ChatTool] = Field(default_factory=list)

    def to_request(self) -> Request | None:
        """None where the model is only to be loaded or unloaded."""
        if not (messages := [message.to_message() for message in self.messages]):
            return None
        begun = len(messages) > 1 and messages[-1].role == "assistant" and not messages[-1].calls
        prefill = messages.pop().content if begun else ""
        return self._request(self._chat(messages, self.tools, prefill))


class GenerateBody(AnswerBody):
    UNSUPPORTED: ClassVar[dict[str, tuple[Any, ...]]] = {"context": ([],)}

    prompt: str = ""
    suffix: str = ""
    system: str = ""
    template: str = ""
    raw: bool = False
    images: Images = Field(default_factory=list)

    def to_request(self) -> Request | None:
        if self.template and not re.fullmatch(r"{{\s*\.Prompt\s*}}", self.template):
            raise Failure(Kind.INVALID, "template: Not supported by this node. Fill it in, and set raw.", "template")
        if self.suffix:
            return self._request(Infill(self.prompt, self.suffix))
        if not self.prompt:
            return None
        messages = [*[Message("system", self.system)] * bool(self.system), Message("user", self.prompt)]
        return self._request(self.prompt if self.raw or self.template else self._chat(messages, []))


class EmbedBody(Named):
    input: Texts = Field(default_factory=list)
    truncate: bool = False  # Ollama's own default cuts a long text without a word
    dimensions: int | None = Field(None, ge=0)


class OldEmbedBody(Named):
    prompt: str = ""
