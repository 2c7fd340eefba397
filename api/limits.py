"""What one client may take of a node. docs/security.md lists these."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web
from aiohttp.typedefs import Handler

BODY_BYTES = 32 * 2**20
JSON_DEPTH = 100
JSON_MARKS = 1_000_000  # brackets and commas. Parsing holds up the whole node, heartbeats included
IDLE_CONNECTIONS = 1024
REQUESTS = 256  # running or queued, on one node
RETRY_AFTER_S = 5
STALLED_S = 60.0  # to send headers, or a part of a body, or to take a part of an answer
UPLOAD_S = 600.0  # for a whole body
KEEP_ALIVE_S = 3.0  # between signs of life in an answer that has paused
# Once the headers are sent, a failure can no longer have a status. They wait this long for a first event, or for all.
STREAM_HEADERS_S = 8.0
WHOLE_HEADERS_S = 240.0  # Node.js gives up at 300
CHOICES = 2048  # prompts × n, or texts to embed
TOOLS = 1024
KEPT_RESPONSES_BYTES = 32 * 2**20


class Connections:
    """Closes those that have had no request for STALLED_S. aiohttp would wait for a first request for ever."""

    def __init__(self) -> None:
        self._busy: set[object] = set()
        self._idle_since: dict[object, float] = {}

    @web.middleware
    async def track(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        self._busy.add(request.protocol)
        try:
            return await handler(request)
        finally:
            self._busy.discard(request.protocol)
            self._idle_since.pop(request.protocol, None)

    async def sweep(self, server: web.Server) -> None:
        while True:
            await asyncio.sleep(STALLED_S / 20)
            now = asyncio.get_running_loop().time()
            idle = [connection for connection in server.connections if connection not in self._busy]
            self._idle_since = {connection: self._idle_since.get(connection, now) for connection in idle}
            for rank, connection in enumerate(sorted(idle, key=self._idle_since.__getitem__, reverse=True)):
                if connection.transport and (
                    rank >= IDLE_CONNECTIONS or now - self._idle_since[connection] > STALLED_S
                ):
                    connection.transport.abort()


@asynccontextmanager
async def patiently(request: web.Request) -> AsyncIterator[None]:
    """Around a write. A client that takes nothing for too long counts as gone."""
    try:
        async with asyncio.timeout(STALLED_S):
            yield
    except TimeoutError as error:
        if request.transport:
            request.transport.abort()
        raise ConnectionResetError from error
