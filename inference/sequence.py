"""One request inside the scheduler: its tokens, and the pages that hold their keys and values."""

from inference.pages import PagePool, page_key
from inference.request import Draw, TokenRequest
from inference.step import PAGE_TOKENS, Segment, pages_for


class Sequence:
    def __init__(self, sequence_id: int, request: TokenRequest, pool: PagePool) -> None:
        self.id, self.request, self._pool = sequence_id, request, pool
        self.tokens, self.pages = list(request.tokens), list[int]()
        self.sent = 0  # tokens whose KV is in the pages, or will be once the steps under way have run
        self.cached = 0  # of those, the ones that it found in the cache
        self.awaiting_token = False
        self._keys = [request.adapter.encode()]  # an adapter changes every key and value; then one for each page
        self._published = 0  # pages
        self._echo_from = request.echo_from or request.prompt_length  # the first position that is still to be scored
        self._first_step: int | None = None  # to write to these pages

    @property
    def unsent(self) -> int:
        return len(self.tokens) - self.sent

    @property
    def streaming(self) -> bool:
        """Its prompt is done."""
        return self.unsent <= 1 and bool(self.pages) and len(self.tokens) > len(self.request.tokens)

    @property
    def pages_missing(self) -> int:
        return max(pages_for(len(self.tokens)) - len(self.pages), 0)

    @property
    def first_output(self) -> int:
        """The first position whose logits are wanted: the last, unless the prompt is being scored."""
        return (self._echo_from if self._echo_from < self.request.prompt_length else len(self.tokens)) - 1

    def skip_cached(self) -> None:
        for index in range(self.sent // PAGE_TOKENS, self.first_output // PAGE_TOKENS):
            if (page := self._pool.share(self._key(index))) is None:
                return
            self._pool.give_back(self.pages[index : index + 1])
            self.pages[index : index + 1] = [page]
            self.cached += (index + 1) * PAGE_TOKENS - self.sent
            self.sent = (index + 1) * PAGE_TOKENS

    def send(self, step_id: int, count: int, guesses: tuple[int, ...] = ()) -> tuple[Segment, Draw | None]:
        """Its next `count` tokens, and as many guesses as there are pages for."""
        start, self.sent = self.sent, self.sent + count
        self.pages += self._pool.take(
            min(max(pages_for(self.sent + len(guesses)) - len(self.pages), 0), self._pool.free)
        )
        guesses = guesses[: len(self.pages) * PAGE_TOKENS - self.sent]
        self.awaiting_token = not self.unsent
        if self._first_step is None:
            self._first_step = step_id
        tokens, pages = (*self.tokens[start : self.sent], *guesses), self.pages[: pages_for(self.sent + len(guesses))]
        draw = self._draw(guesses)
        return Segment(self.id, start, tokens, tuple(pages), draw.rows if draw else 0, self.request.adapter), draw

    def computed(self, step_id: int, end: int) -> None:
        """That step came back, and left the right keys and values up to `end`. Others may now use the full pages."""
        if self._first_step is None or step_id < self._first_step:  # it wrote to pages that were given up since
            return
        self.sent = max(self.sent, end)
        for index in range(self._published, end // PAGE_TOKENS):
            self._pool.publish(self.pages[index], self._key(index))
            self._published = index + 1

    def release(self) -> None:
        self._pool.give_back(self.pages)
        self.pages, self.sent, self.cached, self._published, self._first_step = [], 0, 0, 0, None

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
