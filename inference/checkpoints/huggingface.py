"""The Hugging Face layout: config.json and model.safetensors."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pydantic import BaseModel, PositiveFloat, PositiveInt, ValidationError

from download.folder import Folder
from inference.checkpoints.checkpoint import EMBEDDING, FINAL_NORM, HEAD, Checkpoint, StoredTensor
from inference.checkpoints.safetensors import read_tensors
from inference.errors import ModelError
from inference.families import FAMILIES
from inference.rope import make_rope
from inference.spec import ModelSpec

_LEFTOVERS = ("rotary_emb.inv_freq",)  # derived values that some files store; they are computed instead


class _Config(BaseModel):
    """The fields that decide the arithmetic, with the defaults that `transformers` gives them."""

    model_type: str
    num_hidden_layers: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    vocab_size: PositiveInt
    max_position_embeddings: PositiveInt = 2048
    rms_norm_eps: PositiveFloat = 1e-6
    rope_theta: PositiveFloat = 10_000
    rope_scaling: dict[str, Any] = {}
    rope_parameters: dict[str, Any] = {}
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False


def read_checkpoint(folder: Folder) -> Checkpoint:
    spec = read_spec(folder)
    tensors = {
        name.removeprefix("model."): tensor
        for name, tensor in read_tensors(folder, "model.safetensors").items()
        if not name.endswith(_LEFTOVERS)
    }
    if spec.tied_head and HEAD in tensors:
        # A tied matrix may be stored under either name or both. Two different ones were never tied.
        if tensors.setdefault(EMBEDDING, tensors[HEAD]).sample() == tensors[HEAD].sample():
            del tensors[HEAD]
        else:
            spec = replace(spec, tied_head=False)
    _check_tensors(folder, spec, tensors)
    return Checkpoint(spec, tensors)


def read_spec(folder: Folder) -> ModelSpec:
    where = folder.path / "config.json"
    fields = {key: value for key, value in folder.read_json("config.json").items() if value is not None}
    if str(fields.get("model_type")) not in FAMILIES:
        raise ModelError(
            f"The architecture {fields.get('model_type')!r} in {where} is not implemented. "
            f"Choose a model of type {' or '.join(FAMILIES)}."
        )
    try:
        config = _Config.model_validate(fields)
    except ValidationError as error:
        problem = error.errors()[0]
        raise ModelError(f"{where}: {problem['loc'][0]}: {problem['msg']}. Correct that field.") from error

    scaling = config.rope_scaling or config.rope_parameters
    _refuse_other_arithmetic(str(where), {**fields, **scaling})
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads or config.num_attention_heads
    head_dim = config.head_dim or config.hidden_size // heads
    if heads % kv_heads or head_dim % 2:
        raise ModelError(f"{where}: {heads} heads of {head_dim} cannot share {kv_heads} KV heads. Correct the file.")
    try:
        theta = scaling.get("rope_theta") or config.rope_parameters.get("rope_theta") or config.rope_theta
        rope = make_rope(head_dim, float(theta), config.max_position_embeddings, scaling)
    except (KeyError, TypeError, ValueError) as error:
        raise ModelError(f"{where}: its RoPE settings are incomplete or wrong ({error}). Correct them.") from error
    return ModelSpec(
        family=config.model_type,
        layers=config.num_hidden_layers,
        hidden=config.hidden_size,
        intermediate=config.intermediate_size,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        vocabulary=config.vocab_size,
        max_context=config.max_position_embeddings,
        norm_eps=config.rms_norm_eps,
        rope=rope,
        tied_head=config.tie_word_embeddings,
        attention_bias=config.attention_bias,
        mlp_bias=config.mlp_bias,
    )


def _refuse_other_arithmetic(where: str, fields: Mapping[str, Any]) -> None:
    """Ignoring one of these would give fluent nonsense."""
    if "quantization_config" in fields or "quantization" in fields:
        raise ModelError(
            f"{where} describes quantised weights, which are not implemented. "
            "Use the model's unquantised repo, with :q4 or :q8 to make it small."
        )
    implemented = {"hidden_act": ("silu", "swish"), "partial_rotary_factor": (1,), "rope_interleaved": (False,)}
    for key, values in implemented.items():
        if fields.get(key, values[0]) not in values:
            raise ModelError(f"{where} sets {key} to {fields[key]!r}, which is not implemented. Choose another model.")


def _check_tensors(folder: Folder, spec: ModelSpec, tensors: Mapping[str, StoredTensor]) -> None:
    expected = {EMBEDDING: (spec.vocabulary, spec.hidden), FINAL_NORM: (spec.hidden,)}
    if not spec.tied_head:
        expected[HEAD] = expected[EMBEDDING]
    for index in range(spec.layers):
        expected |= {f"layers.{index}.{name}": shape for name, shape in FAMILIES[spec.family].shapes(spec).items()}
    for name in sorted(expected.keys() | tensors.keys()):
        if name not in tensors:
            problem = f"lack {name}"
        elif name not in expected:
            problem = f"hold {name}, which a {spec.family} model with this config does not have"
        elif tensors[name].shape != expected[name]:
            problem = f"give {name} the shape {tensors[name].shape} where config.json implies {expected[name]}"
        else:
            continue
        raise ModelError(f"The weights in {folder.path} {problem}. Download the config and weights of one model again.")
