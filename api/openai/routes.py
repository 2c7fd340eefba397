import base64
from typing import Annotated, Any, Literal

from aiohttp import web
from pydantic import BeforeValidator, Field

from api.anthropic import routes as anthropic
from api.delivery import deliver
from api.errors import Failure, Kind
from api.fields import Named, Texts
from api.openai.chat import ChatBody, ChatReply
from api.openai.choices import choices_of
from api.openai.completions import CompletionBody, CompletionReply
from api.routing import Routes
from api.service import SERVICE, Card
from api.vectors import shortened
from inference.text.chat import Json

route = Routes("OpenAI")


def _not_tokens(value: Any) -> Any:
    if isinstance(value, list) and any(isinstance(item, int | list) for item in value):
        raise ValueError(
            "Token ids of OpenAI's vocabulary mean nothing to this model. Send text; "
            "in LangChain, set check_embedding_ctx_length=False"
        )
    if value == []:
        raise ValueError("Give at least one text")
    return value


class EmbeddingsBody(Named):
    input: Annotated[Texts, BeforeValidator(_not_tokens)]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, ge=1)


@route("POST", "/v1/chat/completions")
async def chat_completions(request: web.Request, body: ChatBody) -> web.StreamResponse:
    """Answer a conversation."""
    asked = body.to_requests()
    return await deliver(request, choices_of(request.app[SERVICE], asked), ChatReply(body, asked), body.stream)


@route("POST", "/v1/completions")
async def completions(request: web.Request, body: CompletionBody) -> web.StreamResponse:
    """Continue or score prompts."""
    asked = body.to_requests()
    return await deliver(request, choices_of(request.app[SERVICE], asked), CompletionReply(body, asked), body.stream)


@route("POST", "/v1/embeddings")
async def embeddings(request: web.Request, body: EmbeddingsBody) -> web.Response:
    """Embed texts."""
    result = await request.app[SERVICE].embed(body.model_name, body.input, truncate=False)
    rows, as_floats = shortened(result.vectors, body.dimensions), body.encoding_format == "float"
    vectors = (row.tolist() if as_floats else base64.b64encode(row.astype("<f4").tobytes()).decode() for row in rows)
    data = [{"object": "embedding", "index": index, "embedding": vector} for index, vector in enumerate(vectors)]
    usage = {"prompt_tokens": result.tokens, "total_tokens": result.tokens}
    return web.json_response({"object": "list", "model": result.model, "data": data, "usage": usage})


@route("GET", "/v1/models")
async def models(request: web.Request) -> web.Response:
    """List the models; in Anthropic's shape for its clients."""
    cards = await request.app[SERVICE].models()
    if anthropic.is_client(request):
        return web.json_response(anthropic.model_list(cards))
    return web.json_response({"object": "list", "data": list(map(_entry, cards))})


@route("GET", "/v1/models/{name:.+}")
async def model(request: web.Request) -> web.Response:
    """Describe one model."""
    name, service = request.match_info["name"], request.app[SERVICE]
    try:
        card = next((card for card in await service.models() if card.name == name), None) or await service.describe(
            name
        )
    except Failure as failure:
        raise Failure(Kind.NOT_FOUND, failure.message) if failure.kind.status == 400 else failure from None
    return web.json_response(anthropic.model_entry(card) if anthropic.is_client(request) else _entry(card))


def _entry(card: Card) -> Json:
    facts = {"context_length": card.context or None, "embedding": card.embeds}
    return {"id": card.name, "object": "model", "created": int(card.modified_at), "owned_by": "hearth", **facts}
