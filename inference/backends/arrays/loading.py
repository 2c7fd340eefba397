"""From a checkpoint's matrices to a library's: laid out in the machine's memory, kept on disk, and uploaded."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from inference.backends.arrays.layouts import Fields, row_bytes
from inference.backends.arrays.library import Choice, Library, Matrix
from inference.backends.arrays.trials import Trials
from inference.backends.base import Array, Stored
from inference.backends.stacking import Run, runs_of
from inference.backends.store import Store
from inference.floats import STORAGE, narrowed
from inference.forms import F32, Codes, Form, Kind, Quantised, arrange
from inference.rope import Floats
from inference.spec import Precision, round_up

Quantiser = Callable[[Floats, Kind], Codes]
_ALIGNMENT = 64
_SAMPLE_EXPERTS, _SAMPLE_OUTPUTS = 3, 96


@dataclass(frozen=True)
class Part:
    matrix: Matrix
    product: Callable[[Array, Matrix, Choice | None], Array]
    columns: Array | None  # [expert, place]: the input there; one past the last pads
    places: Array | None  # of each input, for the first expert


class MatrixLoader:
    def __init__(self, library: Library, trials: Trials, store: Store, quantiser: Quantiser, half: str) -> None:
        self._library, self._trials, self._store, self._quantiser, self._half = library, trials, store, quantiser, half

    def load(self, weights: Sequence[Sequence[Stored]], precision: Precision) -> tuple[Part, ...]:
        """`weights` is by expert."""
        return tuple(map(self._part, runs_of(weights, precision)))

    def _part(self, run: Run) -> Part:
        library, form, kind = self._library, run.form, run.form.kind
        dtype = kind.element if kind.is_dense and kind.element != "bf16" else self._half
        fields: Fields = {"weights": (run.inputs, dtype)} if kind.is_dense else library.layout.fields(form)
        shape = (len(run.experts), run.outputs)
        size = math.prod(shape) * row_bytes(fields) + _ALIGNMENT * len(fields)

        def fill() -> NDArray[np.uint8]:
            arrays = _carve(data := np.zeros(size, np.uint8), shape, fields)
            for expert, row, part, coded in run.parts():
                for chunk in self._encoded(form, dtype, part, coded):
                    for name, values in chunk.items():
                        arrays[name][expert, row : row + len(values)] = values
                    row += len(values)
            return data

        def upload(experts: int, outputs: int) -> Matrix:
            held = {name: library.upload(arrays[name][:experts, :outputs], fields[name][1]) for name in fields}
            return library.arrange(Matrix(form, held, min(experts, shape[0]), min(outputs, shape[1]), dtype))

        key = "" if kind == F32 else run.key(f"{library.layout.name} {dict(fields)}")  # float32 is read as fast
        arrays = _carve(self._store.kept(key, size, fill), shape, fields)
        alike = (replace(form, order=""), run.inputs, shape[0] > 1)
        product = self._trials.product(alike, lambda: upload(_SAMPLE_EXPERTS, _SAMPLE_OUTPUTS))
        if kind.is_dense or (columns := run.columns()) is None:
            return Part(upload(*shape), product, None, None)
        columns = np.where(columns < 0, run.inputs, columns).astype(np.int64)
        return Part(
            upload(*shape), product, library.upload(columns), library.upload(np.argsort(columns[0])[: run.inputs])
        )

    def _encoded(
        self, form: Form, dtype: str, part: Stored, coded: Quantised | None
    ) -> Iterator[Mapping[str, NDArray[Any]]]:
        if form.kind.is_dense:
            return ({"weights": narrowed(chunk, dtype)} for chunk in part.chunks())
        chunks = _in_tiles(coded) if coded else (self._quantiser(chunk, form.kind) for chunk in part.chunks())
        return (self._library.layout.encode(form, codes) for codes in chunks)


def _in_tiles(matrix: Quantised) -> Iterator[Codes]:
    """Any weight will do at a padded place, since the input there is zero."""
    columns, owners = arrange(matrix.groups(), matrix.form.tile_inputs)
    for codes in matrix.codes():
        fields = {name: getattr(codes, name).take(owners, 1) for name in matrix.kind.fields if "sub_" not in name}
        moved = matrix.form.order or len(columns) > codes.values.shape[1]
        yield replace(codes, values=codes.values.take(columns, 1) if moved else codes.values, **fields)


def _carve(data: NDArray[np.uint8], shape: tuple[int, int], fields: Fields) -> dict[str, NDArray[Any]]:
    arrays, start = {}, 0
    for name, field in fields.items():
        size = math.prod(shape) * row_bytes({name: field})
        arrays[name] = data[start : start + size].view(STORAGE[field[1]]).reshape(*shape, -1)
        start += round_up(size, _ALIGNMENT)
    return arrays
