"""OpenAI request bodies, and their translation to the internal request."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, PlainValidator, model_validator

from api.body import Body
from api.errors import Failure, Kind
from api.service import Chat, Request
from inference.text.template import Message


def _text_of(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    texts = []
    for part in content:
        kind = part.get("type", "text") if isinstance(part, dict) else None
        if kind not in ("text", "input_text", "output_text") or not isinstance(part.get("text"), str):
            raise ValueError(f'Only text is supported, as {{"type": "text", "text": "..."}}; this part is {kind!r}')
        texts.append(part["text"])
    return "\n".join(texts)


def _one_prompt(prompt: Any) -> str | tuple[int, ...]:
    if isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], str | list):
        prompt = prompt[0]
    if isinstance(prompt, str):
        return prompt
    if isinstance(prompt, list) and all(type(token) is int for token in prompt):
        return tuple(prompt)
    raise ValueError("Give one string or one list of token ids, and send one request for each prompt")


_Limit = Annotated[int | None, Field(ge=1), BeforeValidator(lambda value: None if value == -1 else value)]
_Stops = Annotated[
    list[Annotated[str, Field(max_length=1024)]],
    Field(max_length=64),
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
]


class _StreamOptions(Body):
    include_usage: bool = False


class _Sampling(Body):
    seed: int | None = None
    temperature: float | None = Field(None, ge=0, le=100)
    top_k: int | None = Field(None, ge=-1, lt=2**63)
    top_p: float | None = Field(None, ge=0, le=1)
    min_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)


class GenerationBody(_Sampling):
    # Fields that would change the answer and are not implemented, with the values that ask for nothing.
    UNSUPPORTED: ClassVar[dict[str, tuple[Any, ...]]] = {
        "n": (1,),
        "best_of": (1,),
        "logprobs": (False,),
        "top_logprobs": (0,),
        "logit_bias": ({},),
        "echo": (False,),
        "suffix": ("",),
        "tools": ([],),
        "functions": ([],),
        "tool_choice": ("none", "auto"),
        "response_format": ({"type": "text"}, {}),
    }

    model: str = ""
    stop: _Stops = Field(default_factory=list)
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, data: dict[str, Any]) -> dict[str, Any]:
        for name, harmless in cls.UNSUPPORTED.items():
            if data.get(name) is not None and data[name] not in harmless:
                raise Failure(Kind.INVALID, f"{name}: Not supported by this node. Leave it out.", name)
        return data

    def _request(self, prompt: Chat | str | tuple[int, ...], max_tokens: int | None) -> Request:
        sampling = self.model_dump(include=set(_Sampling.model_fields), exclude_none=True)
        if self.top_k == -1:  # other servers' way to turn it off
            sampling["top_k"] = 0
        if self.seed is not None:
            sampling["seed"] = self.seed % 2**64
        return Request(self.model.strip() or None, prompt, max_tokens, tuple(self.stop), sampling)


class _Message(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str, BeforeValidator(_text_of)]

    @model_validator(mode="before")
    @classmethod
    def _assistant_may_be_silent(cls, data: Any) -> Any:
        silent = isinstance(data, dict) and data.get("role") == "assistant" and data.get("content") is None
        return {**data, "content": ""} if silent else data


class ChatBody(GenerationBody):
    messages: list[_Message] = Field(min_length=1)
    max_tokens: _Limit = None
    max_completion_tokens: _Limit = None

    def to_request(self) -> Request:
        messages = (Message("system" if m.role == "developer" else m.role, m.content) for m in self.messages)
        return self._request(Chat(tuple(messages)), self.max_completion_tokens or self.max_tokens)


class CompletionBody(GenerationBody):
    prompt: Annotated[str | tuple[int, ...], PlainValidator(_one_prompt)]
    max_tokens: _Limit = 16

    def to_request(self) -> Request:
        return self._request(self.prompt, self.max_tokens)
