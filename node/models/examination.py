"""What `node check` and `node models` find out."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from api.errors import Failure, Kind
from download.folder import Folder
from download.places import Copy
from inference.adapters.lora import declared_base, is_adapter
from inference.errors import EncoderError
from inference.text.opening import has_tokenizer
from node.models.catalog import Catalog
from node.models.files import FILE_ERRORS, Files
from node.models.holdings import describe_share
from node.models.options import ModelOptions
from node.settings import ModelSettings
from partitioning.plan import Device
from partitioning.planner import choose_context, wanted_context
from partitioning.refusal import explain_refusal

_ENCODER = "sentence-transformers, for embeddings"


def examine(
    text: str, settings: ModelSettings, context: int | None, devices: Sequence[Device], report: dict[str, Any]
) -> None:
    """Fills in `report` as far as it gets, and raises what stops it. `devices` may be none, if they are not known."""
    *others, name = (options := ModelOptions.of(replace(settings, models=[*settings.models, text]))).preload
    options = replace(options, preload=others)
    catalog = Catalog(options, Files(options))
    name = asyncio.run(catalog.resolve(str(name)))
    try:
        model = asyncio.run(catalog.open(name, fetch=False))
    except EncoderError:
        encoder = asyncio.run(catalog.open_encoder(name, fetch=False))
        report |= {"path": str(encoder.copy.path), "format": _ENCODER, "warnings": []}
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
    if context and context > costs.max_context:
        report["warnings"].append(f"--context {context} is cut to the model's own, {costs.max_context} tokens.")
    if devices and granted is None:
        numbers = explain_refusal(devices, costs, context, model.demand.lighter)
        raise Failure(Kind.DOES_NOT_FIT, f"{name} does not fit. {numbers}")


def inventory(settings: ModelSettings) -> tuple[list[dict[str, Any]], str]:
    """Every copy on disk, and the places that were searched."""
    options = ModelOptions.of(settings)
    files, entries = Files(options), []
    for copy in options.library.copies():
        folder, form, problem = Folder(copy.path), "", ""
        try:
            if is_adapter(folder):
                form = f"{files.lora(copy).format} for {declared_base(folder) or 'an unnamed base'}"
            else:
                form, problem = files.checkpoint(copy).format, describe_share(files.checkpoint(copy))
                if not problem and not has_tokenizer(folder):
                    problem = "It has no tokenizer, so this node can run its layers but not take its requests."
        except EncoderError:
            form, problem = _ENCODER, _encoder_problem(files, copy)
        except FILE_ERRORS as error:
            problem = str(error)
        size_bytes = sum(size for _, size, _ in folder.stamp())
        entries.append(
            {"id": copy.name, "path": str(copy.path), "size_bytes": size_bytes, "format": form, "problem": problem}
        )
    return entries, options.library.places()


def _encoder_problem(files: Files, copy: Copy) -> str:
    try:
        files.encoder(copy)
    except FILE_ERRORS as error:
        return str(error)
    return ""
