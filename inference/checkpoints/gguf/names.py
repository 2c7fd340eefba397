"""From GGUF's names for tensors to the ones that families ask for."""

from inference.spec import Attention, Delta, ModelSpec

ENDS = {
    "token_embd": "embed_tokens",
    "output_norm": "norm",
    "output": "lm_head",
    "per_layer_token_embd": "embed_tokens_per_layer",
    "per_layer_model_proj": "per_layer_model_projection",
    "per_layer_proj_norm": "per_layer_projection_norm",
}
_MODULES = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_qkv": "self_attn.qkv_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "ffn_gate_up_exps": "mlp.experts.gate_up_proj",
    **{f"ffn_{matrix}": f"mlp.{matrix}_proj" for matrix in ("gate", "up", "down")},
    **{f"ffn_{matrix}_exps": f"mlp.experts.{matrix}_proj" for matrix in ("gate", "up", "down")},
    **{f"ffn_{matrix}_shexp": f"mlp.shared_expert.{matrix}_proj" for matrix in ("gate", "up", "down")},
}
_GEMMA = {
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
}
_DELTA = {
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
}
_WHOLE = {
    "attn_sinks.weight": "self_attn.sinks",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt": "linear_attn.dt_bias",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "layer_output_scale.weight": "layer_scalar",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
}


def in_layer(name: str, spec: ModelSpec, index: int) -> dict[str, int | None]:
    """The tensors that one holds, with their rows if it holds several. An unknown name stays as it is."""
    block, (module, _, suffix) = spec.blocks[index], name.rpartition(".")
    if name in _WHOLE:
        return {_WHOLE[name]: None}
    modules = _MODULES | (_GEMMA if spec.family.startswith("gemma") else {})
    mixer, rows = block.mixer, {}
    if isinstance(mixer, Delta):
        modules |= _DELTA
        heads, values = mixer.value_heads, mixer.value_heads * mixer.value_dim
        stacks = {
            "attn_qkv_gate": {"attn_qkv": mixer.channels, "attn_gate": values},
            "ssm_beta_alpha": {"ssm_beta": heads, "ssm_alpha": heads},
        }
        rows = stacks.get(module, {})
    elif isinstance(mixer, Attention) and module == "attn_qkv" and not mixer.fused:
        keys = mixer.kv_heads * mixer.head_dim
        rows = {"attn_q": mixer.heads * mixer.head_dim * (1 + mixer.gated), "attn_k": keys, "attn_v": keys}
    if block.mlp and block.mlp.fused:
        modules["ffn_up"] = "mlp.gate_up_proj"
    if rows:
        return {f"{modules[part]}.{suffix}": count for part, count in rows.items()}
    matrix, _, expert = module.partition(".")
    if expert.isdecimal() and f"{matrix}_exps" in modules:  # early files of Mixtral
        return {f"mlp.experts.{expert}.{matrix.removeprefix('ffn_')}_proj.{suffix}": None}
    return {f"{modules[module]}.{suffix}" if module in modules else name: None}
