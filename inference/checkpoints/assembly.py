"""From the tensors that the files hold to a checkpoint, checked against its spec."""

from collections.abc import Mapping
from dataclasses import replace

from download.folder import Folder
from inference.checkpoints.checkpoint import EMBEDDING, FINAL_NORM, HEAD, Checkpoint, Weight, part_of
from inference.checkpoints.containers import Contents
from inference.checkpoints.schemes import Scheme
from inference.checkpoints.tensor import FLOATS, StoredTensor
from inference.errors import ModelError
from inference.families import FAMILIES
from inference.spec import ModelSpec, Precision

# Derived values that some files store; they are computed instead.
_LEFTOVERS = ("rotary_emb.inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached")
_REMEDY = "Download the config and weights of one model again."


def assemble(folder: Folder, spec: ModelSpec, scheme: Scheme | None, contents: Contents) -> Checkpoint:
    """The names in `contents` are canonical, but for those of a quantised matrix's pieces."""
    absent = {part_of(name, spec) for name in contents.absent if not name.endswith(_LEFTOVERS)}
    stored = {
        name: tensor
        for name, tensor in contents.tensors.items()
        if not name.endswith(_LEFTOVERS) and part_of(name, spec) not in absent
    }
    tensors: dict[str, Weight] = {**scheme.take_matrices(stored)} if scheme else {}
    shapes = _shapes(spec)
    for name, tensor in stored.items():
        if tensor.dtype not in FLOATS or name in tensors:
            raise ModelError(
                f"The weights in {folder.path} hold {name} as {tensor.dtype}, "
                f"but their config describes no such quantisation. {_REMEDY}"
            )
        # AutoGPTQ gave every matrix a bias, of zeros where the model has none.
        if name in shapes or not name.endswith(".bias") or tensor.read().any():
            tensors[name] = tensor
    if spec.tied_head and HEAD in tensors:
        # A tied matrix may be stored under either name or both. Two different ones were never tied.
        if tensors.setdefault(EMBEDDING, tensors[HEAD]).sample() == tensors[HEAD].sample():
            del tensors[HEAD]
        else:
            spec = replace(spec, tied_head=False)
    expected = {name: shape for name, shape in _shapes(spec).items() if part_of(name, spec) not in absent}
    _check_tensors(folder, spec, expected, tensors)
    if EMBEDDING in tensors and not isinstance(tensors[EMBEDDING], StoredTensor):
        raise ModelError(f"The embedding in {folder.path} is quantised, which is not implemented. Choose another copy.")

    missing_files = tuple(sorted(set(contents.absent.values())))
    if scheme:
        return Checkpoint(spec, tensors, scheme.describe(), Precision.STORED, missing_files)
    # With no whole part here, the pieces of parts still tell the type.
    matrices = [tensor for tensor in (stored or contents.tensors).values() if len(tensor.shape) == 2]
    types = sorted({FLOATS[tensor.dtype] for tensor in matrices if tensor.dtype in FLOATS}) or [Precision.F32]
    precision = types[0] if len(types) == 1 else Precision.F32
    return Checkpoint(spec, tensors, f"{contents.container}, {' and '.join(types)}", precision, missing_files)


def _shapes(spec: ModelSpec) -> dict[str, tuple[int, ...]]:
    shapes = {EMBEDDING: (spec.vocabulary, spec.hidden), FINAL_NORM: (spec.hidden,)}
    if not spec.tied_head:
        shapes[HEAD] = shapes[EMBEDDING]
    layer = FAMILIES[spec.family].shapes(spec)
    return shapes | {f"layers.{index}.{name}": layer[name] for index in range(spec.layers) for name in layer}


def _check_tensors(
    folder: Folder, spec: ModelSpec, expected: Mapping[str, tuple[int, ...]], tensors: Mapping[str, Weight]
) -> None:
    for name in sorted(expected.keys() | tensors.keys()):
        if name not in tensors:
            problem = f"lack {name}"
        elif name not in expected:
            problem = f"hold {name}, which a {spec.family} model with this config does not have"
        elif tensors[name].shape != expected[name]:
            problem = f"give {name} the shape {tensors[name].shape} where their config implies {expected[name]}"
        else:
            continue
        raise ModelError(f"The weights in {folder.path} {problem}. {_REMEDY}")
