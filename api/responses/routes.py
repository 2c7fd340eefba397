from aiohttp import web

from api.delivery import deliver
from api.errors import Failure, Kind
from api.responses.memory import Memory
from api.responses.replies import ResponseReply
from api.responses.requests import ResponsesBody
from api.routing import Routes
from api.service import SERVICE
from inference.text.chat import Json

route = Routes("OpenAI Responses")
MEMORY = web.AppKey("responses", Memory)


@route("POST", "/v1/responses")
async def create(request: web.Request, body: ResponsesBody) -> web.StreamResponse:
    """Answer a conversation."""
    items = body.conversation(request.app[MEMORY])

    def keep(response: Json) -> None:
        if body.store:
            request.app[MEMORY].keep(response, [item.model_dump(exclude_unset=True) for item in items])

    reply = ResponseReply(body, keep)
    try:
        return await deliver(request, request.app[SERVICE].generate(body.to_request(items)), reply, body.stream)
    except Failure as failure:
        # Codex, which names itself in this header, recognises a full context only inside a stream.
        if not (failure.kind is Kind.TOO_LONG and body.stream and "originator" in request.headers):
            raise
        frames = (reply.encode(frame) for frame in reply.fail(failure) if isinstance(frame, dict))
        return web.Response(text="".join(frames), content_type=reply.content_type)


@route("GET", "/v1/responses/{id}")
async def retrieve(request: web.Request) -> web.Response:
    """Give a recent response again."""
    return web.json_response(request.app[MEMORY].response(request.match_info["id"]).response)


@route("DELETE", "/v1/responses/{id}")
async def delete(request: web.Request) -> web.Response:
    """Forget a response."""
    request.app[MEMORY].forget(request.match_info["id"])
    return web.json_response({"id": request.match_info["id"], "object": "response.deleted", "deleted": True})
