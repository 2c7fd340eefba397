"""From a stream of tokens to a stream of text. An unstreamed answer is these same pieces, joined."""

from collections.abc import Callable, Sequence

_INCOMPLETE = "\ufffd"
_CONTEXT_TOKENS = 8


class Detokenizer:
    """Gives each character once it is whole.

    A token's text depends on its neighbours (a character may span tokens; a leading space is dropped at the
    start), so each new token is decoded together with those of the piece before it.
    """

    def __init__(self, decode: Callable[[Sequence[int]], str], preceding: Sequence[int] = ()) -> None:
        self._decode = decode
        self._given, self._pending = list(preceding[-_CONTEXT_TOKENS:]), list[int]()

    def push(self, token: int) -> str:
        self._pending.append(token)
        text = self.flush()
        if not text or text.endswith(_INCOMPLETE):
            return ""
        self._given, self._pending = self._pending, []
        return text

    def interrupt(self) -> str:
        """Give up what is held back: a control token has come between."""
        text, self._given, self._pending = self.flush(), self._pending or self._given, []
        return text

    def flush(self) -> str:
        """The text of the tokens that are held back."""
        return self._decode(self._given + self._pending)[len(self._decode(self._given)) :]


class StopFilter:
    """Cuts text at the first stop string to be completed, however the text is divided into pieces."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = [stop for stop in stops if stop]
        self._held = ""
        self.stopped = ""  # by this string

    def push(self, piece: str) -> str:
        if self.stopped:
            return ""
        text = self._held + piece
        matches = [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]
        if matches:
            end, start = min(matches)
            self._held, self.stopped = "", text[start:end]
            return text[:start]
        may_begin = (i for i in range(len(text)) if any(stop.startswith(text[i:]) for stop in self._stops))
        safe = next(may_begin, len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        """What might have begun a stop string, and did not."""
        held, self._held = self._held, ""
        return held
