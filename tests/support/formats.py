"""Small checkpoints in other formats, made from a dense one.

Each writer returns the folder of a dense twin with the same values, which `transformers` runs as the reference.
"""

import json
import re
import shutil

import numpy as np
import torch
from safetensors.torch import load_file, save_file

BLOCK = (24, 64)  # divides neither side of most matrices, and cuts through heads


def write_gptq(dense, target, bits=4, group_size=32, act_order=False, version=1, old=False, shards=1):
    """`old` has AutoGPTQ's first file names and surplus biases, and no g_idx unless act-order needs one."""
    rng = np.random.default_rng(0)

    def encode(weight):
        groups = np.arange(weight.shape[1]) // (group_size if group_size > 0 else weight.shape[1])
        groups = rng.permutation(groups) if act_order else groups
        steps, zeros, scales, values = _round_to_integers(weight.numpy(), groups, bits)
        pieces = {"qweight": _pack(steps, bits).T, "qzeros": _pack(zeros.T - (version == 1), bits), "scales": scales.T}
        if act_order or not old:
            pieces["g_idx"] = groups.astype(np.int32)
        if old:
            pieces["bias"] = np.zeros(len(weight), np.float16)
        return pieces, values

    tensors, twin = _quantise(dense, target, encode)
    settings = {"bits": bits, "group_size": group_size, "desc_act": act_order, "sym": False}
    if old:
        (target / "quantize_config.json").write_text(json.dumps(settings))
    else:
        layout = {"quant_method": "gptq", "checkpoint_format": "gptq" if version == 1 else "gptq_v2"}
        configure(target, quantization_config=settings | layout)
    _save(tensors, target, f"gptq_model-{bits}bit-{group_size}g.safetensors" if old else "model.safetensors", shards)
    return twin


