"""From an opened model to what the planner needs to know of it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, partial

from download.names import ModelName
from download.places import Copy
from inference.adapters.lora import Lora
from inference.checkpoints.checkpoint import Checkpoint
from inference.footprint import footprint
from inference.spec import Precision
from inference.step import FEWEST_SLOTS, PAGE_TOKENS
from node.cluster.decision import Demand
from node.cluster.values import Adapter, Model
from partitioning.plan import LayerCost, ModelCosts


@lru_cache(maxsize=512)  # every request asks, and a large model has thousands of tensors
def costs_of(checkpoint: Checkpoint, precision: Precision, backend: str = "cpu") -> ModelCosts:
    sizes = footprint(checkpoint, precision, backend)
    return ModelCosts(
        layers=tuple(LayerCost(**vars(layer)) for layer in sizes.layers),
        driver_bytes=sizes.driver_bytes,
        working_bytes=sizes.working_bytes,
        working_bytes_per_token=sizes.working_bytes_per_token,
        max_context=checkpoint.spec.max_context,
        page_tokens=PAGE_TOKENS,
        head_bytes=sizes.head_bytes,
        hop_bytes=4 * (checkpoint.spec.hidden + checkpoint.spec.layers * checkpoint.spec.layer_inputs),
        fewest_slots=FEWEST_SLOTS,
        drag=sizes.drag,
        elsewhere=partial(costs_of, checkpoint, precision),
    )


def demand_for(name: ModelName, checkpoint: Checkpoint, copy: Copy) -> Demand:
    names_the_file = name.tag and name.tag.lower() == copy.variant.lower()  # an F16 file may hold MXFP4 experts
    precision = Precision(name.tag.lower()) if name.tag and not names_the_file else checkpoint.precision
    costs = costs_of(checkpoint, precision)
    others = {
        str(replace(name, tag=tag)): costs_of(checkpoint, tag) for tag in (Precision.BF16, Precision.Q8, Precision.Q4)
    }
    lighter = {other: sizes for other, sizes in others.items() if sizes.total_bytes(1) < costs.total_bytes(1)}
    model = Model(
        str(name), _source(copy), checkpoint.fingerprint, precision, checkpoint.digests, (), checkpoint.spec.traits
    )
    return Demand(model, costs, lighter)


def describe_adapter(copy: Copy, lora: Lora, base: Checkpoint) -> Adapter:
    layer_bytes = max(lora.held_bytes(f"layers.{index}.") for index in range(base.spec.layers))
    return Adapter(
        copy.repo, _source(copy), lora.fingerprint, layer_bytes, lora.held_bytes("") - lora.held_bytes("layers.")
    )


def with_adapters(demand: Demand, adapters: Sequence[Adapter]) -> Demand:
    return replace(
        demand, model=replace(demand.model, adapters=tuple(dict.fromkeys([*demand.model.adapters, *adapters])))
    )


def _source(copy: Copy) -> str:
    return (
        str(ModelName(copy.repo, copy.commit, variant=copy.variant or None)) if copy.commit and "/" in copy.repo else ""
    )
