"""A checkpoint from a GGUF file and its splits."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from download.errors import MissingFileError
from download.folder import Folder
from download.ggufs import splits_of
from inference.checkpoints.assembly import check_tensors
from inference.checkpoints.checkpoint import Checkpoint, Weight
from inference.checkpoints.gguf.blocks import BLOCK_TYPES, FLOAT_TYPES, BlockMatrix, DecodedMatrix
from inference.checkpoints.gguf.header import Entry, read_header
from inference.checkpoints.gguf.metadata import ROPE_TENSORS, config_of
from inference.checkpoints.gguf.names import ENDS, in_layer
from inference.checkpoints.names import is_unused, unstack
from inference.checkpoints.tensor import StoredTensor
from inference.errors import ModelError
from inference.families import make_spec
from inference.rope import Floats
from inference.spec import ModelSpec, Precision

_LAYER = re.compile(r"blk\.(\d+)\.(.+)")
_OTHER_SENSES = ("v.", "a.", "mm.", "mtp.")  # Ollama's files hold them too


@dataclass(frozen=True)
class _Logarithm(StoredTensor):
    """A delta net's rates of decay are stored as -exp of what a family asks for."""

    def read(self) -> Floats:
        return np.log(-super().read())


def read_checkpoint(folder: Folder, file: str) -> Checkpoint:
    """The files are all needed: only their headers say which layers each has."""
    header, entries = read_header(folder, file), dict[str, Entry]()
    splits = splits_of(file)
    if len(splits) != header.metadata.get("split.count", 1) > 1:
        raise MissingFileError(
            f"{folder.path / file} is one of several splits. Give the first, under its original name."
        )
    for split in splits:
        entries |= header.tensors if split == file else read_header(folder, split).tensors
    where, sizes = folder.path / file, {split: folder.size(split) for split in splits}
    fields = config_of(
        str(where), header.metadata, entries, lambda name: _stored(folder, name, entries[name], sizes).read()
    )
    spec = replace(make_spec(str(where), fields), norm_offset=0.0)  # the converter has added it

    tensors: dict[str, Weight] = {}
    values_by_type, decoded = Counter[str](), Counter[str]()
    for name, entry in entries.items():
        for own_name, data in _canonical(name, _stored(folder, name, entry, sizes), spec, header.metadata):
            tensors[own_name] = tensor = _weight(entry, data)
            type_name = tensor.dtype if isinstance(tensor, StoredTensor) else tensor.type.name
            values_by_type[type_name] += math.prod(tensor.shape) * (len(tensor.shape) > 1)
            if isinstance(tensor, DecodedMatrix):
                decoded[type_name] += 2 * math.prod(tensor.shape) - data.size_bytes
    check_tensors(where, spec, tensors, set())

    types = [name for name, count in values_by_type.most_common() if count > 0.01 * values_by_type.total()]
    note = (
        f"Its {' and '.join(decoded)} weights have no kernel, and are held in 16 bits: "
        f"{decoded.total() / 1e6:,.0f} MB more than in the file. Add :q4 to round them again, or use a Q4_K_M file."
    )
    precision = Precision.F32 if types == ["F32"] else Precision.STORED
    return Checkpoint(spec, tensors, f"GGUF, {' and '.join(types)}", precision, note=note if decoded else "")


def _canonical(
    name: str, tensor: StoredTensor, spec: ModelSpec, metadata: dict[str, object]
) -> Iterator[tuple[str, StoredTensor]]:
    if name in ROPE_TENSORS or name.startswith(_OTHER_SENSES):
        return
    if not (layer := _LAYER.fullmatch(name)):
        module, _, suffix = name.rpartition(".")
        yield f"{ENDS[module]}.{suffix}" if module in ENDS else name, tensor
        return
    if (index := int(layer[1])) >= spec.layers:  # those that guess further tokens are counted among the blocks
        if index >= int(str(metadata[f"{metadata['general.architecture']}.block_count"])):
            yield name, tensor
        return
    first, parts = 0, in_layer(layer[2], spec, index)
    if sum(filter(None, parts.values())) not in (0, tensor.shape[0]):
        parts = {layer[2]: None}  # for the check that names it
    for own, rows in parts.items():
        part = tensor.rows(range(first, first := first + rows)) if rows else tensor
        if own.endswith("A_log"):
            part = _Logarithm(**vars(part))
        elif own.endswith("shared_expert_gate.weight") and len(part.shape) == 1:
            part = replace(part, shape=(1, *part.shape))
        elif spec.family in ("llama", "mixtral") and own.startswith(("self_attn.q_proj", "self_attn.k_proj")):
            head_dim = spec.attentions[0].head_dim
            part = replace(part, paired_head_dim=head_dim * (part.shape[0] % head_dim == 0))
        if not is_unused(own := f"layers.{index}.{own}", spec):
            yield from unstack(own, part, spec)


def _stored(folder: Folder, name: str, entry: Entry, sizes: dict[str, int]) -> StoredTensor:
    """A quantised one as rows of bytes."""
    where = folder.path / entry.file
    values, size_bytes = _block_size(entry, f"{name} in {where}")
    if (
        not entry.shape
        or not math.prod(entry.shape)
        or entry.shape[-1] % values
        or (values > 1 and len(entry.shape) < 2)
    ):
        raise ModelError(f"{where} gives the wrong size for {name}. Download it again.")
    shape = (*entry.shape[:-1], entry.shape[-1] // values * size_bytes)
    tensor = StoredTensor(folder, entry.file, entry.offset, FLOAT_TYPES.get(entry.type, "U8"), shape)
    if (end := entry.offset + tensor.size_bytes) > sizes[entry.file]:
        raise ModelError(
            f"{where} is cut short: it has {sizes[entry.file]} bytes, and {name} ends at byte {end}. Download it again."
        )
    return tensor


def _block_size(entry: Entry, what: str) -> tuple[int, int]:
    if entry.type in FLOAT_TYPES:
        return 1, 1
    if block := BLOCK_TYPES.get(entry.type):
        return block.values, block.size_bytes
    import gguf  # slow to import, and most files need nothing of it

    known = {kind.value: kind for kind in gguf.GGMLQuantizationType}
    try:
        values, size_bytes = gguf.GGML_QUANT_SIZES[known[entry.type]]
        gguf.quants.dequantize(np.zeros((1, size_bytes), np.uint8), known[entry.type])
    except (KeyError, NotImplementedError) as error:
        name = known[entry.type].name if entry.type in known else f"number {entry.type}"
        raise ModelError(f"{what} has the type {name}, which is not implemented. Use a Q4_K_M or Q8_0 file.") from error
    return values, size_bytes


def _weight(entry: Entry, data: StoredTensor) -> StoredTensor | BlockMatrix | DecodedMatrix:
    if entry.type in FLOAT_TYPES:
        return data
    if entry.type in BLOCK_TYPES:
        return BlockMatrix(BLOCK_TYPES[entry.type], data)
    import gguf

    return DecodedMatrix(gguf.GGMLQuantizationType(entry.type), data, entry.shape[-1])
