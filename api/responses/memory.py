"""Recent responses, for requests that point back at one or at its items. They are never written to disk."""

import json
from collections import OrderedDict
from dataclasses import dataclass

from api import limits
from api.errors import Failure, Kind
from inference.text.chat import Json


@dataclass(frozen=True)
class Kept:
    response: Json
    conversation: list[Json]  # all of its input, then its output
    size_bytes: int


class Memory:
    def __init__(self) -> None:
        self._kept: OrderedDict[str, Kept] = OrderedDict()  # least recently used first
        self._response_of: dict[str, str] = {}  # by item
        self._size_bytes = 0

    def keep(self, response: Json, given: list[Json]) -> None:
        kept = self._kept[response["id"]] = Kept(
            response, [*given, *response["output"]], len(json.dumps([response, given]))
        )
        self._response_of |= {item["id"]: response["id"] for item in response["output"]}
        self._size_bytes += kept.size_bytes
        while len(self._kept) > 1 and self._size_bytes > limits.KEPT_RESPONSES_BYTES:
            self.forget(next(iter(self._kept)))

    def response(self, response_id: str) -> Kept:
        if response_id not in self._kept:
            raise _forgotten(response_id)
        self._kept.move_to_end(response_id)
        return self._kept[response_id]

    def item(self, item_id: str) -> Json:
        """Its response is kept afresh: a conversation points at all of its earlier answers every turn."""
        output: list[Json] = self.response(self._response_of.get(item_id, item_id)).response["output"]
        if found := next((item for item in output if item["id"] == item_id), None):
            return found
        raise _forgotten(item_id)

    def forget(self, response_id: str) -> None:
        kept = self.response(response_id)
        del self._kept[response_id]
        self._size_bytes -= kept.size_bytes
        for item in kept.response["output"]:
            del self._response_of[item["id"]]


def _forgotten(name: str) -> Failure:
    return Failure(
        Kind.NOT_KEPT,
        f"{name!r} is not found. A node keeps only its own recent responses, until it stops. "
        "Send the whole conversation, with store set to false.",
    )
