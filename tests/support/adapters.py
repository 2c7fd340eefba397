"""LoRA adapters written by `peft`, which is also the reference for what they do."""

import copy
import json

import peft
import torch
from safetensors.torch import load_file, save_file

from tests.support.models import reference


def make_adapter(base, path, seed=0, base_name=None, **config):
    """Returns the adapted model."""
    torch.manual_seed(seed)
    settings = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear"} | config
    model = peft.get_peft_model(copy.deepcopy(reference(base)[0]), peft.LoraConfig(**settings))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "lora_" in name:
                parameter.normal_(std=0.1)
    model.peft_config["default"].base_model_name_or_path = base_name or str(base)
    model.save_pretrained(path, save_embedding_layers="embed_tokens" in settings["target_modules"])
    return model.eval()


def as_mlx(source, path):
    """The same adapter in mlx-lm's layout, whose scale is not divided by the rank."""
    config, tensors = json.loads((source / "adapter_config.json").read_text()), {}
    for name, tensor in load_file(source / "adapter_model.safetensors").items():
        module, _, part = name.removeprefix("base_model.model.").removesuffix(".weight").rpartition(".")
        tensors[f"{module}.{part.lower()}"] = tensor.T.contiguous()
    path.mkdir()
    save_file(tensors, path / "adapters.safetensors")
    parameters = {"rank": config["r"], "scale": config["lora_alpha"] / config["r"], "dropout": 0.0}
    fields = {"fine_tune_type": "lora", "lora_parameters": parameters, "model": config["base_model_name_or_path"]}
    (path / "adapter_config.json").write_text(json.dumps(fields))
    return path
