from collections import deque

from hypothesis import given, settings
from hypothesis import strategies as st

from inference.request import Finish, Sampling, TokenRequest
from inference.scheduler import Scheduler
from inference.step import PAGE_TOKENS

PAGES = 4


def request(prompt, answer_length, end=()):
    return TokenRequest(tuple(prompt), len(prompt), len(prompt) + answer_length, frozenset(end), Sampling())


def next_token(history):
    return hash(tuple(history)) % 1000


class Machine:
    """A model that remembers only through its pages, so a page that is shared or lost changes its answer."""

    def __init__(self, scheduler):
        self.scheduler, self.memory, self.ring, self.answers = scheduler, {}, deque(), {}

    def send(self):
        if work := self.scheduler.schedule():
            step, draws = work
            pages = [page for segment in step.segments for page in segment.pages]
            assert len(pages) == len(set(pages)) and set(pages) <= set(range(PAGES)) and step.rows <= 24
            self.ring.append((step, draws))
        return bool(work)

    def finish(self):
        if not self.ring:
            return False
        (step, draws), histories = self.ring.popleft(), []
        for segment in step.segments:
            slots = [(segment.pages[p // PAGE_TOKENS], p % PAGE_TOKENS) for p in range(segment.end)]
            self.memory.update(zip(slots[segment.start :], segment.tokens, strict=True))
            if segment.outputs:
                histories.append(tuple(self.memory[slot] for slot in slots))
        assert histories == [draw.tokens for draw in draws]
        for sequence, token in self.scheduler.complete(step, [next_token(h) for h in histories]).items():
            self.answers.setdefault(sequence, []).append(token.id)
        return True


actions = st.one_of(
    st.tuples(st.just("add"), st.integers(1, 70), st.integers(1, 58)),
    st.tuples(st.just("run"), st.integers(0, 3), st.integers(1, 20)),
    st.tuples(st.just("cancel"), st.integers(0, 8), st.just(0)),
)


@settings(max_examples=300)
@given(st.lists(actions, max_size=30))
def test_every_request_gets_its_own_answer_and_no_page_is_lost(script):
    machine = Machine(Scheduler(PAGES, step_tokens=24, step_sequences=5))
    requests, cancelled = {}, set()
    for action, a, b in script:
        if action == "add":
            asked = request([1000 * (len(requests) + 1) + i for i in range(a)], b)
            requests[machine.scheduler.add(asked)] = asked
        elif action == "cancel" and a in requests:
            machine.scheduler.remove(a)
            cancelled.add(a)
        elif action == "run":
            for _ in range(b):
                while len(machine.ring) <= a and machine.send():
                    pass
                machine.finish()
    for _ in range(5000):
        if not machine.send() | machine.finish():
            break

    assert sorted(machine.scheduler.pool.take(machine.scheduler.pool.free)) == list(range(PAGES))
    for sequence, asked in requests.items():
        alone = list(asked.tokens)
        while len(alone) < asked.max_length:
            alone.append(next_token(alone))
        got = [*asked.tokens, *machine.answers.get(sequence, [])]
        assert got == (alone[: len(got)] if sequence in cancelled else alone)


def test_a_long_prompt_is_chunked_and_shares_steps_with_a_running_answer():
    scheduler = Scheduler(100, step_tokens=16)
    running = scheduler.add(request([1, 2], 50))
    scheduler.complete(scheduler.schedule()[0], [7])
    long = scheduler.add(request(range(40), 5))
    step, draws = scheduler.schedule()
    assert [(s.sequence, len(s.tokens), s.outputs) for s in step.segments] == [(running, 1, 1), (long, 15, 0)]
    assert len(draws) == 1


def test_an_end_token_finishes_a_request():
    scheduler = Scheduler(1)
    sequence = scheduler.add(request([1], 9, end=[5]))
    assert scheduler.complete(scheduler.schedule()[0], [5])[sequence].finish is Finish.STOP
    assert scheduler.schedule() is None
