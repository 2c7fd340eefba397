"""Which tokens a grammar allows next, by llguidance. This runs in the driver's worker, beside the sampler."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from inference.errors import StepError
from inference.request import Draw, Lexicon
from inference.step import STEP_SEQUENCES

_CONTROL = b"\xff"  # llguidance's mark for a token that is no text; no UTF-8 has this byte
_MOST_DIGITS = 32  # in a row, in a JSON number. A small model can go on with zeros for ever


class _Pieces:
    """What llguidance needs of a tokenizer. Our grammars force no tokens, so it has no use for an encoder."""

    bos_token_id = None

    def __init__(self, lexicon: Lexicon) -> None:
        pieces = enumerate([*lexicon.pieces, b""])
        self.tokens = [p if p and _CONTROL not in p else _CONTROL + b"<%d>" % token for token, p in pieces]
        self.eos_token_id = len(lexicon.pieces)  # a stand-in: each request has end tokens of its own

    def __call__(self, text: Any) -> list[int]:
        return []


class _Vocabulary:
    def __init__(self, lexicon: Lexicon) -> None:
        self.tokenizer, self._pieces = LLTokenizer(TokenizerWrapper(_Pieces(lexicon))), lexicon.pieces
        self._digits = [token for token, piece in enumerate(lexicon.pieces) if piece.isdigit()]
        self._in_strings = [token for token, piece in enumerate(lexicon.pieces) if piece in (b'"', b"x")]
        self._after_numbers = [
            token for token, piece in enumerate(lexicon.pieces) if piece in (b",", b"]", b"}", b"\n")
        ]

    def end_long_number(self, answer: Sequence[int], allowed: NDArray[np.bool_]) -> NDArray[np.bool_]:
        tail = b"".join(self._pieces[token] for token in answer[-_MOST_DIGITS:])[-_MOST_DIGITS:]
        if len(tail) == _MOST_DIGITS and tail.isdigit():
            in_number = allowed[self._after_numbers].any() and not allowed[self._in_strings].any()
            allowed[self._digits] &= not in_number
        return allowed


class Constraints:
    """Matchers are only a cache. One that is missing, as after a failover, is rebuilt from the answer so far."""

    def __init__(self) -> None:
        self._vocabularies: dict[str, _Vocabulary] = {}
        self._matchers: dict[int, tuple[LLMatcher, int]] = {}  # by sequence, with the position reached; oldest first

    def learn(self, lexicon: Lexicon) -> None:
        if lexicon.id not in self._vocabularies:
            self._vocabularies[lexicon.id] = _Vocabulary(lexicon)

    def allowed(self, draw: Draw, size: int) -> NDArray[np.bool_]:
        """It follows only tokens that were drawn, never guesses, so there is nothing to roll back."""
        assert draw.grammar
        if (vocabulary := self._vocabularies.get(draw.grammar.lexicon_id)) is None:
            raise StepError("A request's grammar names a vocabulary that was not sent.")
        if draw.sequence not in self._matchers:
            self._matchers[draw.sequence] = (
                LLMatcher(vocabulary.tokenizer, draw.grammar.source, log_level=0),
                draw.prompt_length,
            )
        matcher, position = self._matchers.pop(draw.sequence)
        matcher.consume_tokens(list(draw.tokens[position:]))
        self._matchers[draw.sequence] = matcher, len(draw.tokens)
        if len(self._matchers) > 2 * STEP_SEQUENCES:
            del self._matchers[next(iter(self._matchers))]

        bits, known = np.frombuffer(matcher.compute_bitmask(), np.uint8), vocabulary.tokenizer.vocab_size - 1
        allowed = np.zeros(max(size, known), np.bool_)  # a model's and its tokenizer's sizes often differ
        if not matcher.is_error():
            allowed[:known] = np.unpackbits(bits, count=known, bitorder="little")
            allowed[[token for token in draw.end_tokens if token < size]] = matcher.is_accepting()
        return vocabulary.end_long_number(draw.tokens[draw.prompt_length :], allowed)[:size]
