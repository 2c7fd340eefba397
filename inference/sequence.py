"""One request inside the scheduler: its tokens, the pages that hold their keys and values, and its slot."""

from dataclasses import dataclass
from itertools import takewhile

from inference.pages import PagePool, page_key
from inference.request import Draw, TokenRequest
from inference.slots import Slot
from inference.spec import Traits
from inference.step import PAGE_TOKENS, Segment, StateOp, pages_for


@dataclass(frozen=True)
class Sent:
    segment: Segment
    draw: Draw | None
    ops: list[StateOp]


class Sequence:
    def __init__(
        self, sequence_id: int, request: TokenRequest, pool: PagePool, slots: PagePool | None, traits: Traits
    ) -> None:
        self.id, self.request, self._pool, self._slots, self._traits = sequence_id, request, pool, slots, traits
        self.tokens, self.pages = list(request.tokens), list[int]()
        self.sent = 0  # tokens whose KV is in the pages, or will be once the steps under way have run
        self.cached = 0  # of those, the ones that it found in the cache
        self.awaiting_token = False
        self._slot: Slot | None = None
        # Recurrent state cannot take a guess back, so a guess leaves no mark on it, and a right one is sent again.
        self._marked = 0
        self._keys = list[bytes]()  # of whatever changes every key and value; then one for each page
        self._published = 0  # pages
        self._echo_from = request.echo_from or request.prompt_length  # the first position that is still to be scored
        self._first_step: int | None = None  # to write to these pages
        self.release()

    @property
    def unsent(self) -> int:
        return len(self.tokens) - self.sent

    @property
    def resent(self) -> int:
        """The rows that its next segment has before its new tokens."""
        return self.sent - self._marked if self._traits.recurrent else 0

    @property
    def streaming(self) -> bool:
        """Its prompt is done."""
        return self.unsent <= 1 and bool(self.pages) and len(self.tokens) > len(self.request.tokens)

    @property
    def pages_missing(self) -> int:
        return max(pages_for(len(self.tokens)) - len(self.pages), 0)

    @property
    def lacks_slot(self) -> bool:
        return bool(self._slots and not self._slot)

    @property
    def first_output(self) -> int:
        """The first position whose logits are wanted: the last, unless the prompt is being scored."""
        return (self._echo_from if self._echo_from < self.request.prompt_length else len(self.tokens)) - 1

    def restart_if_stretched(self) -> None:
        """Past a model's `rope_switch`, every key and value is computed again."""
        if not self._stretched and 0 < self._traits.rope_switch < len(self.tokens):
            self.release()

    def skip_cached(self) -> None:
        """With slots this happens once, and only as far as a snapshot."""
        usable = range(self.sent // PAGE_TOKENS, self.first_output // PAGE_TOKENS)
        if self._slots:
            if self._slot or not self._slots.free:
                return
            found = len(list(takewhile(self._pool.holds, map(self._key, usable))))
            self._slot = Slot(self._slots, self._key, self.request.prompt_length, found)
            usable = range(self._slot.start // PAGE_TOKENS)
        for index in usable:
            if (page := self._pool.share(self._key(index))) is None:
                return
            self._pool.give_back(self.pages[index : index + 1])
            self.pages[index : index + 1] = [page]
            self.cached += (index + 1) * PAGE_TOKENS - self.sent
            self.sent = self._marked = (index + 1) * PAGE_TOKENS

    def send(self, step_id: int, count: int, guesses: tuple[int, ...] = ()) -> Sent:
        """Up to `count` of its next tokens, and as many guesses as there are pages for."""
        start, slot, switch = self.sent - self.resent, self._slot, self._traits.rope_switch
        self.sent = slot.chunk_end(self.sent, self.sent + count) if slot else self.sent + count
        guesses = guesses[: switch - self.sent] if switch and not self._stretched else guesses
        self.pages += self._pool.take(
            min(max(pages_for(self.sent + len(guesses)) - len(self.pages), 0), self._pool.free)
        )
        guesses = guesses[: len(self.pages) * PAGE_TOKENS - self.sent]
        self.awaiting_token = not self.unsent
        if self._first_step is None:
            self._first_step = step_id

        # A ring still holds the state of a few tokens back. Recurrent state must stop at a page's end to be copied.
        page_end = self.sent // PAGE_TOKENS * PAGE_TOKENS
        in_answer = self.awaiting_token and start >= self.request.prompt_length
        self._marked = page_end if in_answer and start < page_end else self.sent
        ops = (
            slot.ops(step_id, page_end if self._marked == page_end or not self._traits.recurrent else None)
            if slot
            else []
        )
        tokens, pages = (*self.tokens[start : self.sent], *guesses), self.pages[: pages_for(self.sent + len(guesses))]
        draw, passing = self._draw(guesses), start + len(tokens) - self._marked if self._traits.recurrent else 0
        place = (self.request.adapter, slot.id if slot else 0, passing, self._stretched)
        return Sent(Segment(self.id, start, tokens, tuple(pages), draw.rows if draw else 0, *place), draw, ops)

    def computed(self, step_id: int, end: int) -> None:
        """That step came back, and left the right keys and values up to `end`. Others may now use the full pages."""
        if self._first_step is None or step_id < self._first_step:  # it wrote to pages that were given up since
            return
        self.sent = max(self.sent, end)
        for index in range(self._published, end // PAGE_TOKENS):
            self._pool.publish(self.pages[index], self._key(index))
            self._published = index + 1
        if self._slot:
            self._slot.computed(step_id)

    def release(self) -> None:
        self._pool.give_back(self.pages)
        if self._slot:
            self._slot.release()
        self.pages, self._slot, self._first_step = [], None, None
        self.sent = self.cached = self._marked = self._published = 0
        self._stretched = 0 < self._traits.rope_switch < len(self.tokens)
        self._keys = [f"{self.request.adapter} {self._stretched}".encode()]

    def _draw(self, guesses: tuple[int, ...]) -> Draw | None:
        request = self.request
        echoes = request.tokens[self._echo_from : min(self.sent + 1, request.prompt_length)]
        self._echo_from += len(echoes)
        if not (echoes or self.awaiting_token):
            return None
        return Draw(
            tuple(self.tokens),
            request.prompt_length,
            request.sampling,
            guesses,
            echoes,
            self.awaiting_token,
            request.alternatives,
            request.grammar,
            request.end_tokens,
            self.id,
        )

    def _key(self, index: int) -> bytes:
        for page in range(len(self._keys) - 1, index + 1):
            self._keys.append(page_key(self._keys[-1], self.tokens[page * PAGE_TOKENS : (page + 1) * PAGE_TOKENS]))
        return self._keys[index + 1]
