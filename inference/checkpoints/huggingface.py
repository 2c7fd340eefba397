"""The Hugging Face layout: config.json, and weights in safetensors or PyTorch files."""

from collections.abc import Iterator
from dataclasses import replace

from download.folder import Folder
from inference.checkpoints.assembly import assemble
from inference.checkpoints.checkpoint import Checkpoint
from inference.checkpoints.containers import explain_no_weights, find_contents
from inference.checkpoints.integers import IntegerScheme
from inference.checkpoints.names import canonical, is_unused, unstack
from inference.checkpoints.schemes import Scheme, read_scheme
from inference.errors import ModelError
from inference.families import make_spec
from inference.spec import ModelSpec

CONFIG = "config.json"
_OLD_SETTINGS = ("quantize_config.json", "quant_config.json")  # AutoGPTQ's and AutoAWQ's


def read_config(folder: Folder) -> tuple[ModelSpec, Scheme | None]:
    where, fields = str(folder.path / CONFIG), folder.read_json(CONFIG)
    spec = make_spec(where, fields)
    if settings := fields.get("quantization"):
        return spec, read_scheme(where, settings, "mlx")
    if settings := fields.get("quantization_config") or fields.get("compression_config"):
        return spec, read_scheme(where, settings)
    for file in _OLD_SETTINGS:
        if folder.has(file):
            return spec, read_scheme(str(folder.path / file), folder.read_json(file))
    return spec, None


def read_checkpoint(folder: Folder, allow_missing_shards: bool) -> Checkpoint:
    spec, scheme = read_config(folder)
    contents = find_contents(folder, _weight_files(folder, scheme), allow_missing_shards)
    if contents is None:
        raise explain_no_weights(folder, "model.safetensors is missing, and so is pytorch_model.bin")
    # MLX turns a delta net's convolution round, and with that adds the 1 to the weights of its norms.
    if any(
        name.endswith("conv1d.weight") and t.shape[2:] == (1,) != t.shape[1:2] for name, t in contents.tensors.items()
    ):
        spec = replace(spec, norm_offset=0.0)
    named = ((canonical(name), tensor) for name, tensor in contents.tensors.items())
    tensors = dict(pair for name, tensor in named if not is_unused(name, spec) for pair in unstack(name, tensor, spec))
    absent = {own: file for name, file in contents.absent.items() if not is_unused(own := canonical(name), spec)}
    return assemble(folder, spec, scheme, replace(contents, tensors=tensors, absent=absent))


def _weight_files(folder: Folder, scheme: Scheme | None) -> Iterator[str]:
    """Best first. Early GPTQ and AWQ tools let their user name the file."""
    yield "model.safetensors"
    if not isinstance(scheme, IntegerScheme):
        yield "pytorch_model.bin"
        return
    declared = folder.read_json(_OLD_SETTINGS[0], optional=True).get("model_file_base_name")
    stems = [*filter(None, [declared]), f"gptq_model-{scheme.bits}bit-{scheme.group_size}g"]
    yield from (f"{stem}.safetensors" for stem in stems)
    yield from (f"{stem}.bin" for stem in (*stems, "pytorch_model"))
    files = {name.removesuffix(".index.json") for name in folder.names() if "-of-" not in name}
    others = sorted(file for file in files if file.endswith(".safetensors") and not file.startswith("adapter"))
    if len(others) > 1:
        raise ModelError(f"{folder.path} holds {' and '.join(others)}. Rename the one to use to model.safetensors.")
    yield from others
