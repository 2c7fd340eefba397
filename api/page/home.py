"""What the page asks of the node, beyond `Service`."""

from typing import Protocol

from aiohttp import web

from inference.text.chat import Json


class Home(Protocol):
    """Methods raise `Failure`."""

    @property
    def urls(self) -> list[str]:
        """At which other devices reach this node."""

    async def cluster(self) -> Json:
        """As /cluster, with the models that `load` is still working on or has been refused."""

    async def models(self) -> Json: ...

    async def examine(self, name: str) -> Json:
        """How a model would fit. Its headers may be fetched, but no weights."""

    async def load(self, name: str, spread: bool | None) -> None:
        """Returns at once. The work goes on when the phone that asked for it is locked."""

    async def unload(self, name: str) -> None:
        """It also ends a `load`, or dismisses its refusal."""

    async def invite(self, caller: str) -> Json: ...

    async def join(self, code: str, peer: str | None, caller: str) -> None: ...

    async def markdown(self, text: str) -> Json: ...


HOME = web.AppKey[Home]("home")
