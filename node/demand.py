"""From an opened model to what the planner needs to know of it."""

from dataclasses import replace

from api.errors import Failure, Kind
from download.names import ModelName
from inference.checkpoints.checkpoint import Checkpoint
from inference.footprint import footprint
from inference.spec import TAGS, Precision
from inference.step import PAGE_TOKENS
from node.cluster.decision import Demand
from node.cluster.values import Model
from partitioning.plan import LayerCost, ModelCosts


def tagged_precision(name: ModelName) -> Precision | None:
    if name.tag and name.tag.lower() not in TAGS:
        tags = ", ".join(f":{precision}" for precision in TAGS)
        raise Failure(Kind.INVALID, f":{name.tag} is not a precision. Use one of {tags}, or none.", "model")
    return Precision(name.tag.lower()) if name.tag else None


def costs_of(checkpoint: Checkpoint, precision: Precision) -> ModelCosts:
    sizes = footprint(checkpoint, precision)
    return ModelCosts(
        layers=tuple(LayerCost(size, sizes.kv_bytes_per_token) for size in sizes.layer_bytes),
        driver_bytes=sizes.driver_bytes,
        working_bytes=sizes.working_bytes,
        working_bytes_per_token=sizes.working_bytes_per_token,
        max_context=checkpoint.spec.max_context,
        page_tokens=PAGE_TOKENS,
    )


def demand_for(name: ModelName, checkpoint: Checkpoint, commit: str | None) -> Demand:
    precision = tagged_precision(name) or checkpoint.precision
    costs = costs_of(checkpoint, precision)
    lighter = {
        str(replace(name, tag=other)): cheaper
        for other in (Precision.BF16, Precision.Q8, Precision.Q4)
        if (cheaper := costs_of(checkpoint, other)).layers[0].weight_bytes < costs.layers[0].weight_bytes
    }
    model = Model(str(name), commit or "", checkpoint.fingerprint, precision)
    return Demand(model, costs, lighter)
