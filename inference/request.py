"""A request as the driver gets it: complete in itself, so that another driver can take it up."""

from dataclasses import dataclass
from enum import StrEnum


@dataclass(frozen=True)
class Sampling:
    seed: int = 0
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0  # 0 is off
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0  # these two count the answer so far
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0  # this one counts the prompt too


@dataclass(frozen=True)
class TokenRequest:
    tokens: tuple[int, ...]  # the prompt, then whatever was generated before a replay
    prompt_length: int
    max_length: int  # prompt and answer together
    end_tokens: frozenset[int]
    sampling: Sampling
    adapter: str = ""  # its fingerprint


@dataclass(frozen=True)
class Draw:
    """All that choosing one sequence's next token depends on, beside the logits."""

    tokens: tuple[int, ...]
    prompt_length: int
    sampling: Sampling
    guesses: tuple[int, ...] = ()  # at what follows; each has a row of logits too


class Finish(StrEnum):
    STOP = "stop"
    LENGTH = "length"


@dataclass(frozen=True)
class Token:
    id: int
    finish: Finish | None = None
    cached: int = 0  # on a request's first: how many of its tokens came from the prefix cache
