"""An answer's events, gathered."""

import secrets
from dataclasses import dataclass, field
from typing import Literal

from api.service import Event, Finished, Scored, Started
from inference.request import Finish
from inference.text.chat import Json
from inference.text.speech.parts import Arguments, CallStart, Reasoning, Text
from inference.text.speech.scanner import from_json

BlockKind = Literal["text", "reasoning", "call"]


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


@dataclass
class Block:
    kind: BlockKind
    name: str = ""
    text: str = ""  # of a call, its arguments
    key: str = field(default_factory=lambda: new_id(""))

    @property
    def arguments(self) -> Json | None:
        """None if the model wrote them wrongly, or was cut off."""
        value = from_json(self.text)
        return value if isinstance(value, dict) else None

    @property
    def as_text(self) -> str:
        """For a dialect in which a call without sound arguments cannot be written."""
        return f"{self.name}({self.text})"


class Transcript:
    def __init__(self, model: str | None) -> None:
        self.started, self.finished = Started(model or ""), Finished(Finish.LENGTH, 0)
        self.blocks: list[Block] = []
        self.scores: list[Scored] = []

    @property
    def calls(self) -> list[Block]:
        return [block for block in self.blocks if block.kind == "call"]

    def joined(self, kind: BlockKind) -> str:
        return "".join(block.text for block in self.blocks if block.kind == kind)

    def ends_block(self, event: Event) -> bool:
        """Ask before adding the event."""
        return bool(self.blocks) and (isinstance(event, Finished) or self.begins_block(event))

    def begins_block(self, event: Event) -> bool:
        kind = {Text: "text", Reasoning: "reasoning"}.get(type(event))
        return isinstance(event, CallStart) or (kind is not None and [b.kind for b in self.blocks[-1:]] != [kind])

    def add(self, event: Event) -> None:
        match event:
            case Started():
                self.started = event
            case Finished():
                self.finished = event
            case Scored():
                self.scores.append(event)
            case CallStart(name):
                self.blocks.append(Block("call", name))
            case Text(text) | Reasoning(text) | Arguments(text):
                if self.begins_block(event):
                    self.blocks.append(Block("text" if isinstance(event, Text) else "reasoning"))
                self.blocks[-1].text += text


def logprobs_of(scores: list[Scored]) -> list[Json]:
    """The shape that OpenAI's chat and Responses, and Ollama, share."""
    rows = (
        [{"token": c.text, "logprob": c.logprob, "bytes": list(c.piece)} for c in (s.token, *s.likeliest)]
        for s in scores
    )
    return [token | {"top_logprobs": likeliest} for token, *likeliest in rows]