def write_awq(dense, target, group_size=32, old=False, shards=1):
    def pack(values):
        return _pack(values.reshape(len(values), -1, 8)[:, :, [0, 2, 4, 6, 1, 3, 5, 7]].reshape(values.shape), 4)

    def encode(weight):
        steps, zeros, scales, values = _round_to_integers(weight.numpy(), np.arange(weight.shape[1]) // group_size, 4)
        return {"qweight": pack(steps.T), "qzeros": pack(zeros.T), "scales": scales.T}, values

    tensors, twin = _quantise(dense, target, encode)
    if old:
        (target / "quant_config.json").write_text(json.dumps({"w_bit": 4, "q_group_size": group_size}))
    else:
        settings = {"quant_method": "awq", "version": "gemm", "bits": 4, "group_size": group_size, "zero_point": True}
        configure(target, quantization_config=settings)
    _save(tensors, target, "awq_model_w4.safetensors" if old else "model.safetensors", shards)
    return twin


def write_fp8(dense, target, per="block", shards=1):
    """`quant_method: fp8`, with a scale per "tensor", "row" or "block"."""

    def encode(weight):
        codes, scales, values = _round_to_fp8(weight, per)
        name = "weight_scale_inv" if per == "block" else "weight_scale"
        return {"weight": codes, name: scales, "input_scale": torch.tensor(0.5)}, values

    tensors, twin = _quantise(dense, target, encode)
    block = {"weight_block_size": BLOCK} if per == "block" else {}
    configure(target, quantization_config={"quant_method": "fp8", "activation_scheme": "static", **block})
    _save(tensors, target, "model.safetensors", shards)
    return twin


def write_mistral(dense, target, fp8=None, shards=1):
    """Mistral's own layout. `fp8` is None, "tensor" or "row". The tokenizer's files stay those of `dense`."""
    config = json.loads((dense / "config.json").read_text())

    def encode(weight):
        if not fp8:
            return {"weight": weight}, weight
        codes, scales, values = _round_to_fp8(weight, fp8)
        return {"weight": codes, "qscale_weight": scales, "qscale_act": torch.tensor(0.5)}, values

    tensors, twin = _quantise(dense, target, encode)
    names = {
        "model.": "",
        "embed_tokens": "tok_embeddings",
        "lm_head": "output",
        "input_layernorm": "attention_norm",
        "post_attention_layernorm": "ffn_norm",
        "mlp.gate_proj": "feed_forward.w1",
        "mlp.down_proj": "feed_forward.w2",
        "mlp.up_proj": "feed_forward.w3",
    } | {f"self_attn.{letter}_proj": f"attention.w{letter}" for letter in "qkvo"}
    native = {}
    for name, tensor in tensors.items():
        if re.search("[qk]_proj", name) and tensor.dim() == 2:
            tensor = tensor.view(-1, 2, config["head_dim"] // 2, tensor.shape[1]).transpose(1, 2).reshape(tensor.shape)
        native[re.sub("|".join(map(re.escape, names)), lambda match: names[match[0]], name)] = tensor
    params = {
        "dim": config["hidden_size"],
        "n_layers": config["num_hidden_layers"],
        "head_dim": config["head_dim"],
        "hidden_dim": config["intermediate_size"],
        "n_heads": config["num_attention_heads"],
        "n_kv_heads": config["num_key_value_heads"],
        "norm_eps": config["rms_norm_eps"],
        "vocab_size": config["vocab_size"],
        "rope_theta": config["rope_parameters"]["rope_theta"],
        "tied_embeddings": config["tie_word_embeddings"],
    }
    quantization = {"quantization": {"qformat_weight": "fp8_e4m3"}} if fp8 else {}
    (target / "params.json").write_text(json.dumps(params | quantization))
    (target / "config.json").unlink()
    _save(native, target, "consolidated.safetensors", shards)
    return twin


def write_bin(dense, target, shards=1):
    """`pytorch_model.bin`, by `torch.save`. `dense` is its own twin."""
    _copy_all_but_weights(dense, target)
    _save(_load(dense), target, "pytorch_model.bin", shards)
    return dense


def configure(path, file="config.json", **fields):
    (path / file).write_text(json.dumps(json.loads((path / file).read_text()) | fields))


def _round_to_integers(weight, groups, bits):
    members = [weight[:, groups == group] for group in range(groups.max() + 1)]
    low, high = (np.stack([pick(part, 1, initial=0) for part in members], 1) for pick in (np.min, np.max))
    scales = np.maximum((high - low) / (2**bits - 1), 1e-6).astype(np.float16)
    wide = scales.astype(np.float32)
    zeros = np.rint(-low / wide).clip(0, 2**bits - 1)
    steps = (np.rint(weight / wide[:, groups]) + zeros[:, groups]).clip(0, 2**bits - 1)
    return steps, zeros, scales, (steps - zeros[:, groups]) * wide[:, groups]


def _pack(values, bits):
    """Each row's values in words, the first in the lowest bits."""
    places = values.astype(np.int64).reshape(len(values), -1, 32 // bits) << np.arange(0, 32, bits)
    return places.sum(-1).astype(np.int32)


def _round_to_fp8(weight, per):
    rows, columns = {"tensor": weight.shape, "row": (1, weight.shape[1]), "block": BLOCK}[per]
    scales = torch.nn.functional.max_pool2d(weight.abs()[None], (rows, columns), ceil_mode=True)[0] / 448
    spread = scales.repeat_interleave(rows, 0).repeat_interleave(columns, 1)[: weight.shape[0], : weight.shape[1]]
    codes = (weight / spread).to(torch.float8_e4m3fn)
    return codes, scales.reshape(()) if per == "tensor" else scales, codes.float() * spread


def _quantise(dense, target, encode):
    """`encode` gives the tensors that replace a layer's matrix, and the values that they stand for."""
    twin, tensors, plain = target.with_name(f"{target.name}-dense"), {}, _load(dense)
    for name, tensor in dict(plain).items():
        if name.endswith("_proj.weight"):
            pieces, values = encode(tensor.float())
            tensors |= {name.removesuffix("weight") + key: torch.as_tensor(piece) for key, piece in pieces.items()}
            plain[name] = torch.as_tensor(values)
        else:
            tensors[name] = tensor
    for folder in (target, twin):
        _copy_all_but_weights(dense, folder)
    _save(plain, twin, "model.safetensors", 1)
    return tensors, twin


def _load(dense):
    return {name: tensor for file in sorted(dense.glob("*.safetensors")) for name, tensor in load_file(file).items()}


def _copy_all_but_weights(dense, target):
    shutil.copytree(dense, target, ignore=shutil.ignore_patterns("*.safetensors*"))


def _save(tensors, folder, file, shards):
    """Shards hold equal numbers of tensors: the driver's first, then the layers in order. A layer may span two."""
    names = sorted(tensors, key=lambda name: [int(number) for number in re.findall(r"layers\.(\d+)", name)])
    stem, suffix = file.rsplit(".", 1)
    weight_map = {}
    for number, part in enumerate(np.array_split(names, shards), 1):
        shard = file if shards == 1 else f"{stem}-{number:05}-of-{shards:05}.{suffix}"
        held = {name: tensors[name].contiguous() for name in part.tolist()}
        if suffix == "bin":
            torch.save(held, folder / shard)
        else:
            save_file(held, folder / shard, {"format": "pt"})
        weight_map |= dict.fromkeys(held, shard)
    if shards > 1:
        (folder / f"{file}.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
