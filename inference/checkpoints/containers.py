"""Finding a model's tensors: in one file, or in shards that an index lists."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from download.errors import DamagedFileError, MissingFileError
from download.folder import Folder
from inference.checkpoints import pickled, safetensors
from inference.checkpoints.tensor import StoredTensor
from inference.errors import ModelError


@dataclass(frozen=True)
class Contents:
    container: str  # for people
    tensors: dict[str, StoredTensor]
    absent: dict[str, str]  # the file of each tensor whose shard is not here


def find_contents(folder: Folder, files: Iterable[str], allow_missing_shards: bool) -> Contents | None:
    """The first of `files` that is there, whole or in shards. Later ones are not touched, so not downloaded."""
    incomplete = None
    for file in files:
        if folder.has(file):
            return Contents(_container(file), read_tensors(folder, file), {})
        if folder.has(index := f"{file}.index.json"):
            weight_map = folder.read_json(index).get("weight_map")
            if not isinstance(weight_map, dict) or not all(isinstance(shard, str) for shard in weight_map.values()):
                raise ModelError(f"{folder.path / index} has no valid weight_map. Download it again.")
            shards = sorted(set(weight_map.values()))
            missing = [shard for shard in shards if not folder.has(shard)]
            if missing == shards and (others := _unlisted_shards(folder, file)):
                return Contents(
                    _container(file), {k: v for s in others for k, v in read_tensors(folder, s).items()}, {}
                )
            if missing and (missing == shards or not allow_missing_shards):
                # A download of one container often brings the other's index along, so the search goes on.
                incomplete = incomplete or f"{folder.path} lacks {', '.join(missing)}, which {index} names."
                continue
            lacking = {shard: shard for shard in missing}
            stubs = [shard for shard in shards if shard not in missing and _is_stub(folder, shard)]
            if allow_missing_shards and len(missing) + len(stubs) < len(shards):
                lacking |= {shard: f"{shard} (only an LFS pointer or a broken link)" for shard in stubs}
            tensors: dict[str, StoredTensor] = {}
            for shard in shards:
                if shard not in lacking:
                    tensors |= read_tensors(folder, shard)
            absent = {name: lacking[shard] for name, shard in weight_map.items() if shard in lacking}
            return Contents(_container(file), tensors, absent)
    if incomplete:
        raise MissingFileError(f"{incomplete} Download the model again, or copy what is missing there.")
    return None


def explain_no_weights(folder: Folder, wanted: str) -> Exception:
    """For a folder in which `find_contents` found nothing. People who see large files there need to hear why."""
    for name in folder.names():
        if shard := re.fullmatch(r"(model|pytorch_model|consolidated)-\d+-of-\d+(\.safetensors|\.bin)", name):
            index = folder.path / f"{shard[1]}{shard[2]}.index.json"
            if not index.exists():
                return MissingFileError(f"{index} is missing. Download the model again, or copy that file there.")
    others = [name for name in folder.names() if name.endswith((".pth", ".onnx", ".h5", ".msgpack", ".npz"))]
    return MissingFileError(
        f"{folder.path} has no weights: {wanted}. "
        + (f"The format of {others[0]} is not implemented. " if others else "")
        + "Download the model again, or copy its weights there."
    )


def _unlisted_shards(folder: Folder, file: str) -> list[str]:
    """A whole set, if there is one. Some MLX repos have kept the index of the model that they were made from."""
    stem, _, suffix = file.rpartition(".")
    found = sorted(name for name in folder.offered() if re.fullmatch(rf"{stem}-\d{{5}}-of-\d{{5}}\.{suffix}", name))
    whole = [f"{stem}-{number + 1:05}-of-{len(found):05}.{suffix}" for number in range(len(found))]
    return found if found == whole else []


def _is_stub(folder: Folder, file: str) -> bool:
    """What `git lfs pull --include`, or a copy of some of a cache's blobs, leaves of the other shards."""
    try:
        folder.size(file)
    except DamagedFileError:
        return True
    return False


def _container(file: str) -> str:
    return "PyTorch .bin" if file.endswith(".bin") else "safetensors"


def read_tensors(folder: Folder, file: str) -> dict[str, StoredTensor]:
    return pickled.read_tensors(folder, file) if file.endswith(".bin") else safetensors.read_tensors(folder, file)
