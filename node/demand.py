"""From an opened model to what the planner needs to know of it."""

from dataclasses import replace

from api.errors import Failure, Kind
from download.names import ModelName
from inference.checkpoints.checkpoint import Checkpoint
from inference.footprint import footprint
from inference.spec import ModelSpec, Precision
from inference.step import PAGE_TOKENS
from node.cluster.decision import Demand
from node.cluster.values import Model
from partitioning.plan import LayerCost, ModelCosts


def tagged_precision(name: ModelName) -> Precision | None:
    try:
        return Precision(name.tag.lower()) if name.tag else None
    except ValueError:
        tags = ", ".join(f":{precision}" for precision in Precision)
        raise Failure(Kind.INVALID, f":{name.tag} is not a precision. Use one of {tags}, or none.", "model") from None


def costs_of(spec: ModelSpec, precision: Precision) -> ModelCosts:
    sizes = footprint(spec, precision)
    return ModelCosts(
        layers=(LayerCost(sizes.layer_bytes, sizes.kv_bytes_per_token),) * spec.layers,
        driver_bytes=sizes.driver_bytes,
        working_bytes=sizes.working_bytes,
        working_bytes_per_token=sizes.working_bytes_per_token,
        max_context=spec.max_context,
        page_tokens=PAGE_TOKENS,
    )


def demand_for(name: ModelName, checkpoint: Checkpoint, commit: str | None) -> Demand:
    precision = tagged_precision(name) or checkpoint.precision
    lighter = {
        str(replace(name, tag=other)): costs_of(checkpoint.spec, other)
        for other in (Precision.BF16, Precision.Q8, Precision.Q4)
        if other.group_bytes < precision.group_bytes
    }
    model = Model(str(name), commit or "", checkpoint.fingerprint, precision)
    return Demand(model, costs_of(checkpoint.spec, precision), lighter)
