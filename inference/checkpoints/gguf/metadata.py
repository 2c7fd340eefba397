"""A GGUF file's metadata, as the Hugging Face config that it was made from."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from inference.checkpoints.gguf.header import Entry
from inference.errors import ModelError
from inference.families.config import FULL, LINEAR, SLIDING
from inference.rope import Floats

Fields = dict[str, Any]
_TYPES = {name: name for name in ("llama", "qwen2", "qwen3", "gemma3", "gemma4", "phi3")} | {
    "mistral3": "llama",
    "qwen2vl": "qwen2",
    "qwen3vl": "qwen3",
    "qwen3moe": "qwen3_moe",
    "qwen3vlmoe": "qwen3_moe",
    "qwen35": "qwen3_5",
    "qwen35moe": "qwen3_5_moe",
    "gpt-oss": "gpt_oss",
}
_FIELDS = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
    "final_logit_softcapping": "final_logit_softcapping",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "attention.causal": "is_causal",
    "attention.clamp_kqv": "clip_qkv",
    "attention.temperature_scale": "llama_4_scaling_beta",
    "full_attention_interval": "full_attention_interval",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
}
_ROPE_FIELDS = {
    "freq_base": "rope_theta",
    "scale_linear": "factor",
    "scaling.factor": "factor",
    "scaling.original_context_length": "original_max_position_embeddings",
    "scaling.yarn_beta_fast": "beta_fast",
    "scaling.yarn_beta_slow": "beta_slow",
    "scaling.yarn_truncate": "truncate",
    "scaling.yarn_attn_factor": "attention_factor",
    "scaling.attn_factor": "attention_factor",
}
_UNIMPLEMENTED = (
    "rope.scaling.yarn_log_multiplier",
    "rope.scaling_beta",  # Ollama's name for attention.temperature_scale
    "pooling_type",  # of a model that makes embeddings
    "attention.max_alibi_bias",
    "embedding_scale",
    "residual_scale",
    "logit_scale",
)
ROPE_TENSORS = {
    "rope_freqs.weight": "divisors",
    "rope_factors_short.weight": "short_factor",
    "rope_factors_long.weight": "long_factor",
}


def config_of(
    where: str, metadata: Mapping[str, Any], tensors: Mapping[str, Entry], read: Callable[[str], Floats]
) -> Fields:
    architecture = str(metadata.get("general.architecture"))
    if metadata.get("general.type", "model") != "model":
        raise ModelError(f"{where} is a GGUF {metadata['general.type']}, not a model. Give the model's own file.")
    if architecture not in _TYPES:
        raise ModelError(
            f"The architecture {architecture!r} in {where} is not implemented. Choose one of {', '.join(_TYPES)}."
        )
    prefix = f"{architecture}."
    own = {
        key.removeprefix(prefix): value.tolist() if isinstance(value, np.ndarray) else value
        for key, value in metadata.items()
        if key.startswith(prefix)
    }
    for key in (key for key in _UNIMPLEMENTED if own.get(key)):
        raise ModelError(f"{where} sets {prefix}{key}, which is not implemented. Choose another model.")
    try:
        own = _mend_ollamas(architecture, own, tensors)
        fields = {field: own[key] for key, field in _FIELDS.items() if key in own} | {
            "model_type": _TYPES[architecture],
            "num_hidden_layers": own["block_count"] - own.get("nextn_predict_layers", 0),
            "vocab_size": tensors["token_embd.weight"].shape[0],
            "tie_word_embeddings": "output.weight" not in tensors,
            "attention_bias": "blk.0.attn_output.bias" in tensors,
            "mlp_bias": "blk.0.ffn_down.bias" in tensors,
            "norm_topk_prob": own.get("expert_weights_norm", True),
        }
        fields.setdefault("head_dim", own["embedding_length"] // own["attention.head_count"])
        rope = {field: own[f"rope.{key}"] for key, field in _ROPE_FIELDS.items() if f"rope.{key}" in own}
        rope |= {field: read(name).tolist() for name, field in ROPE_TENSORS.items() if name in tensors}
        kind = (
            "longrope"
            if "long_factor" in rope
            else own.get("rope.scaling.type", "linear" if rope.get("factor") else "none")
        )
        rope["rope_type"] = "default" if kind == "none" or (kind == "linear" and not rope.get("factor")) else kind
        rope["partial_rotary_factor"] = own.get("rope.dimension_count", fields["head_dim"]) / fields["head_dim"]
        return fields | {"rope_parameters": rope} | _particulars(fields, own, rope, tensors)
    except (LookupError, TypeError, ValueError, ArithmeticError) as error:
        raise ModelError(
            f"The metadata of {where} is incomplete or wrong ({error!r}). Convert the model again."
        ) from error


def _mend_ollamas(architecture: str, own: Fields, tensors: Mapping[str, Entry]) -> Fields:
    """Ollama has a converter of its own, which leaves out or changes some keys."""
    if architecture == "gemma3" and ("rope.freq_base" not in own or any(name.startswith("v.") for name in tensors)):
        bases = {
            "rope.freq_base": own.get("rope.global.freq_base", 1e6),
            "rope.freq_base_swa": own.get("rope.local.freq_base", 1e4),
        }
        scaling = {"rope.scaling.factor": 8.0} if own["context_length"] >= 131_072 else {}  # all but the 1B model
        return bases | scaling | own | {"final_logit_softcapping": 0}
    if architecture.startswith("qwen35"):
        return own | {"attention.head_count_kv": int(np.max(own["attention.head_count_kv"]))}
    return own


def _particulars(fields: Fields, own: Fields, rope: Fields, tensors: Mapping[str, Entry]) -> Fields:
    """What the converter leaves out, because llama.cpp knows it of the architecture."""
    layers, pattern = fields["num_hidden_layers"], own.get("attention.sliding_window_pattern")
    given = {"layer_types": [SLIDING if slides else FULL for slides in pattern]} if isinstance(pattern, list) else {}
    local = {"rope_theta": own.get("rope.freq_base_swa", 1e4)}
    match fields["model_type"]:
        case "llama" if fields.get("num_experts"):
            return {"model_type": "mixtral"}
        case "gpt_oss":
            return given | {"rope_parameters": {"truncate": False} | rope}
        case "qwen3_5" | "qwen3_5_moe":
            recurrent = own.get("attention.recurrent_layers") or []
            types = {"layer_types": [LINEAR if linear else FULL for linear in recurrent[:layers]]}
            tiled = own["ssm.group_count"] != own["ssm.time_step_rank"] and own.get("ssm.v_head_reordered", True)
            return types | {
                "linear_value_head_dim": own["ssm.inner_size"] // own["ssm.time_step_rank"],
                "value_heads_tiled": tiled,
            }
        case "gemma3":  # the 27B model, which has 62 layers, scales its scores otherwise
            scalar = fields["hidden_size"] / fields["num_attention_heads"] if layers == 62 else fields["head_dim"]
            every = 1 if not fields.get("sliding_window") else pattern if isinstance(pattern, int) else 6
            ropes = {FULL: rope, SLIDING: local}
            return given | {"query_pre_attn_scalar": scalar, "sliding_window_pattern": every, "rope_parameters": ropes}
        case "gemma4":
            full = given["layer_types"].index(FULL)
            widths, kv_heads = (
                np.broadcast_to(fields[key], layers).tolist() for key in ("intermediate_size", "num_key_value_heads")
            )
            return given | {
                "rope_parameters": {FULL: rope, SLIDING: local},
                "intermediate_size": widths[0],
                "use_double_wide_mlp": widths[-1] != widths[0],
                "head_dim": own["attention.key_length_swa"],
                "num_key_value_heads": kv_heads[0],
                "per_layer_config": {
                    index: {"head_dim": fields["head_dim"], "num_key_value_heads": kv_heads[index]}
                    for index, kind in enumerate(given["layer_types"])
                    if kind == FULL
                },
                "attention_k_eq_v": f"blk.{full}.attn_k.weight" in tensors
                and f"blk.{full}.attn_v.weight" not in tensors,
                "hidden_size_per_layer_input": fields.get("hidden_size_per_layer_input", 0),
                "enable_moe_block": bool(fields.get("num_experts")),
                "top_k_experts": fields.get("num_experts_per_tok"),
            }
    return {}
