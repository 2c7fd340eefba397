"""A request's tokens, from whichever plan can give them. If a plan is lost, the tokens so far go to a new one."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace

from api.errors import Failure, Kind
from inference.request import Finish, Lexicon, Sampling, Token, TokenRequest
from node.cluster.decision import Demand
from node.cluster.placement import Placement
from node.cluster.values import Blueprint

_LOSSES_IN_A_ROW = 3  # more, with no token between them, suggests that the request itself brings workers down


def too_long(tokens: int, context: int, remedy: str) -> Failure:
    """Worded so that clients, which look for these phrases, shorten the conversation themselves."""
    return Failure(
        Kind.TOO_LONG,
        f"The prompt is too long: {tokens} tokens > {context - 1} maximum. "
        f"This model's maximum context length is {context} tokens, prompt and answer together. {remedy}",
    )


def _shrunk(old: Blueprint, new: Blueprint) -> Failure:
    staying = {stage.node_id for stage in new.plan.stages}
    lost = (
        " and ".join(stage.node_name for stage in old.plan.one_stage_a_node if stage.node_id not in staying) or "A node"
    )
    return Failure(
        Kind.UNAVAILABLE,
        f"{lost} left the cluster, and the rest have memory for a context of only {new.plan.context} tokens, which "
        "this answer has outgrown. Bring it back, or add another device.",
    )


async def until_loaded(placement: Placement, demand: Demand) -> None:
    async for _ in tokens_of(placement, demand, TokenRequest((0,), 1, 1, frozenset(), Sampling())):
        pass


async def tokens_of(
    placement: Placement, demand: Demand, request: TokenRequest, lexicon: Lexicon | None = None
) -> AsyncGenerator[Token | None, None]:
    """None once, when a driver has accepted the request, and then each token. A grammar needs its `lexicon`."""
    tokens, echo_from, losses = list(request.tokens), request.echo_from, 0
    promised: Blueprint | None = None  # the plan that accepted it
    while True:
        blueprint = await placement.place(demand)
        if len(tokens) >= blueprint.plan.context:  # another node may have replaced the plan with a longer one
            placement.doubt(blueprint)
            blueprint = await placement.place(demand)
        context = blueprint.plan.context
        if len(tokens) >= context:
            remedy = "Shorten it, or give the cluster more memory or a larger --context."
            raise _shrunk(promised, blueprint) if promised else too_long(len(tokens), context, remedy)
        rest = replace(request, tokens=tuple(tokens), max_length=min(request.max_length, context), echo_from=echo_from)
        try:
            if lexicon:
                await placement.teach(blueprint, lexicon)
            async with aclosing(placement.driver_of(blueprint).generate(blueprint.plan.id, rest)) as stream:
                async for token in stream:
                    if token is None:
                        if promised is None:
                            promised = blueprint
                            yield None
                        continue
                    if token.echo:
                        echo_from += 1
                    else:
                        tokens.append(token.id)
                    losses = 0
                    if (
                        token.finish is Finish.LENGTH
                        and promised
                        and len(tokens) < min(request.max_length, promised.plan.context)
                    ):
                        yield replace(token, finish=None)  # the answer is not over, only this plan's context
                        break
                    yield token
                    if token.finish:
                        return
                else:
                    return
        except Failure as failure:
            placement.doubt(blueprint)
            losses += 1
            if not failure.kind.needs_new_plan:
                raise
            if losses > _LOSSES_IN_A_ROW:
                remedy = f"{losses} plans in a row were lost. Try again; `node doctor` may say why."
                raise Failure(failure.kind, f"{failure.message} {remedy}", failure.param) from failure
            await asyncio.sleep(losses - 1)  # nodes that have just joined or left take a heartbeat to be known to all
