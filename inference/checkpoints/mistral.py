"""Mistral's own layout: params.json and consolidated.safetensors."""

from dataclasses import replace

from pydantic import BaseModel, PositiveFloat, PositiveInt, ValidationError

from download.folder import Folder
from inference.checkpoints.assembly import assemble
from inference.checkpoints.checkpoint import Checkpoint
from inference.checkpoints.containers import explain_no_weights, find_contents
from inference.checkpoints.fp8 import Fp8Scheme
from inference.checkpoints.names import is_foreign
from inference.checkpoints.schemes import read_scheme
from inference.errors import ModelError
from inference.families import make_spec
from inference.spec import ModelSpec

CONFIG, _WEIGHTS = "params.json", "consolidated.safetensors"
_OTHER_ARITHMETIC = ("moe", "yarn", "llama_4_scaling", "vision_encoder", "multimodal", "kv_lora_rank", "lora")
_NAMES = {
    "tok_embeddings": "embed_tokens",
    "output": "lm_head",
    "attention": "self_attn",
    "wq": "q_proj",
    "wk": "k_proj",
    "wv": "v_proj",
    "wo": "o_proj",
    "feed_forward": "mlp",
    "w1": "gate_proj",
    "w2": "down_proj",
    "w3": "up_proj",
    "attention_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
}


class _Params(BaseModel):
    dim: PositiveInt
    n_layers: PositiveInt
    head_dim: PositiveInt
    hidden_dim: PositiveInt
    n_heads: PositiveInt
    n_kv_heads: PositiveInt
    norm_eps: PositiveFloat
    vocab_size: PositiveInt
    rope_theta: PositiveFloat | None = None
    sliding_window: PositiveInt | list[PositiveInt | None] | None = None
    max_position_embeddings: PositiveInt | None = None
    max_seq_len: PositiveInt = 128_000  # most files give no length; this is Nemo's
    tied_embeddings: bool = False


def read_config(folder: Folder) -> tuple[ModelSpec, Fp8Scheme | None]:
    where = str(folder.path / CONFIG)
    fields = {key: value for key, value in folder.read_json(CONFIG).items() if value is not None}
    if "multiple_of" in fields and "hidden_dim" not in fields:
        raise ModelError(
            f"{folder.path} is in Meta's original layout, which is not implemented. "
            "Use a copy of the model that has a config.json."
        )
    for key in _OTHER_ARITHMETIC:
        if fields.get(key):
            raise ModelError(f"{where} sets {key}, which is not implemented. Choose another model.")
    settings = fields.get("quantization") or fields.get("quantization_config")
    scheme = read_scheme(where, settings) if settings else None
    if scheme is not None and not isinstance(scheme, Fp8Scheme):
        raise ModelError(
            f"{where} describes {scheme.describe()}, which is not implemented in Mistral's layout. "
            "Use a copy of the model that has a config.json."
        )
    try:
        params = _Params.model_validate(fields)
    except ValidationError as error:
        problem = error.errors()[0]
        raise ModelError(f"{where}: {problem['loc'][0]}: {problem['msg']}. Correct that field.") from error
    windows = params.sliding_window if isinstance(params.sliding_window, list) else [params.sliding_window]
    window = min(filter(None, windows), default=None)
    if len(set(windows) - {None}) > 1 or not windows:
        raise ModelError(f"{where} sets sliding_window to {windows}, which is not implemented. Choose another model.")
    types = [
        "sliding_attention" if windows[i % len(windows)] else "full_attention"
        for i in range(min(params.n_layers, 1024))
    ]
    translated = {
        "model_type": "mistral",
        "num_hidden_layers": params.n_layers,
        "hidden_size": params.dim,
        "intermediate_size": params.hidden_dim,
        "num_attention_heads": params.n_heads,
        "num_key_value_heads": params.n_kv_heads,
        "head_dim": params.head_dim,
        "vocab_size": params.vocab_size,
        "max_position_embeddings": params.max_position_embeddings or params.max_seq_len,
        "rms_norm_eps": params.norm_eps,
        "rope_theta": params.rope_theta or (1e4 if window else 1e6),  # the first Mistral 7B has a window and no theta
        "sliding_window": window,
        "layer_types": types,
        "tie_word_embeddings": params.tied_embeddings,
    }
    return make_spec(where, translated), scheme


def has_weights(folder: Folder) -> bool:
    return folder.has(_WEIGHTS) or folder.has(f"{_WEIGHTS}.index.json")


def read_checkpoint(folder: Folder, allow_missing_shards: bool) -> Checkpoint:
    spec, scheme = read_config(folder)
    contents = find_contents(folder, [_WEIGHTS], allow_missing_shards)
    if contents is None:
        raise explain_no_weights(folder, f"{_WEIGHTS} is missing")
    tensors, head_dim = {}, spec.attentions[0].head_dim
    for name, tensor in (pair for pair in contents.tensors.items() if not is_foreign(pair[0])):
        # A wrong shape is left for the check that names it.
        paired = name.endswith((".wq.weight", ".wk.weight")) and tensor.shape and tensor.shape[0] % head_dim == 0
        tensors[_canonical(name)] = replace(tensor, paired_head_dim=head_dim) if paired else tensor
    absent = {_canonical(name): file for name, file in contents.absent.items()}
    checkpoint = assemble(folder, spec, scheme, replace(contents, tensors=tensors, absent=absent))
    return replace(checkpoint, format=f"Mistral layout, {checkpoint.format.removeprefix(f'{contents.container}, ')}")


def _canonical(name: str) -> str:
    return ".".join(_NAMES.get(word, word) for word in name.split("."))
