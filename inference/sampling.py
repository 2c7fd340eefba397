"""From one row of logits to one token.

The random number depends on the seed and the position alone, so a token does not depend on the batch that it
was drawn in, nor on whether its request was replayed.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from inference.constraints import Constraints
from inference.errors import not_a_number
from inference.request import Draw, Finish, Odds, Sampling, Token

_GREEDY_BELOW = 1e-5
_LEAST_LOGPROB = -9999.0  # JSON has no infinity


def sample_rows(logits: NDArray[np.float32], draws: Sequence[Draw], constraints: Constraints) -> list[list[Token]]:
    """For each draw its echoes, its next token, and one more for as long as its guesses prove to be those drawn."""
    results, first = [], 0
    for draw in draws:
        rows, first = logits[first : first + draw.rows], first + draw.rows
        echoes = zip(draw.echoes, rows, strict=False)
        tokens = [Token(token, odds=_odds(row, token, draw.alternatives), echo=True) for token, row in echoes]
        for row, guess in zip(rows[len(tokens) :], (*draw.guesses, None), strict=False):
            tokens.append(token := _next_token(row, draw, constraints))
            if token.finish or token.id != guess or token.id in draw.end_tokens:
                break
            draw = replace(draw, tokens=(*draw.tokens, token.id))
        results.append(tokens)
    return results


def _next_token(logits: NDArray[np.float32], draw: Draw, constraints: Constraints) -> Token:
    allowed = constraints.allowed(draw, len(logits)) if draw.grammar else None
    if allowed is not None and not allowed.any():
        return Token(0, Finish.STUCK)
    token = sample(logits, draw, allowed)
    return Token(token, odds=_odds(logits, token, draw.alternatives))


def sample(logits: NDArray[np.float32], draw: Draw, allowed: NDArray[np.bool_] | None = None) -> int:
    scores, settings = _adjust(_checked(logits), draw), draw.sampling
    if allowed is not None:
        scores = np.where(allowed, scores, np.float32(-np.inf))
    if settings.temperature < _GREEDY_BELOW:
        return int(scores.argmax())
    weights = np.exp((scores - scores.max()) / settings.temperature)
    candidates = _candidates(weights, settings)
    totals = np.cumsum(weights[candidates], dtype=np.float64)
    chance = np.random.default_rng([settings.seed, len(draw.tokens)]).random()
    return int(candidates[np.searchsorted(totals, chance * totals[-1], side="right")])


def _checked(logits: NDArray[np.float32]) -> NDArray[np.float32]:
    if not np.isfinite(logits.max()):
        raise not_a_number("The model's output")
    return logits


def _odds(logits: NDArray[np.float32], token: int, alternatives: int | None) -> Odds | None:
    if alternatives is None:
        return None
    shifted, count = logits - _checked(logits).max(), min(alternatives, len(logits))
    logprobs = np.maximum(shifted - np.log(np.exp(shifted).sum()), _LEAST_LOGPROB)
    best = np.argpartition(logprobs, -count)[-count:].tolist() if count else []
    best.sort(key=lambda other: (-logprobs[other], other))
    return Odds(float(logprobs[token]), tuple((other, float(logprobs[other])) for other in best))


def _adjust(logits: NDArray[np.float32], draw: Draw) -> NDArray[np.float32]:
    settings = draw.sampling
    penalties = (settings.repetition_penalty, settings.presence_penalty, settings.frequency_penalty)
    if penalties == (1, 0, 0) and not settings.logit_bias:
        return logits
    scores = logits.copy()
    if settings.repetition_penalty != 1:
        seen = np.unique(draw.tokens)
        penalty = settings.repetition_penalty
        scores[seen] = np.where(scores[seen] > 0, scores[seen] / penalty, scores[seen] * penalty)
    if settings.presence_penalty or settings.frequency_penalty:
        said, times = np.unique(np.array(draw.tokens[draw.prompt_length :], np.int64), return_counts=True)
        scores[said] -= settings.presence_penalty + settings.frequency_penalty * times
    for token, bias in settings.logit_bias:
        scores[token] += bias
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
