"""A model whose every output is a hash of its KV cache, so that any wrong page, layer or order changes the answer."""

import asyncio
from array import array
from contextlib import asynccontextmanager
from dataclasses import replace

from api.errors import Failure, Kind
from inference.request import Token
from inference.step import HIDDEN, PAGE_TOKENS, Segment, Tensor
from node.cluster.shortages import OutOfMemory
from node.cluster.values import Holding

LAYERS = 8
DIGESTS = ("d",) * (LAYERS + 1)


def through(cache, model, layers, segment, xs):
    """A slot depends on the one before it, and on the end of every earlier page."""
    for layer in layers:
        ys = []
        for position, x in enumerate(xs, segment.start):
            page, slot = divmod(position, PAGE_TOKENS)
            if slot == 0 or not ys:
                earlier = hash(tuple(cache.get((layer, p, PAGE_TOKENS - 1), 0) for p in segment.pages[:page]))
            before = cache.get((layer, segment.pages[page], slot - 1), 0)
            ys.append(hash((len(model), layer, x, before, earlier)))
            cache[layer, segment.pages[page], slot] = ys[-1]
        xs = ys
    return xs


def choose(x, tokens):
    """It repeats itself enough for some guesses to be right."""
    return tokens[-3] if len(tokens) > 2 and x % 3 else x // 3 % 1000


def reference(model, prompt, length):
    cache, tokens, done = {}, list(prompt), 0
    while len(tokens) < length:
        x = through(cache, model, range(LAYERS), Segment(0, done, (), tuple(range(64)), 0), tokens[done:])[-1]
        done = len(tokens)
        tokens.append(choose(x, tokens))
    return tokens[len(prompt) :]


class Workshop:
    def __init__(self, rng):
        self._rng, self.workers, self.short_of_memory = rng, [], False

    def transfers(self):
        return ()

    async def inspect(self, model):
        return Holding(DIGESTS)

    @asynccontextmanager
    async def worker(self, blueprint, share, on_layer):
        self.workers.append(worker := Worker(blueprint, share.layers, self._rng))
        try:
            await worker.work(self._rng.choice([0.1, 0.5, 0.5, 2, 2, 2, 2, 17]))  # some loads outlast any timeout
            if self.short_of_memory:
                self.short_of_memory = False
                raise OutOfMemory("It ran out of memory.", self._rng.choice([None, share.memory_bytes - 1]))
            yield worker
        finally:
            self.workers.remove(worker)


class Worker:
    def __init__(self, blueprint, layers, rng):
        self._model, self._layers, self._rng = blueprint.model.name, layers, rng
        self._pages, self._cache = blueprint.plan.kv_tokens // PAGE_TOKENS, {}
        self._turn, self.crashed = asyncio.Lock(), asyncio.Event()

    async def work(self, seconds):
        async with self._turn:
            await asyncio.sleep(seconds)
        if self.crashed.is_set():
            await self.watch()

    async def forward(self, step):
        await self.work(0.01 * len(self._layers) + (12 if step.rows > 30 and self._rng.random() < 0.01 else 0))
        tokens = [token for segment in step.segments for token in segment.tokens]
        xs, ys = iter(array("q", step.tensors[HIDDEN].data) if self._layers.start else tokens), []
        for segment in step.segments:
            assert max(segment.pages) < self._pages
            rows = through(self._cache, self._model, self._layers, segment, [next(xs) for _ in segment.tokens])
            ys += rows[len(rows) - segment.outputs :] if self._layers.stop == LAYERS else rows
        return replace(step, tensors={HIDDEN: Tensor("i64", (len(ys),), array("q", ys).tobytes())})

    async def sample(self, step, draws):
        await self.work(0.005)
        xs, drawn = iter(array("q", step.tensors[HIDDEN].data)), []
        for draw in draws:
            rows, tokens = [next(xs) for _ in range(1 + len(draw.guesses))], []
            while len(tokens) < len(rows) and tuple(tokens) == draw.guesses[: len(tokens)]:
                tokens.append(choose(rows[len(tokens)], [*draw.tokens, *tokens]))
            drawn.append(list(map(Token, tokens)))
        return drawn

    async def watch(self):
        await self.crashed.wait()
        raise Failure(Kind.WORKER_LOST, "The worker process crashed.")
