"""A contiguous range of a model's layers, loaded. It makes no decisions: it runs the steps that it is given."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from inference.adapters.backend import AdaptedBackend
from inference.adapters.lora import Lora
from inference.backends.base import Backend, Layers
from inference.checkpoints.checkpoint import EMBEDDING, FINAL_NORM, HEAD, Checkpoint
from inference.errors import StepError
from inference.families import FAMILIES
from inference.step import HIDDEN, PAGE_TOKENS, STEP_TOKENS, Step, Tensor


class Shard:
    """The shard that starts at layer 0 is the driver's, and also holds the embedding and the output head."""

    def __init__(
        self, backend: Backend, checkpoint: Checkpoint, layers: range, kv_tokens: int, adapters: Sequence[Lora] = ()
    ) -> None:
        self._backend = backend = AdaptedBackend(backend, checkpoint, adapters)
        self._spec, self._range = checkpoint.spec, layers
        self._pages = kv_tokens // PAGE_TOKENS
        family = FAMILIES[self._spec.family]
        self._layers = tuple(family(backend, self._spec, checkpoint.layer(index), self._pages) for index in layers)
        if layers.start == 0:
            tensors = checkpoint.tensors
            self._embedding = backend.load_vocabulary(tensors[EMBEDDING])
            self._head = self._embedding if self._spec.tied_head else backend.load_vocabulary(tensors[HEAD])
            self._final_norm = backend.array(tensors[FINAL_NORM].read())

    def forward(self, step: Step) -> Step:
        """The step as the next stage gets it. After the model's last layer, only the rows that the driver wants."""
        self._check(step)
        backend = self._backend
        backend.assign_rows((segment.adapter, len(segment.tokens)) for segment in step.segments)
        if self._range.start == 0:
            x = backend.embed([token for segment in step.segments for token in segment.tokens], self._embedding)
        else:
            x = backend.array(step.tensors[HIDDEN].matrix(step.rows, self._spec.hidden))
        layers: Layers = self._layers
        if self._range.stop == self._spec.layers and not any(segment.outputs for segment in step.segments):
            layers = (*layers[:-1], self._layers[-1].remember)
        hidden = backend.numpy(backend.through(layers, x, backend.batch(step.segments, self._spec.rope)))
        if self._range.stop == self._spec.layers:
            ends = accumulate(len(segment.tokens) for segment in step.segments)
            hidden = np.concatenate([hidden[end - s.outputs : end] for s, end in zip(step.segments, ends, strict=True)])
        return replace(step, tensors={HIDDEN: Tensor.of(hidden)})

    def logits(self, step: Step) -> NDArray[np.float32]:
        """One row for each output of a step that has been through every layer."""
        backend, outputs = self._backend, sum(segment.outputs for segment in step.segments)
        backend.assign_rows((segment.adapter, segment.outputs) for segment in step.segments)
        x = backend.array(step.tensors[HIDDEN].matrix(outputs, self._spec.hidden))
        return backend.numpy(backend.linear(backend.norm(x, self._final_norm, self._spec.norm_eps), self._head))

    def _check(self, step: Step) -> None:
        """Kernels trust their indexes, and steps come over the network."""
        if not 0 < step.rows <= STEP_TOKENS or (self._range.start > 0 and HIDDEN not in step.tensors):
            raise StepError(f"A step must bring 1 to {STEP_TOKENS} tokens and their activations.")
        for segment in step.segments:
            if segment.adapter and segment.adapter not in self._backend.adapters:
                raise StepError(f"The adapter {segment.adapter!r} is not loaded.")
            if not (
                0 <= segment.start < segment.end <= len(segment.pages) * PAGE_TOKENS <= self._pages * PAGE_TOKENS
                and 0 <= min(segment.pages) <= max(segment.pages) < self._pages
                and 0 <= min(segment.tokens) <= max(segment.tokens) < self._spec.vocabulary
                and 0 <= segment.outputs <= len(segment.tokens)
            ):
                raise StepError("A step names tokens, positions or pages that this model does not have.")
