"""Which of the matrices that share an input become one, on any back end."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from inference.backends.base import Stored
from inference.errors import ModelError
from inference.forms import Form, Quantised, arrange, held_form
from inference.spec import GROUP, Precision


@dataclass(frozen=True)
class Run:
    """Neighbours of equal form, for each expert or just once."""

    forms: Sequence[Form]  # by expert. They differ in their order at most
    experts: Sequence[Sequence[Stored]]

    @property
    def form(self) -> Form:
        return self.forms[0]

    @property
    def outputs(self) -> int:
        return sum(part.shape[0] for part in self.experts[0])

    @property
    def inputs(self) -> int:
        return self.experts[0][0].shape[1]

    def key(self, layout: str) -> str:
        """For the `Store`."""
        origins = [part.origin for parts in self.experts for part in parts]
        return f"{layout} {self.form} {origins}" if all(origins) else ""

    def parts(self) -> Iterator[tuple[int, int, Stored, Quantised | None]]:
        """Each with its expert and its first row; and once more, if it is to be held in the codes that it has."""
        for expert, (form, parts) in enumerate(zip(self.forms, self.experts, strict=True)):
            row = 0
            for part in parts:
                yield expert, row, part, part if isinstance(part, Quantised) and part.form == form else None
                row += part.shape[0]

    def columns(self) -> NDArray[np.int32] | None:
        """[expert, place]: the input at each place of the tiles (-1 pads), unless the inputs come as they are."""

        def own(form: Form, part: Stored) -> NDArray[np.int32]:
            groups = part.groups() if form.order and isinstance(part, Quantised) else np.zeros(self.inputs, np.int32)
            return arrange(groups, form.tile_inputs)[0]

        if self.inputs % GROUP or any(form.order for form in self.forms):
            return np.stack([own(form, parts[0]) for form, parts in zip(self.forms, self.experts, strict=True)])
        return None


def runs_of(weights: Sequence[Sequence[Stored]], precision: Precision) -> Iterator[Run]:
    """`weights` is by expert."""
    for forms, run in groupby(
        zip(*weights, strict=True), lambda alike: [held_form(w, w.shape[1], precision) for w in alike]
    ):
        if any(replace(other, order=forms[0].order) != forms[0] for other in forms):
            raise ModelError(
                "The experts of one layer are quantised in different ways, which is not implemented. Add :bf16."
            )
        yield Run(forms, list(zip(*run, strict=True)))


def stacked_biases(biases: Sequence[Sequence[Stored]]) -> NDArray[np.float32] | None:
    """[expert, output]"""
    return np.stack([np.concatenate([part.read() for part in own]) for own in biases]) if biases[0] else None
