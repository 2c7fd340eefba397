"""From the tensors that the files hold to a checkpoint, checked against its spec."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from download.folder import Folder
from inference.checkpoints.checkpoint import EMBEDDING, HEAD, Checkpoint, Weight, all_needs, part_of
from inference.checkpoints.containers import Contents
from inference.checkpoints.schemes import Scheme
from inference.checkpoints.tensor import FLOATS
from inference.errors import ModelError
from inference.forms import FP8
from inference.spec import ModelSpec, Precision

_REMEDY = "Download the config and weights of one model again."


def assemble(folder: Folder, spec: ModelSpec, scheme: Scheme | None, contents: Contents) -> Checkpoint:
    """The names in `contents` are canonical, but for those of a quantised matrix's pieces."""
    absent, needs = {part_of(name, spec) for name in contents.absent}, all_needs(spec)
    stored = {name: tensor for name, tensor in contents.tensors.items() if part_of(name, spec) not in absent}
    tensors: dict[str, Weight] = {**scheme.take_matrices(stored)} if scheme else {}
    for name, tensor in stored.items():
        if tensor.dtype not in FLOATS or name in tensors:
            raise ModelError(
                f"The weights in {folder.path} hold {name} as {tensor.dtype}, "
                f"but their config describes no such quantisation. {_REMEDY}"
            )
        # AutoGPTQ gave every matrix a bias, of zeros where the model has none.
        if name in needs or not name.endswith(".bias") or tensor.read().any():
            tensors[name] = tensor
    if spec.tied_head and HEAD in tensors:
        # A tied matrix may be stored under either name or both. Two different ones were never tied.
        if tensors.setdefault(EMBEDDING, tensors[HEAD]).sample() == tensors[HEAD].sample():
            del tensors[HEAD]
        else:
            spec = replace(spec, tied_head=False)
    check_tensors(folder.path, spec, tensors, absent)

    missing_files = tuple(sorted(set(contents.absent.values())))
    if scheme:
        return Checkpoint(spec, tensors, scheme.describe(), Precision.STORED, missing_files)
    # With no whole part here, the pieces of parts still tell the type.
    matrices = (
        t
        for name, t in (stored or contents.tensors).items()
        if name not in needs or needs[name].role not in ("values", "exact")
    )
    types = sorted({FLOATS[t.dtype] for t in matrices if t.dtype in FLOATS}) or [Precision.F32]
    precision = types[0] if len(types) == 1 else Precision.F32
    return Checkpoint(spec, tensors, f"{contents.container}, {' and '.join(types)}", precision, missing_files)


def check_tensors(where: Path, spec: ModelSpec, tensors: Mapping[str, Weight], absent_parts: set[int]) -> None:
    needs = {name: need for name, need in all_needs(spec).items() if part_of(name, spec) not in absent_parts}
    for name in sorted(needs.keys() | tensors.keys()):
        if name not in tensors:
            problem = f"lack {name}"
        elif name not in needs:
            problem = f"hold {name}, which a {spec.family} model with this config does not have"
        elif tensors[name].shape != needs[name].shape:
            problem = f"give {name} the shape {tensors[name].shape} where their config implies {needs[name].shape}"
        elif needs[name].role == "table" and name != HEAD and tensors[name].form.kind == FP8:
            raise ModelError(f"The embedding in {where} is FP8, which is not implemented. Choose another copy.")
        else:
            continue
        raise ModelError(f"The weights in {where} {problem}. {_REMEDY}")
