"""Reading a request's JSON body into a typed model."""

import json
from typing import Any, TypeVar

from aiohttp import web
from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from api.errors import Failure, Kind


class Body(BaseModel):
    """Unknown fields are ignored, and null means the same as absent."""

    model_config = ConfigDict(allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        return {key: value for key, value in data.items() if value is not None} if isinstance(data, dict) else data


B = TypeVar("B", bound=Body)


async def read_body(request: web.Request, model: type[B]) -> B:
    """Content-Type is ignored: `curl -d` labels JSON as a form. The Origin check is what keeps web pages out."""
    try:
        data = json.loads(await request.read())
        # JavaScript cuts strings through the middle of an emoji. Such halves become U+FFFD.
        data = json.loads(
            json.dumps(data, ensure_ascii=False).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        )
    except (ValueError, RecursionError, web.RequestPayloadError) as error:
        raise Failure(Kind.INVALID, f"The request body is not valid JSON: {error}") from error
    if not isinstance(data, dict):
        raise Failure(Kind.INVALID, "The request body must be a JSON object.")
    try:
        return model.model_validate(data)
    except ValidationError as error:
        problem = error.errors()[0]
        param = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in problem["loc"]).lstrip(".")
        raise Failure(Kind.INVALID, f"{param}: {problem['msg'].removeprefix('Value error, ')}", param) from error
