"""What every dialect translates to and from, and what it asks of the node."""

from collections.abc import AsyncGenerator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from aiohttp import web
from numpy.typing import NDArray

from inference.request import Finish
from inference.text.chat import Chat, Json
from inference.text.speech.parts import Part


@dataclass(frozen=True)
class Infill:
    before: str
    after: str


@dataclass(frozen=True)
class Request:
    model: str | None
    prompt: Chat | Infill | str | tuple[int, ...]
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    sampling: Mapping[str, Any] = field(default_factory=dict)  # the fields of `Sampling` that the client set
    schema: Json | None = None  # which the answer's text must be JSON of
    alternatives: int | None = None  # if given, each token is `Scored`, with this many of the likeliest
    echo: bool = False  # a prompt that is text or tokens comes back first


@dataclass(frozen=True)
class Started:
    """The first event. Whatever can be known to be wrong with a request is raised before it."""

    model: str
    prompt_tokens: int = 0
    warning: str = ""


@dataclass(frozen=True)
class Candidate:
    piece: bytes
    logprob: float | None  # a prompt's first token has none

    @property
    def text(self) -> str:
        return self.piece.decode(errors="backslashreplace")


@dataclass(frozen=True)
class Scored:
    """It comes before the token's text, which may be held back."""

    token: Candidate
    likeliest: tuple[Candidate, ...]


@dataclass(frozen=True)
class Finished:
    reason: Finish
    completion_tokens: int
    cached_tokens: int = 0  # of the prompt
    stop_string: str = ""
    decode_s: float = 0  # since the first token
    reasoning_tokens: int = 0  # of the completion


Event = Started | Part | Scored | Finished


@dataclass(frozen=True)
class Embeddings:
    model: str
    vectors: NDArray[np.float32]  # a row for each text
    tokens: int


@dataclass(frozen=True)
class Card:
    """What is not known, as of a model whose files are on other nodes, is left empty."""

    name: str
    embeds: bool = False
    family: str = ""
    format: str = "safetensors"
    precision: str = ""
    parameters: int = 0
    width: int = 0
    context: int = 0  # what this cluster can really give it
    size_bytes: int = 0
    loaded_bytes: int = 0
    modified_at: float = 0
    digest: str = ""
    reasons: bool = False  # these two only from `describe`
    infills: bool = False


@dataclass(frozen=True)
class Pulled:
    done_bytes: int
    total_bytes: int


class Service(Protocol):
    """Methods raise `Failure`. With no name, the node chooses a model."""

    def generate(self, request: Request) -> AsyncGenerator[Event, None]:
        """Closing the generator stops the work on every node."""

    async def count_tokens(self, request: Request) -> int: ...

    async def embed(self, name: str | None, texts: Sequence[str], truncate: bool) -> Embeddings: ...

    async def models(self) -> list[Card]: ...

    async def describe(self, name: str) -> Card: ...

    def pull(self, name: str) -> AsyncGenerator[Pulled, None]:
        """It ends once the whole model is on this node. Closing it stops the download."""

    async def load(self, name: str | None) -> None: ...

    async def unload(self, name: str | None) -> None: ...

    async def cluster(self) -> dict[str, Any]: ...

    async def metrics(self) -> bytes:
        """In Prometheus's text format."""

    async def trouble(self) -> str | None:
        """Why this node is not well, if it is not."""


SERVICE = web.AppKey[Service]("service")
MAY_DOWNLOAD = ContextVar("may_download", default=True)  # the caller of the request at hand may start one
