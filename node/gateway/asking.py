"""From a client's request to one in tokens. Whatever is wrong with it is found here. All of this blocks."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, replace

from api.errors import Failure, Kind
from api.service import Infill, Request
from inference.request import Grammar, Lexicon, Sampling, TokenRequest
from inference.text.answer import AnswerReader
from inference.text.chat import Chat
from inference.text.speech.hermes import Hermes
from inference.text.speech.style import Style
from inference.text.tokenizer import Tokenizer
from node.cluster.replay import too_long
from node.models.catalog import OpenModel


@dataclass(frozen=True)
class Question:
    request: TokenRequest
    lexicon: Lexicon | None  # if it has a grammar
    reader: AnswerReader


def prompt_of(request: Request, tokenizer: Tokenizer, limit: int) -> tuple[Sequence[int], Style | None]:
    match request.prompt:
        case Chat() as chat:
            prompt = tokenizer.encode_chat(chat, limit)
            return prompt.tokens, prompt.style
        case Infill(before, after):
            return tokenizer.encode_infill(before, after, limit), None
        case str(text):
            return tokenizer.encode(text, limit), None
        case tokens:
            return tokens, None


def ask(request: Request, model: OpenModel) -> Question:
    tokenizer, context, vocabulary = model.tokenizer, model.demand.costs.max_context, model.checkpoint.spec.vocabulary
    prompt, style = prompt_of(request, tokenizer, context)
    sampling = Sampling(**{"seed": secrets.randbits(64), **model.sampling_defaults, **request.sampling})
    if not prompt:
        raise Failure(Kind.INVALID, "The prompt is empty. Give the model something to continue.", "prompt")
    for field, tokens in {"prompt": prompt, "logit_bias": [token for token, _ in sampling.logit_bias]}.items():
        if tokens and not 0 <= min(tokens) <= max(tokens) < vocabulary:
            raise Failure(Kind.INVALID, f"{field}: This model's token ids run from 0 to {vocabulary - 1}.", field)
    if len(prompt) >= context:
        raise too_long(len(prompt), context, "Shorten it.")

    chat = request.prompt if isinstance(request.prompt, Chat) else Chat(())
    if chat.prefill and request.schema is not None:
        raise Failure(Kind.INVALID, "An answer that the request begins cannot be held to a schema. Leave one out.")
    source = (style or Style(Hermes())).grammar(chat, request.schema, tokenizer.controls)
    lexicon = tokenizer.lexicon if source or request.alternatives is not None else None
    in_tokens = TokenRequest(
        tuple(prompt),
        len(prompt),
        min(len(prompt) + (context if request.max_tokens is None else max(request.max_tokens, 1)), context),
        model.end_tokens,
        sampling,
        model.lora.fingerprint if model.lora else "",
        Grammar(source, lexicon.id) if source and lexicon else None,
        request.alternatives,
        echo_from=int(request.echo and request.alternatives is not None),
    )
    style = replace(style, calls=style.calls.under_grammar()) if style and source else style
    reader = AnswerReader(tokenizer, prompt, request.stop, (chat, style) if style else None)
    return Question(in_tokens, lexicon if source else None, reader)
