"""The seams of the cluster logic: other nodes, and this node's workers. Every method may raise `Failure`."""

from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import NoReturn, Protocol

from download.progress import Transfer
from inference.request import Draw, Lexicon, Token, TokenRequest
from inference.step import Step
from node.cluster.values import Blueprint, Holding, Hop, Model, Node, Speed, Status
from partitioning.plan import Stage


class Peer(Protocol):
    """What any node can ask of any node, itself included. One that cannot be reached fails with PLAN_LOST."""

    async def status(self) -> Status: ...

    async def inspect(self, model: Model) -> Holding: ...

    async def fetch(self, model: Model, layers: range) -> None:
        """Get those layers onto the node's disk, and load nothing."""

    async def reserve(self, blueprint: Blueprint) -> None:
        """Lease the memory of the node's stages. BUSY if it is taken, or if another plan has the same model there."""

    async def renew(self, plan_id: str) -> None:
        """Extend the lease. If a stage has failed, raise why."""

    async def release(self, plan_id: str) -> None:
        """End the lease, and return when its memory is free."""

    async def load(self, plan_id: str) -> None:
        """Load the leased stages, and return when they can run steps."""

    async def drive(self, plan_id: str) -> None:
        """Hand the plan to its first stage, which loads the others and renews their leases from now on."""

    async def retire(self, plan_id: str, for_good: bool = False) -> bool:
        """Ask a driver to unload its plan. False if requests are running. `for_good` tells keepers to let it go."""

    async def teach(self, plan_id: str, lexicon: Lexicon) -> None:
        """Give a driver what requests with a grammar need. Returns once the model is ready."""

    def generate(self, plan_id: str, request: TokenRequest) -> AsyncGenerator[Token | None, None]:
        """None once the model is ready and the request accepted, then its tokens. Closing it stops the work."""

    async def ring(self, hops: AsyncIterator[Hop]) -> None:
        """Take steps from the stage before, for as long as the plan lasts."""


class Directory(Protocol):
    def nodes(self) -> list[Node]:
        """The live members, this node first."""

    def peer(self, node_id: str, name: str) -> Peer:
        """`name` is for messages, should the node be gone."""

    def speed(self) -> Speed:
        """This node's."""


class Worker(Protocol):
    """A loaded stage. It runs calls in the order in which they are made."""

    async def forward(self, step: Step) -> Step: ...

    async def sample(self, step: Step, draws: Sequence[Draw]) -> list[list[Token]]:
        """The tokens of each draw: its echoes, one new one, and one more for each guess that was right."""

    async def learn(self, lexicon: Lexicon) -> None: ...

    async def draft(self, tokens: Sequence[int], count: int) -> tuple[tuple[int, ...], float]:
        """Up to `count` guesses of the draft model at what follows, and the seconds that one took."""

    async def watch(self) -> NoReturn:
        """Raise when the worker dies."""


class Workshop(Protocol):
    async def inspect(self, model: Model) -> Holding: ...

    async def fetch(self, model: Model, layers: range) -> None: ...

    def transfers(self) -> tuple[Transfer, ...]: ...

    def worker(
        self, blueprint: Blueprint, share: Stage, on_layer: Callable[[], None]
    ) -> AbstractAsyncContextManager[Worker]:
        """Entering fetches and loads the layers, with a call after each; leaving returns all of their memory."""
