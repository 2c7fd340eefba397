"""OpenAI response objects. Chat and plain completions differ only in where the text goes."""

import secrets
import time
from typing import Any

from api.service import Finished, Started

Json = dict[str, Any]


class Reply:
    """For /v1/completions."""

    prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, started: Started) -> None:
        self._prompt_tokens = started.prompt_tokens
        self._warning = {"warning": started.warning} if started.warning else {}
        self._head = {
            "id": f"{self.prefix}-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": started.model,
        }

    def whole(self, text: str, finished: Finished) -> Json:
        return (
            self._wrap(self.whole_object, self._whole_text(text), finished)
            | {"usage": self._usage(finished)}
            | self._warning
        )

    def first_chunks(self) -> list[Json]:
        return []

    def text_chunk(self, text: str) -> Json:
        return self._wrap(self.chunk_object, self._piece(text), None)

    def last_chunks(self, finished: Finished, include_usage: bool) -> list[Json]:
        last, usage = self._wrap(self.chunk_object, self._piece(""), finished), {"usage": self._usage(finished)}
        return [last, last | {"choices": []} | usage] if include_usage else [last]

    def _whole_text(self, text: str) -> Json:
        return {"text": text}

    def _piece(self, text: str) -> Json:
        return {"text": text}

    def _wrap(self, kind: str, content: Json, finished: Finished | None) -> Json:
        choice = {"index": 0, **content, "logprobs": None, "finish_reason": finished.reason if finished else None}
        return {**self._head, "object": kind, "choices": [choice]}

    def _usage(self, finished: Finished) -> Json:
        prompt, completion = self._prompt_tokens, finished.completion_tokens
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": finished.cached_tokens},
        }


class ChatReply(Reply):
    prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def first_chunks(self) -> list[Json]:
        """The role is sent once: clients concatenate repeats."""
        return [self._wrap(self.chunk_object, {"delta": {"role": "assistant", "content": ""}}, None) | self._warning]

    def _whole_text(self, text: str) -> Json:
        return {"message": {"role": "assistant", "content": text}}

    def _piece(self, text: str) -> Json:
        return {"delta": {"content": text} if text else {}}
