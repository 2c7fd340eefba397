"""Opening, fetching, loading and unloading a model by name, whether it is a language model or an encoder."""

from dataclasses import replace

from api.errors import Failure, Kind
from api.service import MAY_DOWNLOAD
from download.names import ModelName
from inference.errors import EncoderError
from node.cluster.decision import Demand
from node.cluster.peer import Directory
from node.cluster.placement import Placement
from node.cluster.replay import until_loaded
from node.cluster.survey import Survey
from node.gateway.encoders import Encoders
from node.models.catalog import Catalog, OpenEncoder, OpenModel
from node.models.drafts import Drafts
from node.models.holdings import Holdings
from node.models.pooling import open_in_cluster
from partitioning.plan import Plan


class Models:
    def __init__(
        self,
        directory: Directory,
        catalog: Catalog,
        holdings: Holdings,
        drafts: Drafts,
        placement: Placement,
        encoders: Encoders,
    ) -> None:
        self.directory, self.catalog, self.holdings, self._drafts = directory, catalog, holdings, drafts
        self.placement, self.encoders = placement, encoders

    async def open(self, name: ModelName, *, fetch: bool = True, loras: bool = False) -> OpenModel | OpenEncoder:
        try:
            return await self.open_language_model(name, fetch=fetch, loras=loras)
        except EncoderError:
            return await self.open_encoder(name, fetch=fetch)

    async def open_language_model(self, name: ModelName, *, fetch: bool = True, loras: bool = False) -> OpenModel:
        return await open_in_cluster(
            self.catalog, self.directory, name, fetch=fetch and MAY_DOWNLOAD.get(), loras=loras
        )

    async def open_encoder(self, name: ModelName, *, fetch: bool = True) -> OpenEncoder:
        return await self.catalog.open_encoder(name, fetch=fetch and MAY_DOWNLOAD.get())

    async def demand_of(self, model: OpenModel) -> Demand:
        demand = await self._drafts.demand_of(model)
        if demand.draft:  # which the owner chose
            self.holdings.allow(demand.draft.model)
        if MAY_DOWNLOAD.get():
            self.holdings.allow(demand.model)
        return replace(demand, may_fetch=MAY_DOWNLOAD.get())

    async def pull(self, name: ModelName, for_cluster: bool) -> Plan | None:
        """All of it onto this node; or each node's share, and the plan that gave those."""
        if not MAY_DOWNLOAD.get():
            raise Failure(Kind.FORBIDDEN, "Only the node's owner, or a request with its API key, can start a download.")
        if isinstance(model := await self.open(name), OpenEncoder):
            return None
        self.holdings.allow(model.demand.model)
        if for_cluster:
            return await self.placement.fetch_shares(model.demand)
        try:
            await self.holdings.obtain(model.demand.model, range(model.checkpoint.spec.layers), whole=True)
        except Failure as failure:
            raise Failure(Kind.UNAVAILABLE, failure.message) from failure
        return None

    async def load(self, name: ModelName, loras: bool = False, spread: bool | None = None) -> None:
        model = await self.open(name, loras=loras)
        if isinstance(model, OpenEncoder):
            await self.encoders.embed(model, ["ready"], truncate=True)
            return
        if spread is not None:
            await self.placement.switch(model.demand.model, spread)
        await until_loaded(self.placement, await self.demand_of(model))

    async def unload(self, name: ModelName) -> None:
        for deployment in (await Survey.take(self.directory)).deployments():
            if deployment.blueprint.model.name == str(name):  # whose files may all be on other nodes
                await self.placement.unload(deployment.blueprint.model)
                return
        model = await self.open(name, fetch=False)
        if isinstance(model, OpenEncoder):
            self.encoders.unload(model)
        else:
            await self.placement.unload(model.demand.model)
