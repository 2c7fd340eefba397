"""The safetensors container: one file, or shards with an index. Only headers are read here."""

import json
import math

from download.folder import Folder
from inference.checkpoints.checkpoint import StoredTensor
from inference.errors import ModelError
from inference.spec import Precision

_DTYPES = {"F32": Precision.F32, "F16": Precision.F16, "BF16": Precision.BF16}
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit


def read_tensors(folder: Folder, file: str) -> dict[str, StoredTensor]:
    index = f"{file}.index.json"
    if folder.has(file) or not folder.has(index):
        return _read_header(folder, file)
    weight_map = folder.read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(shard, str) for shard in weight_map.values()):
        raise ModelError(f"{folder.path / index} has no valid weight_map. Download it again.")
    tensors: dict[str, StoredTensor] = {}
    for shard in sorted(set(weight_map.values())):
        tensors |= _read_header(folder, shard)
    return tensors


def _read_header(folder: Folder, file: str) -> dict[str, StoredTensor]:
    def damaged(how: str) -> ModelError:
        return ModelError(f"{folder.path / file} {how}. Delete it and download it again.")

    file_bytes = folder.size(file)
    header_bytes = int.from_bytes(folder.read(file, 0, 8), "little")
    if header_bytes > min(_MAX_HEADER_BYTES, file_bytes - 8):
        raise damaged("is not a safetensors file")
    tensors = {}
    try:
        for name, entry in json.loads(folder.read(file, 8, header_bytes)).items():
            if name == "__metadata__":
                continue
            if entry["dtype"] not in _DTYPES:
                raise ModelError(
                    f"{name} in {folder.path / file} is stored as {entry['dtype']}, which is not implemented. "
                    "Use the model's unquantised repo, with :q4 or :q8 to make it small."
                )
            begin, end = (8 + header_bytes + int(offset) for offset in entry["data_offsets"])
            tensor = StoredTensor(folder, file, begin, _DTYPES[entry["dtype"]], tuple(map(int, entry["shape"])))
            if begin < 8 + header_bytes or end - begin != math.prod(tensor.shape) * tensor.value_bytes:
                raise damaged(f"gives the wrong size for {name}")
            if end > file_bytes:
                raise damaged(f"is cut short: it has {file_bytes} bytes, and {name} ends at byte {end}")
            tensors[name] = tensor
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise damaged("has a damaged header") from error
    return tensors
