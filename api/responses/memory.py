"""Recent responses, for requests that point back at one or at its items. They are never written to disk."""

import json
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
        self._kept: dict[str, Kept] = {}  # least recently used first

    def keep(self, response: Json, given: list[Json]) -> None:
        self._kept[response["id"]] = Kept(response, [*given, *response["output"]], len(json.dumps([response, given])))
        while len(self._kept) > 1 and sum(k.size_bytes for k in self._kept.values()) > limits.KEPT_RESPONSES_BYTES:
            del self._kept[next(iter(self._kept))]

    def response(self, response_id: str) -> Kept:
        if response_id not in self._kept:
            raise _forgotten(response_id)
        self._kept[response_id] = self._kept.pop(response_id)
        return self._kept[response_id]

    def item(self, item_id: str) -> Json:
        """Its response is kept afresh: a conversation points at all of its earlier answers every turn."""
        for response_id, kept in reversed(self._kept.items()):
            for item in kept.response["output"]:
                if item["id"] == item_id:
                    self.response(response_id)
                    return dict(item)
        raise _forgotten(item_id)

    def forget(self, response_id: str) -> None:
        self.response(response_id)
        del self._kept[response_id]


def _forgotten(name: str) -> Failure:
    return Failure(
        Kind.NOT_KEPT,
        f"{name!r} is not found. A node keeps only its own recent responses, until it stops. "
        "Send the whole conversation, with store set to false.",
    )
