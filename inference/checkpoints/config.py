"""A spec from the fields of a Hugging Face config, to which other layouts translate theirs."""

from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, PositiveFloat, PositiveInt, ValidationError

from inference.errors import ModelError
from inference.rope import make_rope
from inference.spec import ModelSpec

# For each model_type: its family, and the defaults in which it differs from _Config.
_MODEL_TYPES: dict[str, tuple[str, dict[str, Any]]] = {
    "llama": ("llama", {}),
    "mistral": ("llama", {"sliding_window": 4096, "num_key_value_heads": 8, "max_position_embeddings": 131_072}),
}
_Fields = TypeVar("_Fields", bound=BaseModel)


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
    sliding_window: PositiveInt | None = None
    rms_norm_eps: PositiveFloat = 1e-6
    rope_theta: PositiveFloat = 10_000
    rope_scaling: dict[str, Any] = {}
    rope_parameters: dict[str, Any] = {}
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False


def validate(model: type[_Fields], where: str, fields: Mapping[str, Any]) -> _Fields:
    try:
        return model.model_validate(fields)
    except ValidationError as error:
        problem = error.errors()[0]
        raise ModelError(f"{where}: {problem['loc'][0]}: {problem['msg']}. Correct that field.") from error


def make_spec(where: str, given: Mapping[str, Any]) -> ModelSpec:
    if str(given.get("model_type")) not in _MODEL_TYPES:
        raise ModelError(
            f"The architecture {given.get('model_type')!r} in {where} is not implemented. "
            f"Choose a model of type {' or '.join(_MODEL_TYPES)}."
        )
    family, defaults = _MODEL_TYPES[given["model_type"]]
    fields = {key: value for key, value in {**defaults, **given}.items() if value is not None}
    if "sliding_window" not in defaults:
        fields.pop("sliding_window", None)  # this type has no window, whatever its config was copied from
    config = validate(_Config, where, fields)

    scaling = config.rope_scaling or config.rope_parameters
    _refuse_other_arithmetic(where, {**fields, **scaling})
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
        family=family,
        layers=config.num_hidden_layers,
        hidden=config.hidden_size,
        intermediate=config.intermediate_size,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        vocabulary=config.vocab_size,
        # Attention has no window here. Up to the window's length that makes no difference.
        max_context=min(config.max_position_embeddings, config.sliding_window or config.max_position_embeddings),
        norm_eps=config.rms_norm_eps,
        rope=rope,
        tied_head=config.tie_word_embeddings,
        attention_bias=config.attention_bias,
        mlp_bias=config.mlp_bias,
    )


def _refuse_other_arithmetic(where: str, fields: Mapping[str, Any]) -> None:
    """Ignoring one of these would give fluent nonsense."""
    implemented = {"hidden_act": ("silu", "swish"), "partial_rotary_factor": (1,), "rope_interleaved": (False,)}
    for key, values in implemented.items():
        if fields.get(key, values[0]) not in values:
            raise ModelError(f"{where} sets {key} to {fields[key]!r}, which is not implemented. Choose another model.")
