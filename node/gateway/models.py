"""Opening, loading and unloading a model by name, whether it is a language model or an encoder."""

from download.names import ModelName
from inference.errors import EncoderError
from node.cluster.peer import Directory
from node.cluster.placement import Placement
from node.cluster.replay import until_loaded
from node.gateway.encoders import Encoders
from node.models.catalog import Catalog, OpenEncoder, OpenModel
from node.models.drafts import Drafts
from node.models.pooling import open_in_cluster


class Models:
    def __init__(
        self, directory: Directory, catalog: Catalog, drafts: Drafts, placement: Placement, encoders: Encoders
    ) -> None:
        self.directory, self.catalog, self.drafts = directory, catalog, drafts
        self.placement, self.encoders = placement, encoders

    async def open(self, name: ModelName, *, fetch: bool = True, loras: bool = False) -> OpenModel | OpenEncoder:
        try:
            return await open_in_cluster(self.catalog, self.directory, name, fetch=fetch, loras=loras)
        except EncoderError:
            return await self.catalog.open_encoder(name, fetch=fetch)

    async def load(self, name: ModelName, loras: bool = False) -> None:
        model = await self.open(name, loras=loras)
        if isinstance(model, OpenEncoder):
            await self.encoders.embed(model, ["ready"], truncate=True)
        else:
            await until_loaded(self.placement, await self.drafts.demand_of(model))

    async def unload(self, name: ModelName) -> None:
        model = await self.open(name, fetch=False)
        if isinstance(model, OpenEncoder):
            self.encoders.unload(model)
        else:
            await self.placement.unload(model.demand.model)
