"""Guesses from a sequence's own text: what followed the last time that it ended in these words."""

from bisect import bisect_right
from collections.abc import Sequence

# The lengths of match that are looked for, each with a first estimate of how often its guess is right.
_MATCHES = {1: 0.1, 2: 0.2, 3: 0.35, 4: 0.5, 6: 0.65, 10: 0.8, 16: 0.9}
_LENGTHS = list(_MATCHES)
_LEARNING = 0.05


class Lookup:
    """It sees whether each guess would have been right even when none is sent, so learning costs no step."""

    def __init__(self, tokens: Sequence[int]) -> None:
        self._text = "".join(map(chr, tokens))  # a character for each token, for the speed of `rfind`
        self._chances = dict(_MATCHES)
        self._find()

    def follow(self, tokens: Sequence[int]) -> None:
        """Catch up with the sequence, which has these tokens now."""
        for character in map(chr, tokens[len(self._text) :]):
            if self._length:
                right = self._text[self._source] == character
                self._chances[self._length] += _LEARNING * (right - self._chances[self._length])
            self._text += character
            self._find()

    def guesses(self, most: int) -> list[tuple[int, float]]:
        """Each with the chance that it and all before it are right."""
        guesses, chance, following = [], 1.0, self._text[self._source : self._source + most]
        for index in range(most if self._length else 0):
            chance *= self._chances[_LENGTHS[bisect_right(_LENGTHS, self._length + index) - 1]]
            guesses.append((ord(following[index % len(following)]), chance))  # a match near the end is a cycle
        return guesses

    def _find(self) -> None:
        """The longest match, and where its continuation starts."""
        self._length, self._source = 0, len(self._text) - 1
        for length in _LENGTHS:
            if (start := self._text.rfind(self._text[-length:], 0, self._source)) < 0:
                return
            self._length, self._source = length, start + length
