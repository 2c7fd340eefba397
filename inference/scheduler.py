"""Continuous batching over a paged KV cache. Holds no tensors and does no I/O.

Several steps may be on their way at once. Every stage runs steps in the order of scheduling, so a page that
is given back can be handed out again at once: its new owner writes only after the old one has read.
"""

from dataclasses import dataclass, field
from itertools import count

from inference.pages import PagePool
from inference.request import Draw, Finish, Token, TokenRequest
from inference.step import PAGE_TOKENS, STEP_SEQUENCES, STEP_TOKENS, Segment, Step


@dataclass
class _Sequence:
    id: int
    request: TokenRequest
    tokens: list[int]
    pages: list[int] = field(default_factory=list)
    sent: int = 0  # tokens whose KV is in the pages, or will be once the steps under way have run
    awaiting_token: bool = False

    @property
    def pages_missing(self) -> int:
        return -(-len(self.tokens) // PAGE_TOKENS) - len(self.pages)


class Scheduler:
    """The pool must hold the longest request. The oldest sequence can then always go on, so none starves."""

    def __init__(self, pages: int, step_tokens: int = STEP_TOKENS, step_sequences: int = STEP_SEQUENCES) -> None:
        self.pool = PagePool(pages)
        self._step_tokens, self._step_sequences = step_tokens, step_sequences
        self._sequences: dict[int, _Sequence] = {}  # oldest first
        self._sequence_ids, self._step_ids = count(), count()

    def add(self, request: TokenRequest) -> int:
        sequence = _Sequence(next(self._sequence_ids), request, list(request.tokens))
        self._sequences[sequence.id] = sequence
        return sequence.id

    def remove(self, sequence_id: int) -> None:
        if sequence := self._sequences.pop(sequence_id, None):
            self.pool.give_back(sequence.pages)

    def schedule(self) -> tuple[Step, list[Draw]] | None:
        """The next step, with a draw for each segment that has an output. None if nothing can run now."""
        ready = [sequence for sequence in self._give_pages() if not sequence.awaiting_token]
        # Streams under way go first; prompts share what is left of the step, oldest first.
        ready.sort(key=lambda sequence: len(sequence.tokens) - sequence.sent > 1)
        segments, draws, budget = [], [], self._step_tokens
        for sequence in ready:
            tokens = tuple(sequence.tokens[sequence.sent : sequence.sent + budget])
            if not tokens:
                break
            start, budget = sequence.sent, budget - len(tokens)
            sequence.sent += len(tokens)
            sequence.awaiting_token = sequence.sent == len(sequence.tokens)
            pages = tuple(sequence.pages[: -(-sequence.sent // PAGE_TOKENS)])
            segments.append(
                Segment(sequence.id, start, tokens, pages, int(sequence.awaiting_token), sequence.request.adapter)
            )
            if sequence.awaiting_token:
                draws.append(Draw(tuple(sequence.tokens), sequence.request.prompt_length, sequence.request.sampling))
        return (Step(next(self._step_ids), tuple(segments)), draws) if segments else None

    def complete(self, step: Step, token_ids: list[int]) -> dict[int, Token]:
        """Take the tokens drawn for a step, and return them by sequence. A finished sequence is removed."""
        results = {}
        for segment, token_id in zip((s for s in step.segments if s.outputs), token_ids, strict=True):
            sequence = self._sequences.get(segment.sequence)
            if sequence is None:  # its client left meanwhile
                continue
            sequence.tokens.append(token_id)
            sequence.awaiting_token = False
            finish = None
            if token_id in sequence.request.end_tokens:
                finish = Finish.STOP
            elif len(sequence.tokens) >= sequence.request.max_length:
                finish = Finish.LENGTH
            if finish:
                self.remove(sequence.id)
            results[sequence.id] = Token(token_id, finish)
        return results

    def _give_pages(self) -> list[_Sequence]:
        """The oldest sequences, as many as can have pages for all of their tokens.

        A running sequence that outgrows the pool takes pages from the youngest, which is computed again later.
        """
        queue = list(self._sequences.values())[: self._step_sequences]
        for index, sequence in enumerate(queue):
            if sequence.pages and sequence.pages_missing > self.pool.free:
                self._preempt(next(younger for younger in reversed(queue) if younger.pages))
            if sequence.pages_missing > self.pool.free:
                return queue[:index]
            sequence.pages += self.pool.take(sequence.pages_missing)
        return queue

    def _preempt(self, sequence: _Sequence) -> None:
        self.pool.give_back(sequence.pages)
        sequence.pages, sequence.sent = [], 0
