from datetime import UTC, datetime

from aiohttp import web

from api.anthropic.replies import MessageReply
from api.anthropic.requests import MessagesBody
from api.delivery import deliver
from api.routing import Routes
from api.service import SERVICE, Card
from inference.text.chat import Json

route = Routes("Anthropic")


@route("POST", "/v1/messages")
async def messages(request: web.Request, body: MessagesBody) -> web.StreamResponse:
    """Answer a conversation."""
    events = request.app[SERVICE].generate(body.to_request())
    reply = MessageReply(body.model_name, body.thinks, must_call=body.tool_choice.type in ("any", "tool"))
    return await deliver(request, events, reply, body.stream)


@route("POST", "/v1/messages/count_tokens")
async def count_tokens(request: web.Request, body: MessagesBody) -> web.Response:
    """Count the tokens of a request's prompt, without loading the model."""
    return web.json_response({"input_tokens": await request.app[SERVICE].count_tokens(body.to_request())})


@route("GET", "/api/hello")
async def hello(request: web.Request) -> web.Response:
    """Claude Code's check that a server is there."""
    return web.json_response({"message": "hello"})


def is_client(request: web.Request) -> bool:
    return request.path.startswith("/v1/messages") or "anthropic-version" in request.headers


def model_entry(card: Card) -> Json:
    created = datetime.fromtimestamp(card.modified_at, UTC).isoformat()
    names = {"type": "model", "id": card.name, "display_name": card.name}
    return names | {"created_at": created, "max_input_tokens": card.context or None}


def model_list(cards: list[Card]) -> Json:
    names = [card.name for card in cards if not card.embeds]
    ends = {"first_id": next(iter(names), None), "last_id": next(reversed(names), None)}
    return {"data": [model_entry(card) for card in cards if not card.embeds], "has_more": False, **ends}
