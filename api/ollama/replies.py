"""Ollama's answers: lines of JSON, the last of which says `done`."""

import hashlib
import json
import time
from datetime import UTC, datetime
from typing import TypeVar

from api.delivery import Frames, Reply
from api.errors import Failure, Kind
from api.service import Event, Finished, Pulled, Started
from api.transcript import Block, Transcript, logprobs_of
from inference.text.chat import Json
from inference.text.speech.parts import Reasoning, Text

E = TypeVar("E")


def error_body(failure: Failure) -> Json:
    return {
        "error": "the input length exceeds the context length. " * (failure.kind is Kind.TOO_LONG) + failure.message
    }


def moment(timestamp: float) -> str:
    return datetime.fromtimestamp(timestamp, UTC).isoformat().replace("+00:00", "Z")


class Lines(Reply[E]):
    content_type = "application/x-ndjson"

    def error(self, failure: Failure) -> Json:
        return error_body(failure)

    def encode(self, frame: Json) -> str:
        return json.dumps(frame) + "\n"


class PullReply(Lines[Pulled]):
    """To Ollama's clients a model is layers, each with a digest and a bar. Here it is one."""

    def __init__(self, model: str) -> None:
        self._digest = hashlib.sha256(model.encode(errors="replace")).hexdigest()
        self._last: Json = {"status": "pulling manifest"}

    def take(self, event: Pulled) -> Frames:
        named = {"status": f"pulling {self._digest[:12]}", "digest": f"sha256:{self._digest}"}
        self._last = named | {"total": event.total_bytes, "completed": event.done_bytes}
        return self.beat()

    def beat(self) -> Frames:
        return [self._last]

    def end(self) -> Frames:
        return [] if self._last.get("error") else [self.whole()]

    def fail(self, failure: Failure) -> Frames:
        self._last = self.error(failure)
        return self.beat()

    def whole(self) -> Json:
        return {"status": "success"}


class AnswerReply(Lines[Event | str]):
    """An event that is a string says that the model was only loaded or unloaded."""

    def __init__(self, model: str | None, as_chat: bool) -> None:
        self._answer, self._as_chat, self._deed = Transcript(model), as_chat, ""
        self._asked_at = self._started_at = time.monotonic()
        self._scores_sent = 0

    def take(self, event: Event | str) -> Frames:
        answer, frames = self._answer, list[Json]()
        if isinstance(event, str):
            self._deed = event
            return [self.whole()]
        if answer.ends_block(event) and answer.blocks[-1].kind == "call":  # its arguments must be a whole object
            frames.append(self._line(answer.blocks[-1:]))
        answer.add(event)
        if isinstance(event, Started):
            self._started_at = time.monotonic()
        elif isinstance(event, Text | Reasoning):
            frames.append(self._line([Block(answer.blocks[-1].kind, text=event.text)]))
        elif isinstance(event, Finished):
            frames.append(self._line([]) | self._done())
        return frames

    def beat(self) -> Frames:
        """A blank line or a comment would break the official library."""
        return [self._line([])]

    def whole(self) -> Json:
        self._scores_sent = 0
        return self._line(self._answer.blocks) | self._done()

    def _line(self, blocks: list[Block]) -> Json:
        answer = self._answer
        broken = [block for block in blocks if block.kind == "call" and block.arguments is None]
        text = "".join(b.as_text if b in broken else b.text for b in blocks if b.kind == "text" or b in broken)
        said: Json = {"role": "assistant", "content": text} if self._as_chat else {"response": text}
        if thinking := "".join(block.text for block in blocks if block.kind == "reasoning"):
            said["thinking"] = thinking
        if calls := [block for block in blocks if block.kind == "call" and block not in broken]:
            functions = ({"index": answer.calls.index(c), "name": c.name, "arguments": c.arguments} for c in calls)
            said["tool_calls"] = [{"id": f"call_{c.key}", "function": f} for c, f in zip(calls, functions, strict=True)]
        line = {"model": answer.started.model, "created_at": moment(time.time()), "done": False}
        scores, self._scores_sent = answer.scores[self._scores_sent :], len(answer.scores)
        return (
            line
            | ({"message": said} if self._as_chat else said)
            | ({"logprobs": logprobs_of(scores)} if scores else {})
        )

    def _done(self) -> Json:
        if self._deed:
            return {"done": True, "done_reason": self._deed}
        now, finished = time.monotonic(), self._answer.finished
        seconds = {
            "total_duration": now - self._asked_at,
            "load_duration": self._started_at - self._asked_at,
            "prompt_eval_duration": now - self._started_at - finished.decode_s,
            "eval_duration": finished.decode_s,
        }
        return {
            "done": True,
            "done_reason": finished.reason,
            "prompt_eval_count": self._answer.started.prompt_tokens,
            "eval_count": finished.completion_tokens,
            **{name: max(int(value * 1e9), 1) for name, value in seconds.items()},  # clients divide by them
        }
