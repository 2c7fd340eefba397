"""From one row of logits to one token.

The random number depends on the seed and the position alone, so a token does not depend on the batch that it
was drawn in, nor on whether its request was replayed.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from inference.errors import StepError
from inference.request import Draw, Sampling

_GREEDY_BELOW = 1e-5


def sample_rows(logits: NDArray[np.float32], draws: Sequence[Draw]) -> list[list[int]]:
    """For each draw its next token, and one more for as long as its guesses prove to be the tokens drawn."""
    results, first = [], 0
    for draw in draws:
        tokens = [sample(logits[first], draw)]
        for row, guess in enumerate(draw.guesses, first + 1):
            if guess != tokens[-1]:
                break
            tokens.append(sample(logits[row], replace(draw, tokens=(*draw.tokens, *tokens))))
        results.append(tokens)
        first += 1 + len(draw.guesses)
    return results


def sample(logits: NDArray[np.float32], draw: Draw) -> int:
    if not np.isfinite(logits.max()):
        raise StepError("The model's output is not a number. Its weights may be damaged; try it with :f32.")
    scores, settings = _penalise(logits, draw), draw.sampling
    if settings.temperature < _GREEDY_BELOW:
        return int(scores.argmax())
    weights = np.exp((scores - scores.max()) / settings.temperature)
    candidates = _candidates(weights, settings)
    totals = np.cumsum(weights[candidates], dtype=np.float64)
    chance = np.random.default_rng([settings.seed, len(draw.tokens)]).random()
    return int(candidates[np.searchsorted(totals, chance * totals[-1], side="right")])


def _penalise(logits: NDArray[np.float32], draw: Draw) -> NDArray[np.float32]:
    settings = draw.sampling
    if (settings.repetition_penalty, settings.presence_penalty, settings.frequency_penalty) == (1, 0, 0):
        return logits
    scores = logits.copy()
    if settings.repetition_penalty != 1:
        seen = np.unique(draw.tokens)
        penalty = settings.repetition_penalty
        scores[seen] = np.where(scores[seen] > 0, scores[seen] / penalty, scores[seen] * penalty)
    if settings.presence_penalty or settings.frequency_penalty:
        said, times = np.unique(np.array(draw.tokens[draw.prompt_length :], np.int64), return_counts=True)
        scores[said] -= settings.presence_penalty + settings.frequency_penalty * times
    return scores


def _candidates(weights: NDArray[np.float32], settings: Sampling) -> NDArray[np.intp]:
    """The ids left by top_k, then top_p, then min_p. Each sets a floor under `weights`, whose greatest is 1."""
    floor = 0.0
    if 0 < settings.top_k < len(weights):
        floor = np.partition(weights, -settings.top_k)[-settings.top_k]
    if settings.top_p < 1:
        descending = np.sort(weights[weights >= floor])[::-1]
        totals = np.cumsum(descending, dtype=np.float64)
        floor = descending[np.searchsorted(totals, settings.top_p * totals[-1])]
    return np.flatnonzero(weights >= max(floor, settings.min_p))
