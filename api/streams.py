"""Server-sent events, kept alive through a pause."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress

from aiohttp import web

from api import limits


@asynccontextmanager
async def event_stream(
    request: web.Request, response: web.StreamResponse
) -> AsyncIterator[Callable[..., Awaitable[None]]]:
    """Gives a function that sends each of its arguments as an event's data. A client's leaving ends the block."""
    now = asyncio.get_running_loop().time
    sent_at = now()

    async def write(text: str) -> None:
        nonlocal sent_at
        sent_at = now()
        if request.transport is None or request.transport.is_closing():
            raise ConnectionResetError
        async with limits.patiently(request):
            await response.write(text.encode())

    async def send(*events: str) -> None:
        await write("".join(f"data: {event}\n\n" for event in events))

    async def keep_alive() -> None:
        with suppress(ConnectionError):
            while True:
                await asyncio.sleep(sent_at + limits.KEEP_ALIVE_S - now())
                if now() - sent_at >= limits.KEEP_ALIVE_S:
                    await write(": waiting\n\n")

    response.headers.update({"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})
    with suppress(ConnectionError):
        with suppress(ConnectionError):  # the first write will say so again
            await response.prepare(request)
        ticker = asyncio.create_task(keep_alive())
        try:
            yield send
        finally:
            ticker.cancel()
