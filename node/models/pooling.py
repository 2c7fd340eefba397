"""Opening a model whose shard files may be spread over the cluster, so that no node has them all."""

from contextlib import suppress
from dataclasses import replace

from download.errors import NotFoundError
from download.names import ModelName
from inference.checkpoints.checkpoint import fingerprint_of
from node.cluster.peer import Directory
from node.cluster.survey import Survey, holdings_of
from node.models.catalog import Catalog, OpenModel
from node.models.files import FILE_ERRORS


async def open_in_cluster(
    catalog: Catalog, directory: Directory, name: ModelName, *, fetch: bool = True, loras: bool = False
) -> OpenModel:
    """The digests of the layers that this node lacks come from peers, so every gateway arrives at one fingerprint."""
    try:
        opened = await catalog.open(name, fetch=fetch, whole=False, loras=loras)
    except NotFoundError as error:
        running = (await Survey.take(directory)).running()
        if plan := next((d.blueprint.plan for d in running if d.blueprint.model.name == str(name)), None):
            raise NotFoundError(f"{error} Or send the request to {plan.stages[0].node_name}, which has it.") from error
        raise
    model = opened.demand.model
    if all(model.digests):
        return opened
    with suppress(*FILE_ERRORS):  # the cache has some of the shards, and the store the headers of all
        return await catalog.open(name, fetch=False, loras=loras)
    holdings = await holdings_of(directory, directory.nodes(), model)
    known = [holding.digests for holding in holdings.values() if holding.digests]
    digests = tuple(next(filter(None, part), "") for part in zip(model.digests, *known, strict=True))
    if not all(digests):
        return await catalog.open(name, fetch=fetch, loras=loras)  # which fetches the rest, or names what is missing
    model = replace(model, digests=digests, fingerprint=fingerprint_of(opened.checkpoint.spec, digests))
    return replace(opened, demand=replace(opened.demand, model=model))
