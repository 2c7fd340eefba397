"""What `node check` and `node models` find out."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from api.errors import Failure, Kind
from download.library import Library
from download.partial import PartialFolder, open_folder
from download.places import Copy
from inference.adapters.lora import declared_base, is_adapter
from inference.errors import EncoderError
from inference.text.opening import has_tokenizer
from node.models.catalog import Catalog
from node.models.demand import costs_of
from node.models.files import FILE_ERRORS, Files
from node.models.holdings import describe_layers, describe_share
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
    catalog = Catalog(options, files := Files(options))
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
    if share := describe_share(model.checkpoint, files.held_parts(model.copy)):
        report["warnings"].append(f"{share} Other nodes must have the rest, or it is fetched.")
    if context and context > costs.max_context:
        report["warnings"].append(f"--context {context} is cut to the model's own, {costs.max_context} tokens.")
    if devices and granted is None:
        numbers = explain_refusal(devices, costs, context, model.demand.lighter)
        raise Failure(Kind.DOES_NOT_FIT, f"{name} does not fit. {numbers}")


@dataclass(frozen=True)
class Entry:
    """One copy, as `node models` lists it."""

    id: str
    size_bytes: int  # of the whole model
    stored_bytes: int
    format: str = ""
    problem: str = ""
    layers: str = "all"
    fits: bool | None = None  # on the devices that were given; None where that cannot be said


def inventory(library: Library, files: Files, devices: Sequence[Device]) -> dict[Copy, Entry]:
    entries = {}
    for copy in library.copies():
        folder = open_folder(copy.path)
        entry = Entry(copy.name, sum(size for _, size, _ in folder.stamp()), folder.stored_bytes())
        try:
            if is_adapter(folder):
                entry = replace(
                    entry, format=f"{files.lora(copy).format} for {declared_base(folder) or 'an unnamed base'}"
                )
            else:
                entry = _of_model(entry, copy, files, devices)
        except EncoderError:
            entry = replace(entry, format=_ENCODER, problem=_encoder_problem(files, copy))
        except FILE_ERRORS as error:
            entry = replace(entry, problem=str(error), layers="none")
        entries[copy] = entry
    # A download leaves its small files in the cache, which is no broken copy.
    begun = {(copy.repo, copy.commit) for copy in entries if isinstance(open_folder(copy.path), PartialFolder)}
    return {
        copy: entry
        for copy, entry in entries.items()
        if not (entry.problem and (copy.repo, copy.commit) in begun and copy.commit in copy.path.parts)
    }


def _of_model(entry: Entry, copy: Copy, files: Files, devices: Sequence[Device]) -> Entry:
    checkpoint, held = files.checkpoint(copy), files.held_parts(copy)
    problem = describe_share(checkpoint, held) if checkpoint.missing_files else ""
    if not problem and not has_tokenizer(open_folder(copy.path)):
        problem = "It has no tokenizer, so this node can run its layers but not take its requests."
    layers = "all" if len(held) == len(checkpoint.parts) else describe_layers(checkpoint, held)
    fits = choose_context(devices, costs_of(checkpoint, checkpoint.precision), None) is not None
    return replace(entry, format=checkpoint.format, problem=problem, layers=layers, fits=fits)


def _encoder_problem(files: Files, copy: Copy) -> str:
    try:
        files.encoder(copy)
    except FILE_ERRORS as error:
        return str(error)
    return ""
