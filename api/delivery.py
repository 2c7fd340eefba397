"""Sending an answer in any dialect, streamed or whole, and keeping its connection alive through a long wait."""

import asyncio
import json
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing, suppress
from typing import Generic, TypeVar

from aiohttp import web

from api import limits
from api.errors import Failure
from api.faults import own_fault
from inference.text.chat import Json

E = TypeVar("E")
Frames = Sequence[Json | str]  # text is sent as it is


class Reply(ABC, Generic[E]):
    """A dialect's side of one answer. It takes every event even when nothing is streamed, so the two forms agree."""

    content_type = "text/event-stream"

    @abstractmethod
    def take(self, event: E) -> Frames: ...

    @abstractmethod
    def beat(self) -> Frames:
        """A sign of life that adds nothing. It may come before the first event."""

    @abstractmethod
    def error(self, failure: Failure) -> Json: ...

    def fail(self, failure: Failure) -> Frames:
        """A stream that merely ended would look like success."""
        return [self.error(failure)]

    def end(self) -> Frames:
        return []

    @abstractmethod
    def whole(self) -> Json: ...

    def encode(self, frame: Json) -> str:
        """As a server-sent event, named by its type if it has one."""
        name = f"event: {frame['type']}\n" if "type" in frame else ""
        return f"{name}data: {json.dumps(frame)}\n\n"


async def deliver(
    request: web.Request, events: AsyncGenerator[E, None], reply: Reply[E], stream: bool
) -> web.StreamResponse:
    """A failure is raised, and so gets its status, unless the headers have had to go."""
    line = _Line(request, reply, stream)
    ticker = asyncio.create_task(line.keep_alive())
    try:
        with suppress(ConnectionError):
            try:
                async with aclosing(events):
                    async for event in events:
                        await line.send(reply.take(event))
            except ConnectionError:
                raise
            except Exception as error:
                if not line.is_open:
                    raise
                await line.fail(error if isinstance(error, Failure) else own_fault(f"{request.path} failed", error))
            else:
                if not (stream or line.is_open):
                    return web.json_response(reply.whole())
                await line.finish()
        return line.response
    finally:
        ticker.cancel()


class _Line(Generic[E]):
    def __init__(self, request: web.Request, reply: Reply[E], stream: bool) -> None:
        self._request, self._reply, self._stream = request, reply, stream
        kind = reply.content_type if stream else "application/json"
        self.response = web.StreamResponse(headers={"Content-Type": kind, "Cache-Control": "no-cache"})
        self.is_open, self._over, self._turn = False, False, asyncio.Lock()
        self._now = asyncio.get_running_loop().time
        self._due_at = self._now() + (limits.STREAM_HEADERS_S if stream else limits.WHOLE_HEADERS_S)

    async def send(self, frames: Frames) -> None:
        if self._stream and (frames or not self.is_open):
            await self._write("".join(f if isinstance(f, str) else self._reply.encode(f) for f in frames))

    async def finish(self) -> None:
        self._over = True
        await (self.send(self._reply.end()) if self._stream else self._write(json.dumps(self._reply.whole())))

    async def fail(self, failure: Failure) -> None:
        self._over = True
        if self._stream:
            await self.send([*self._reply.fail(failure), *self._reply.end()])
            return
        # The status has said 200. People read the body; only a broken connection makes a library raise.
        await self._write(json.dumps(self._reply.error(failure)))
        if self._request.transport:
            self._request.transport.close()

    async def keep_alive(self) -> None:
        with suppress(ConnectionError):
            while not self._over:
                if self._now() >= self._due_at:
                    self._due_at = self._now() + limits.KEEP_ALIVE_S
                    await (self.send(self._reply.beat()) if self._stream else self._write(" "))
                await asyncio.sleep(min(self._due_at - self._now(), limits.KEEP_ALIVE_S))

    async def _write(self, text: str) -> None:
        self.is_open, self._due_at = True, self._now() + limits.KEEP_ALIVE_S
        async with self._turn, limits.patiently(self._request):
            if self._request.transport is None or self._request.transport.is_closing():
                raise ConnectionResetError
            await self.response.prepare(self._request)
            await self.response.write(text.encode())
