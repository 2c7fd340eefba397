"""The values of --model. Only here, on the owner's own command line, can a path name a model."""

import os
from collections.abc import Sequence
from pathlib import Path

from api.errors import Failure, Kind
from download.library import Library, cache_root
from download.names import ModelName
from node.demand import tagged_precision


def named_models(values: Sequence[str], models_dirs: Sequence[Path] = ()) -> tuple[list[ModelName], Library]:
    """Their names, and a library in which each folder among them is found under its base name."""
    names, folders = [], dict[str, Path]()
    for value in values:
        text, colon, tag = value.rpartition(":") if ":" in Path(value).name else (value, "", "")
        path = Path(os.path.abspath(Path(text).expanduser()))  # noqa: PTH100  (a link keeps its own name)
        if path.is_file():
            raise Failure(Kind.INVALID, f"{path} is a file. Give the folder that holds config.json and the weights.")
        if (path / "config.json").exists() or text.startswith(("/", ".", "~")):
            if not path.is_dir():
                raise Failure(Kind.NOT_FOUND, f"There is no folder {path}. Check the path.")
            if folders.setdefault(path.name, path) != path:
                raise Failure(Kind.INVALID, f"Two model folders are both called {path.name}. Rename one.")
            text = path.name
        names.append(ModelName.parse(text + colon + tag))
        tagged_precision(names[-1])
    roots = [root.expanduser().absolute() for root in models_dirs]
    for root in roots:
        if not root.is_dir():
            raise Failure(Kind.NOT_FOUND, f"There is no folder {root}. Check --models-dir.")
    return names, Library(cache_root(), folders, roots)


def hub_is_off() -> bool:
    """As huggingface_hub reads it."""
    value = os.environ.get("HF_HUB_OFFLINE") or os.environ.get("TRANSFORMERS_OFFLINE") or ""
    return value.lower() in ("1", "on", "yes", "true")
