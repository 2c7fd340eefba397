"""`node check` and `node models`. They read configs and headers, load no weights and download nothing."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from api.errors import Failure
from node.cli import options
from node.cli.client import Client, Json
from node.settings import ModelSettings
from node.terminal import say
from partitioning.plan import Device
from partitioning.units import format_bytes


def check(
    name: Annotated[str, typer.Argument(metavar="MODEL", help="A Hub id, an alias, a folder or a --lora's name.")],
    as_json: options.JsonOption = False,
    model: options.ModelOption = None,
    models_dir: options.ModelsDirOption = None,
    lora: options.LoraOption = None,
    alias: options.AliasOption = None,
    chat_template: options.ChatTemplateOption = None,
    trust_remote_code: options.TrustOption = None,
    offline: options.OfflineOption = False,
    context: options.ContextOption = None,
    memory: options.MemoryOption = None,
    state_dir: options.StateDirOption = options.DEFAULT_STATE_DIR,
) -> None:
    """Say whether a model would run, and if not, why.

    It must fit --memory if that is given, else the running cluster.

    Example: node check llama-3.1-70b:q4 --context 8192
    """
    from node.models.examination import examine
    from node.resources import offered_bytes, probe_memory

    client = Client.find(state_dir)
    if memory:
        offers = [Device("", "this machine", offered_bytes(memory, probe_memory()))]
    else:
        nodes = client.call("/cluster")["nodes"] if client else []
        offers = [
            Device(node["id"], node["name"], pool["memory_bytes"], pool=pool["id"], backend=pool["backend"])
            for node in nodes
            for pool in node["pools"]
        ]
    settings = ModelSettings(
        model or (),
        _folders(models_dir, client),
        lora or (),
        trust_remote_code or (),
        chat_template,
        offline,
        aliases=alias or (),
    )
    report: Json = {"model": name, "ok": False}
    try:
        with options.as_failures():
            examine(name, settings, context, offers, report)
    except Failure as failure:
        report["error"] = failure.message
        raise
    else:
        report["ok"] = True
    finally:
        say(json.dumps(report, indent=2) if as_json else _in_words(report))


def _folders(given: Sequence[Path] | None, client: Client | None) -> list[Path]:
    """With those of the running node, unless they have been deleted since it started."""
    about = client.call("/control/about") if client else {}
    return [*(given or ()), *filter(Path.is_dir, map(Path, about.get("model_folders", ())))]


def _in_words(report: Json) -> str:
    rows = {
        key: report[key] for key in ("model", "path", "format", "adapter", "tokenizer", "template") if report.get(key)
    }
    if "memory_bytes" in report:
        rows["memory"] = f"{format_bytes(report['memory_bytes'])} at a context of {report['context']} tokens"
    lines = [f"{key.capitalize() + ':':<11}{value}" for key, value in rows.items()]
    return "\n".join(
        [*lines, *(f"Warning:   {text}" for text in report.get("warnings", ())), *["It can run."] * report["ok"]]
    )


def models(
    as_json: options.JsonOption = False,
    models_dir: options.ModelsDirOption = None,
    offline: options.OfflineOption = False,
    state_dir: options.StateDirOption = options.DEFAULT_STATE_DIR,
) -> None:
    """List the models and adapters on this machine, with what is wrong with any that cannot run.

    Example: node models --models-dir ~/models
    """
    from node.models.examination import inventory

    folders = _folders(models_dir, Client.find(state_dir))
    with options.as_failures():
        entries, places = inventory(ModelSettings(models_dirs=folders, offline=offline))
    if as_json:
        say(json.dumps({"models": entries}, indent=2))
        return
    width = max((len(entry["id"]) for entry in entries), default=0)
    for entry in entries:
        size = format_bytes(entry["size_bytes"])
        say(f"{entry['id']:<{width}}  {size:>9}  {entry['format']} {entry['problem']}".rstrip())
    if not entries:
        say(f"No models in {places}.")
