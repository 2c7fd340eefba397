"""What every dialect translates to and from, and what it asks of the node."""

from collections.abc import AsyncGenerator, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from aiohttp import web

from inference.request import Finish
from inference.text.template import Message


@dataclass(frozen=True)
class Chat:
    messages: tuple[Message, ...]


@dataclass(frozen=True)
class Request:
    model: str | None
    prompt: Chat | str | tuple[int, ...]
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    sampling: Mapping[str, Any] = field(default_factory=dict)  # the fields of `Sampling` that the client set


@dataclass(frozen=True)
class Started:
    """The first event. Whatever can be known to be wrong with a request is raised before it."""

    model: str
    prompt_tokens: int
    warning: str = ""


@dataclass(frozen=True)
class Text:
    text: str


@dataclass(frozen=True)
class Finished:
    reason: Finish
    completion_tokens: int
    cached_tokens: int = 0  # of the prompt


Event = Started | Text | Finished


class Service(Protocol):
    """Methods raise `Failure`."""

    def generate(self, request: Request) -> AsyncGenerator[Event, None]:
        """Closing the generator stops the work on every node."""

    async def models(self) -> list[str]:
        """Loaded models, then those on this machine's disk."""

    async def cluster(self) -> dict[str, Any]: ...

    async def metrics(self) -> bytes:
        """In Prometheus's text format."""

    async def trouble(self) -> str | None:
        """Why this node is not well, if it is not."""


SERVICE = web.AppKey[Service]("service")
