"""The fields of a Hugging Face config, to which other layouts translate theirs, read into the parts of a spec."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from pydantic import PositiveFloat, PositiveInt, TypeAdapter, ValidationError

from inference.errors import ModelError
from inference.rope import Rope, make_rope
from inference.spec import Activation, Attention, Experts, LayerSpec, Mlp, ModelSpec

T = TypeVar("T")
FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
_COUNT, _NUMBER, _FLAG = TypeAdapter(PositiveInt), TypeAdapter(PositiveFloat), TypeAdapter(bool)
_ACTIVATIONS = {"silu": Activation(), "swish": Activation(), "gelu_pytorch_tanh": Activation("gelu")}
_MOST_LAYERS, _MOST_EXPERTS = 1024, 4096  # so that a wrong number is an error, and not a wait
# Fields that change the arithmetic, with the values that do not. A family that does not read one cannot run it.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "partial_rotary_factor": (1,),
    "rope_interleaved": (False,),
    "attn_logit_softcapping": (0,),
    "final_logit_softcapping": (0,),
    "use_bidirectional_attention": (False, "vision"),
    "is_causal": (True,),
    "attn_output_gate": (True,),
    "llama_4_scaling_beta": (0,),
    "attention_chunk_size": (0,),
    "clip_qkv": (0,),
    "mlp_only_layers": ([],),
    "decoder_sparse_step": (1,),
    "norm_topk_prob": (True,),
}


class Config:
    def __init__(self, where: str, fields: Mapping[str, Any]) -> None:
        """Null is the same as absent."""
        self.where, self._read = where, set[str]()
        self._fields = {key: value for key, value in fields.items() if value is not None}
        self.hidden, self.layers = self.count("hidden_size"), self.count("num_hidden_layers", most=_MOST_LAYERS)

    def get(self, key: str, default: Any = None) -> Any:
        self._read.add(key)
        return self._fields.get(key, default)

    def count(self, key: str, default: int | None = None, most: int = 2**40) -> int:
        if (value := self._typed(_COUNT, key, default)) > most:
            raise self.wrong(key, f"The most is {most}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        return self._typed(_NUMBER, key, default)

    def flag(self, key: str) -> bool:
        return self._typed(_FLAG, key, False)

    def wrong(self, key: str, problem: str) -> ModelError:
        return ModelError(f"{self.where}: {key}: {problem}. Correct that field.")

    def unimplemented(self, key: str, value: object) -> ModelError:
        return ModelError(f"{self.where} sets {key} to {value!r}, which is not implemented. Choose another model.")

    def layer_types(self, default: Iterable[str], known: tuple[str, ...] = (FULL, SLIDING)) -> list[str]:
        types = self.get("layer_types") or list(default)
        if not isinstance(types, list) or len(types) != self.layers:
            raise self.wrong("layer_types", f"It should list {self.layers} layers")
        if unknown := [kind for kind in types if kind not in known]:
            raise self.unimplemented("layer_types", unknown[0])
        return types

    def every(self, interval: int, others: str) -> list[str]:
        """Layer types in which every so many layers have full attention."""
        return [others if (index + 1) % interval else FULL for index in range(self.layers)]

    def window(self) -> int:
        return self.count("sliding_window") if self.get("sliding_window") else 0

    def rope(self, head_dim: int, partial: bool = False, settings: Any = None) -> Rope:
        """With `partial`, only some of a head's dimensions may turn."""
        try:
            own = (
                {**self.get("rope_parameters", {}), **(self.get("rope_scaling") or {})}
                if settings is None
                else settings
            )
            if self.get("rope_scaling") and settings is None:  # the older field decides the type
                own["rope_type"] = self.get("rope_scaling").get("rope_type") or self.get("rope_scaling").get("type")
            own = {key: value for key, value in own.items() if value is not None}
            if partial:
                own.setdefault("partial_rotary_factor", self.get("partial_rotary_factor", 1))
            self._refuse(own, {"partial_rotary_factor"} if partial else set())
            theta = float(own.get("rope_theta") or self.number("rope_theta"))
            return make_rope(head_dim, theta, self.count("max_position_embeddings"), own)
        except (KeyError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
            raise ModelError(
                f"{self.where}: its RoPE settings are incomplete or wrong ({error}). Correct them."
            ) from error

    def attention(self, *, rope: Any = None, partial: bool = False, **features: Any) -> Attention:
        """`features` are fields of `Attention`, and may replace those that the config gives."""
        heads, bias = self.count("num_attention_heads"), self.flag("attention_bias")
        kv_heads = features.pop("kv_heads", 0) or self.count("num_key_value_heads", heads)
        head_dim = features.pop("head_dim", 0) or self.count("head_dim", self.hidden // heads)
        if heads % kv_heads or head_dim % 2:
            raise ModelError(
                f"{self.where}: {heads} heads of {head_dim} cannot share {kv_heads} KV heads. Correct the file."
            )
        usual: dict[str, Any] = {"scale": head_dim**-0.5, "qkv_bias": bias, "out_bias": bias}
        return Attention(heads, kv_heads, head_dim, self.rope(head_dim, partial, rope), **usual | features)

    def mlp(self, width: str = "intermediate_size", activation: str = "hidden_act", **features: Any) -> Mlp:
        if (name := str(self.get(activation, "silu"))) not in _ACTIVATIONS:
            raise self.unimplemented(activation, name)
        return Mlp(self.count(width), _ACTIVATIONS[name], **features)

    def experts(self, mlp: Mlp, chosen: str = "num_experts_per_tok", renormalise: bool = True) -> Experts:
        count = self.count("num_experts" if self.get("num_experts") else "num_local_experts", most=_MOST_EXPERTS)
        return Experts(count, self.count(chosen, most=count), mlp, renormalise)

    def model(self, blocks: Iterable[LayerSpec], **features: Any) -> ModelSpec:
        """Call it last: it refuses what nothing has read."""
        sizes = (self.hidden, self.count("vocab_size"), self.count("max_position_embeddings"))
        family, eps, tied = self.get("model_type"), self.number("rms_norm_eps", 1e-6), self.flag("tie_word_embeddings")
        spec = ModelSpec(family, tuple(blocks), *sizes, eps, tied, **features)
        self._refuse(self._fields, self._read)
        return spec

    def _refuse(self, fields: Mapping[str, Any], read: set[str]) -> None:
        """Ignoring one of these would give fluent nonsense."""
        for key in fields.keys() & _NEUTRAL.keys() - read:
            if fields[key] not in _NEUTRAL[key]:
                raise self.unimplemented(key, fields[key])

    def _typed(self, kind: TypeAdapter[T], key: str, default: T | None) -> T:
        if (value := self.get(key, default)) is None:
            raise self.wrong(key, "Field required")
        try:
            return kind.validate_python(value)
        except ValidationError as error:
            raise self.wrong(key, error.errors()[0]["msg"]) from error
