"""Embeddings, shortened and scaled as a request asks."""

import numpy as np
from numpy.typing import NDArray

from api.errors import Failure, Kind


def unit_length(vectors: NDArray[np.float32]) -> NDArray[np.float32]:
    lengths: NDArray[np.float32] = np.linalg.norm(vectors, axis=1, keepdims=True)
    return (vectors / np.maximum(lengths, 1e-12)).astype(np.float32)


def shortened(vectors: NDArray[np.float32], dimensions: int | None) -> NDArray[np.float32]:
    if dimensions and dimensions > vectors.shape[1]:
        raise Failure(Kind.INVALID, f"dimensions: This model has only {vectors.shape[1]}. Ask for fewer.", "dimensions")
    return unit_length(vectors[:, :dimensions]) if dimensions and dimensions < vectors.shape[1] else vectors
