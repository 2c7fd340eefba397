"""The layer that most families have, the two ends of a model, and what makes a family."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from inference.backends.base import Array, Batch
from inference.families.config import Config
from inference.families.loading import Loader
from inference.families.mixers import AttentionBlock, DeltaBlock
from inference.families.mlps import ExpertsBlock, MlpBlock
from inference.rope import Floats
from inference.spec import Attention, LayerSpec, ModelSpec


class Layer:
    """A mixer and then an MLP or experts, each after an RMS norm, and each added to what it was given."""

    def __init__(self, load: Loader, spec: LayerSpec) -> None:
        self.backend, mixer = load.backend, spec.mixer
        self.mixer_norm = load.norm("input_layernorm")
        self.mixer = AttentionBlock(load, mixer) if isinstance(mixer, Attention) else DeltaBlock(load, mixer)
        self.mlp_norm = load.norm("post_attention_layernorm")
        self.mlp = self.make_mlp(load, spec)

    def make_mlp(self, load: Loader, spec: LayerSpec) -> Callable[[Array], Array]:
        if spec.mlp:
            return MlpBlock(load, spec.mlp)
        assert spec.experts
        return ExpertsBlock(load, spec.experts)

    def __call__(self, x: Array, inputs: Array, batch: Batch) -> Array:
        x = self.backend.add(x, self.mixer(self.mixer_norm(x), batch))
        return self.backend.add(x, self.mlp(self.mlp_norm(x)))

    def remember(self, x: Array, inputs: Array, batch: Batch) -> Array:
        """Only fill its state: for the model's last layer, when no row's result is wanted."""
        self.mixer.remember(self.mixer_norm(x), batch)
        return x


class Ends:
    """The driver's part: from tokens to the first layer, and from the last to logits."""

    def __init__(self, load: Loader) -> None:
        self.backend, self.spec = load.backend, load.spec
        self._embedding = load.table("embed_tokens", load.spec.hidden)
        self._head = self._embedding if load.spec.tied_head else load.table("lm_head", load.spec.hidden)
        self._norm, self._scale = load.norm("norm"), load.array(np.full(load.spec.hidden, load.spec.embedding_scale))

    def embed(self, tokens: Sequence[int]) -> tuple[Array, Array]:
        """The rows, and the layers' own inputs."""
        x = self.backend.embed(tokens, self._embedding)
        return x if self.spec.embedding_scale == 1 else self.backend.scale(x, self._scale), x[:, :0]

    def logits(self, x: Array) -> Floats:
        logits, cap = (
            self.backend.numpy(self.backend.linear(self._norm(x), self._head)),
            np.float32(self.spec.logit_cap),
        )
        return np.tanh(logits / cap) * cap if cap else logits


@dataclass(frozen=True)
class Family:
    describe: Callable[[Config], ModelSpec]
    defaults: Mapping[str, Any] = field(default_factory=dict)  # those of `transformers`, for what a config leaves out
    layer: type[Layer] = Layer
    ends: type[Ends] = Ends
