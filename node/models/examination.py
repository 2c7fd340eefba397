"""What `node check` finds out."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from api.errors import Failure, Kind
from inference.errors import EncoderError
from node.models.catalog import Catalog
from node.models.files import Files
from node.models.holdings import describe_share
from node.models.inventory import ENCODER
from node.models.options import ModelOptions
from node.settings import ModelSettings
from partitioning.plan import Device
from partitioning.planner import choose_context, wanted_context
from partitioning.refusal import explain_refusal


def examine(
    text: str, settings: ModelSettings, context: int | None, devices: Sequence[Device], report: dict[str, Any]
) -> None:
    """Fills in `report` as far as it gets, and raises what stops it. `devices` may be none, if they are not known."""
    *others, name = (options := ModelOptions.of(replace(settings, models=[*settings.models, text]))).preload
    options = replace(options, preload=others)
    catalog = Catalog(options, files := Files(options))
    name = asyncio.run(catalog.resolve(str(name)))
    try:
        model = asyncio.run(catalog.open(name, fetch=False))
    except EncoderError:
        encoder = asyncio.run(catalog.open_encoder(name, fetch=False))
        report |= {"path": str(encoder.copy.path), "format": ENCODER, "warnings": []}
        report |= {"context": encoder.spec.max_tokens, "memory_bytes": encoder.spec.weight_bytes}
        return
    costs = model.demand.costs_with_adapters()
    granted = choose_context(devices, costs, context)
    tokens = granted or wanted_context(costs, context)
    report |= {
        "path": str(model.copy.path),
        "format": model.checkpoint.format,
        "adapter": f"{model.lora.format} in {model.lora.where}" if model.lora else None,
        "tokenizer": model.tokenizer.description,
        "template": model.tokenizer.template_origin,
        "context": tokens,
        "memory_bytes": (costs.on(devices[0]) if devices else costs).total_bytes(tokens),
        "warnings": list(filter(None, [model.warning, model.checkpoint.note])),
    }
    if share := describe_share(model.checkpoint, files.held_parts(model.copy)):
        report["warnings"].append(f"{share} Other nodes must have the rest, or it is fetched.")
    if context and context > costs.max_context:
        report["warnings"].append(f"--context {context} is cut to the model's own, {costs.max_context} tokens.")
    if devices and granted is None:
        numbers = explain_refusal(devices, costs, context, model.demand.lighter)
        raise Failure(Kind.DOES_NOT_FIT, f"{name} does not fit. {numbers}")
