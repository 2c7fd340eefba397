"""Reading a request's JSON body into a typed model."""

import asyncio
import json
from typing import Any, ClassVar, TypeVar

from aiohttp import web
from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from api import limits
from api.errors import Failure, Kind


class Body(BaseModel):
    """Unknown fields are ignored, and null means the same as absent."""

    model_config = ConfigDict(allow_inf_nan=False)
    # Fields that would change the answer and are not implemented, with the values that ask for nothing.
    UNSUPPORTED: ClassVar[dict[str, tuple[Any, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _check_fields(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        for name, harmless in cls.UNSUPPORTED.items():
            if data.get(name) is not None and data[name] not in harmless:
                raise Failure(Kind.INVALID, f"{name}: Not supported by this node. Leave it out.", name)
        return {key: value for key, value in data.items() if value is not None}


B = TypeVar("B", bound=Body)


async def read_body(request: web.Request, model: type[B]) -> B:
    """Content-Type is ignored: `curl -d` labels JSON as a form. The Origin check is what keeps web pages out."""
    try:
        body = await _read(request)
        if sum(map(body.count, b"[{,")) > limits.JSON_MARKS:
            raise Failure(
                Kind.INVALID, f"The request has more than {limits.JSON_MARKS:,} commas and brackets. Shorten it."
            )
        data = json.loads(body, parse_constant=lambda word: word)  # NaN is no JSON, and must not be sent on as such
        if is_too_deep(data):
            raise RecursionError
        data = whole_characters(data)
    except RecursionError as error:
        raise Failure(
            Kind.INVALID, f"The request's JSON is nested more than {limits.JSON_DEPTH} deep. Flatten it."
        ) from error
    except (ValueError, web.RequestPayloadError) as error:
        raise Failure(Kind.INVALID, f"The request body is not valid JSON: {error}") from error
    if not isinstance(data, dict):
        raise Failure(Kind.INVALID, "The request body must be a JSON object.")
    try:
        return model.model_validate(data)
    except ValidationError as error:
        problem = error.errors()[0]
        param = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in problem["loc"]).lstrip(".")
        raise Failure(Kind.INVALID, f"{param}: {problem['msg'].removeprefix('Value error, ')}", param) from error


def whole_characters(data: Any) -> Any:
    """JavaScript cuts strings through the middle of an emoji. Such halves become U+FFFD."""
    return json.loads(
        json.dumps(data, ensure_ascii=False).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    )


async def _read(request: web.Request) -> bytearray:
    body = bytearray()
    try:
        async with asyncio.timeout(limits.UPLOAD_S):
            while (size := max(len(body), request.content_length or 0)) <= limits.BODY_BYTES:
                async with asyncio.timeout(limits.STALLED_S):
                    if not (part := await request.content.readany()):
                        return body
                body += part
    except TimeoutError as error:
        raise Failure(Kind.STALLED, "The request's body did not arrive in time. Send it again.") from error
    raise web.HTTPRequestEntityTooLarge(limits.BODY_BYTES, size)


def is_too_deep(data: object) -> bool:
    level = [data]
    for _ in range(limits.JSON_DEPTH):
        children = (
            item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list)
        )
        if not (level := [child for group in children for child in group if isinstance(child, dict | list)]):
            return False
    return True
