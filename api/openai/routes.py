"""/v1/chat/completions, /v1/completions and /v1/models."""

import json
from collections.abc import AsyncIterator
from contextlib import aclosing

from aiohttp import web

from api.body import read_body
from api.errors import Failure, Kind
from api.openai.replies import ChatReply, Json, Reply
from api.openai.requests import ChatBody, CompletionBody
from api.service import SERVICE, Event, Finished, Started, Text
from api.streams import event_stream

ROUTES = web.RouteTableDef()


def error_body(failure: Failure) -> Json:
    category = "invalid_request_error" if failure.kind.status < 500 else "server_error"
    return {"error": {"message": failure.message, "type": category, "param": failure.param, "code": failure.kind}}


@ROUTES.post("/v1/chat/completions")
async def chat_completions(request: web.Request) -> web.StreamResponse:
    return await _answer(request, await read_body(request, ChatBody), ChatReply)


@ROUTES.post("/v1/completions")
async def completions(request: web.Request) -> web.StreamResponse:
    return await _answer(request, await read_body(request, CompletionBody), Reply)


@ROUTES.get("/v1/models")
async def models(request: web.Request) -> web.Response:
    return web.json_response({"object": "list", "data": [_card(name) for name in await request.app[SERVICE].models()]})


@ROUTES.get("/v1/models/{name:.+}")
async def model(request: web.Request) -> web.Response:
    name = request.match_info["name"]
    if not {name, name.partition(":")[0]} & set(await request.app[SERVICE].models()):
        raise Failure(Kind.NOT_FOUND, f"{name!r} is neither loaded nor on this node. /v1/models lists those that are.")
    return web.json_response(_card(name))


def _card(name: str) -> Json:
    return {"id": name, "object": "model", "created": 0, "owned_by": "hearth"}


async def _answer(request: web.Request, body: ChatBody | CompletionBody, shape: type[Reply]) -> web.StreamResponse:
    async with aclosing(request.app[SERVICE].generate(body.to_request())) as events:
        started = await anext(events)
        assert isinstance(started, Started)
        reply = shape(started)
        if body.stream:
            return await _stream(request, events, reply, body.stream_options.include_usage)
        *pieces, finished = [event async for event in events]
        assert isinstance(finished, Finished)
        return web.json_response(reply.whole("".join(p.text for p in pieces if isinstance(p, Text)), finished))


async def _stream(request: web.Request, events: AsyncIterator[Event], reply: Reply, usage: bool) -> web.StreamResponse:
    async with event_stream(request, response := web.StreamResponse()) as send:
        await send(*map(json.dumps, reply.first_chunks()))
        try:
            async for event in events:
                if isinstance(event, Text):
                    await send(json.dumps(reply.text_chunk(event.text)))
                elif isinstance(event, Finished):
                    await send(*map(json.dumps, reply.last_chunks(event, usage)))
        except Failure as failure:  # a stream that merely ended would look like success
            await send(json.dumps(error_body(failure)))
        await send("[DONE]")
    return response
