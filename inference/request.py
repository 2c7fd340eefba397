"""A request as the driver gets it: complete in itself, so that another driver can take it up."""

from dataclasses import dataclass, field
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
    logit_bias: tuple[tuple[int, float], ...] = ()


@dataclass(frozen=True)
class Lexicon:
    """The bytes that each token stands for; none for a control token. A gateway sends it once to each plan."""

    id: str
    pieces: tuple[bytes, ...] = field(compare=False, repr=False)


@dataclass(frozen=True)
class Grammar:
    source: str  # in llguidance's Lark. The answer must match it, and may end only where it does
    lexicon_id: str


@dataclass(frozen=True)
class TokenRequest:
    tokens: tuple[int, ...]  # the prompt, then whatever was generated before a replay
    prompt_length: int
    max_length: int  # prompt and answer together
    end_tokens: frozenset[int]
    sampling: Sampling
    adapter: str = ""  # its fingerprint
    grammar: Grammar | None = None
    alternatives: int | None = None  # if given, each token comes with its odds and with this many of the likeliest
    echo_from: int = 0  # unless 0, the prompt's tokens from this position on come first, with their odds


@dataclass(frozen=True)
class Draw:
    """All that one sequence's rows of logits are to be turned into, and all that that depends on."""

    tokens: tuple[int, ...]
    prompt_length: int
    sampling: Sampling
    guesses: tuple[int, ...] = ()  # at what follows; each has a row of logits too
    echoes: tuple[int, ...] = ()  # tokens of the prompt, each to be scored by one of the first rows
    samples: bool = True  # false where every row is an echo's
    alternatives: int | None = None
    grammar: Grammar | None = None
    end_tokens: frozenset[int] = frozenset()
    sequence: int = 0

    @property
    def rows(self) -> int:
        return len(self.echoes) + self.samples + len(self.guesses)


class Finish(StrEnum):
    STOP = "stop"
    LENGTH = "length"
    STUCK = "stuck"  # the grammar allows no token; the id means nothing


@dataclass(frozen=True)
class Odds:
    """The model's own, before penalties, biases, grammar and temperature."""

    logprob: float
    likeliest: tuple[tuple[int, float], ...]


@dataclass(frozen=True)
class Token:
    id: int
    finish: Finish | None = None
    cached: int = 0  # on the answer's first: how many of the request's tokens came from the prefix cache
    odds: Odds | None = None
    echo: bool = False
