"""From a driver's tokens to the events that every dialect is written from."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator

from api.errors import Failure, Kind
from api.service import Candidate, Event, Finished, Request, Scored
from inference.request import Finish, Token
from inference.text.speech.parts import Text
from inference.text.tokenizer import Tokenizer
from node.gateway.asking import Question
from node.metrics import Record


async def events_of(
    tokens: AsyncIterator[Token | None], request: Request, question: Question, tokenizer: Tokenizer, record: Record
) -> AsyncGenerator[Event, None]:
    """All that follows `Started`."""
    reader, prompt = question.reader, question.request.tokens

    def read(token: Token) -> list[Event]:
        scores: list[Event] = [_scored(token, tokenizer)] if token.odds and token.finish is not Finish.STOP else []
        return scores if token.echo else [*scores, *reader.push(token)]

    if request.echo:
        if question.request.echo_from:
            yield Scored(Candidate(tokenizer.piece(prompt[0]), None), ())
        yield Text(
            request.prompt if isinstance(request.prompt, str) else await asyncio.to_thread(tokenizer.spell, prompt)
        )
    async for token in tokens:
        assert token
        if token.finish is Finish.STUCK:
            raise Failure(Kind.INVALID, "No token can go on with this schema, or it is too complex. Simplify it.")
        if not token.echo:
            if request.max_tokens == 0:
                break
            record.count(token)
        for event in read(token) if tokenizer.in_process else await asyncio.to_thread(read, token):
            yield event
        if reader.finish:
            break
    else:
        raise Failure(Kind.INTERNAL, "The driver ended the answer without saying why. Try again.")
    record.outcome = finish = reader.finish or Finish.LENGTH
    decode_s = time.monotonic() - record.first_token_at if record.first_token_at else 0
    yield Finished(
        finish, record.completion_tokens, record.cached_tokens, reader.stop_string, decode_s, reader.reasoning_tokens
    )


def _scored(token: Token, tokenizer: Tokenizer) -> Scored:
    assert token.odds
    likeliest = tuple(Candidate(tokenizer.piece(other), logprob) for other, logprob in token.odds.likeliest)
    return Scored(Candidate(tokenizer.piece(token.id), token.odds.logprob), likeliest)
