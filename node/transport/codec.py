"""Values to and from the messages in proto/."""

from collections.abc import Iterable
from dataclasses import fields

from api.errors import Failure, Kind
from download.progress import Transfer
from inference.pools import Pool
from inference.request import Finish, Grammar, Odds, Sampling, Token, TokenRequest
from inference.spec import Precision, Traits
from inference.step import Segment, StateAction, StateOp, Step, Tensor
from networking.wire import cluster_pb2 as wire
from networking.wire import peer_pb2
from node.cluster.values import (
    Adapter,
    Blueprint,
    Deployment,
    Hop,
    Lease,
    Model,
    Node,
    Speed,
    State,
    Status,
    Tally,
    Wishes,
)
from partitioning.plan import Link, Plan, Stage

FAILURE_KEY = "failure-bin"
_MESSAGE_CHARACTERS = 1500  # gRPC limits metadata to 8 kB


def write_failure(failure: Failure) -> wire.Failure:
    return wire.Failure(kind=failure.kind, message=failure.message[:_MESSAGE_CHARACTERS])


def read_failure(message: wire.Failure) -> Failure:
    return Failure(Kind(message.kind), message.message)


def write_node(node: Node) -> peer_pb2.Hello:
    return peer_pb2.Hello(id=node.id, name=node.name, pools=[peer_pb2.Pool(**vars(pool)) for pool in node.pools])


def read_node(hello: peer_pb2.Hello) -> Node:
    return Node(
        hello.id, hello.name, tuple(Pool(p.id, p.backend, p.memory_bytes, p.bf16, p.label) for p in hello.pools)
    )


def write_model(model: Model) -> wire.Model:
    return wire.Model(
        name=model.name,
        source=model.source,
        fingerprint=model.fingerprint,
        precision=model.precision,
        digests=model.digests,
        adapters=[wire.Adapter(**vars(adapter)) for adapter in model.adapters],
        **vars(model.traits),
    )


def read_model(message: wire.Model) -> Model:
    adapters = tuple(Adapter(a.name, a.source, a.fingerprint, a.layer_bytes, a.driver_bytes) for a in message.adapters)
    if message.precision not in set(Precision):
        raise Failure(Kind.INVALID, "A peer named a precision that does not exist.")
    precision, traits = Precision(message.precision), Traits(message.recurrent, message.rope_switch)
    return Model(message.name, message.source, message.fingerprint, precision, tuple(message.digests), adapters, traits)


def write_blueprint(blueprint: Blueprint) -> wire.Blueprint:
    plan = blueprint.plan
    stages = [
        wire.Stage(
            node_id=stage.node_id,
            node_name=stage.node_name,
            first_layer=stage.layers.start,
            end_layer=stage.layers.stop,
            memory_bytes=stage.memory_bytes,
            pool=stage.pool,
        )
        for stage in plan.stages
    ]
    return wire.Blueprint(
        plan_id=plan.id,
        model=write_model(blueprint.model),
        stages=stages,
        context=plan.context,
        kv_tokens=plan.kv_tokens,
        slots=plan.slots,
        reason=plan.reason,
        spread=blueprint.wishes.spread,
        requested_context=blueprint.wishes.context,
        switches=blueprint.wishes.switches,
        speculate=blueprint.wishes.speculate,
        draft=write_model(blueprint.draft) if blueprint.draft else None,
        dtype=blueprint.dtype,
    )


def read_blueprint(message: wire.Blueprint) -> Blueprint:
    stages = (
        Stage(s.node_id, s.node_name, range(s.first_layer, s.end_layer), s.memory_bytes, s.pool) for s in message.stages
    )
    plan = Plan(message.plan_id, tuple(stages), message.context, message.kv_tokens, message.reason, message.slots)
    wishes = Wishes(message.requested_context or None, message.spread, message.speculate, message.switches)
    draft = read_model(message.draft) if message.HasField("draft") else None
    if message.dtype not in ("f32", "bf16"):
        raise Failure(Kind.INVALID, "A peer named a type of activations that does not exist.")
    return Blueprint(read_model(message.model), plan, wishes, draft, message.dtype)


def write_status(status: Status) -> wire.Status:
    deployments = [
        wire.Deployment(
            blueprint=write_blueprint(d.blueprint),
            state=d.state,
            failure=write_failure(d.failure) if d.failure else None,
            requests=d.requests,
            idle_s=d.idle_s,
            tally=wire.Tally(**vars(d.tally)),
        )
        for d in status.deployments
    ]
    links = {node_id: wire.Link(**vars(link)) for node_id, link in status.speed.links.items()}
    return wire.Status(
        leases=[wire.Lease(**vars(lease)) for lease in status.leases],
        deployments=deployments,
        bytes_per_s=status.speed.bytes_per_s,
        links=links,
        members=status.members,
        leaving=status.leaving,
        unwanted=status.unwanted,
        ceilings=status.ceilings,
        transfers=[wire.Transfer(**vars(transfer)) for transfer in status.transfers],
    )


def read_status(message: wire.Status) -> Status:
    deployments = (
        Deployment(
            read_blueprint(d.blueprint),
            State(d.state),
            read_failure(d.failure) if d.HasField("failure") else None,
            d.requests,
            d.idle_s,
            Tally(tuple(d.tally.stage_s), *(getattr(d.tally, field.name) for field in fields(Tally)[1:])),
        )
        for d in message.deployments
    )
    links = {node_id: Link(link.round_trip_s, link.bytes_per_s) for node_id, link in message.links.items()}
    speed = Speed(dict(message.bytes_per_s), links)
    members, unwanted = frozenset(message.members), frozenset(message.unwanted)
    leases = tuple(Lease(one.plan_id, one.pool, one.memory_bytes, one.loaded_layers) for one in message.leases)
    transfers = tuple(
        Transfer(t.model, t.source, t.done_bytes, t.total_bytes, t.bytes_per_s) for t in message.transfers
    )
    return Status(
        leases, tuple(deployments), speed, members, message.leaving, unwanted, dict(message.ceilings), transfers
    )


def write_request(plan_id: str, request: TokenRequest) -> wire.TokenRequest:
    settings = dict(vars(request.sampling))
    settings["logit_bias"] = _write_values(request.sampling.logit_bias)
    return wire.TokenRequest(
        plan_id=plan_id,
        tokens=request.tokens,
        prompt_length=request.prompt_length,
        max_length=request.max_length,
        end_tokens=request.end_tokens,
        adapter=request.adapter,
        sampling=wire.Sampling(**settings),
        grammar=wire.Grammar(**vars(request.grammar)) if request.grammar else None,
        alternatives=request.alternatives,
        echo_from=request.echo_from,
    )


def read_request(message: wire.TokenRequest) -> TokenRequest:
    settings = {field.name: getattr(message.sampling, field.name) for field in fields(Sampling)}
    settings["logit_bias"] = _read_values(message.sampling.logit_bias)
    return TokenRequest(
        tuple(message.tokens),
        message.prompt_length,
        message.max_length,
        frozenset(message.end_tokens),
        Sampling(**settings),
        message.adapter,
        Grammar(message.grammar.source, message.grammar.lexicon_id) if message.HasField("grammar") else None,
        message.alternatives if message.HasField("alternatives") else None,
        message.echo_from,
    )


def write_token(token: Token | None) -> wire.Token:
    if token is None:
        return wire.Token()
    odds = wire.Odds(logprob=token.odds.logprob, likeliest=_write_values(token.odds.likeliest)) if token.odds else None
    return wire.Token(id=token.id, finish=token.finish, cached=token.cached, odds=odds, echo=token.echo)


def read_token(message: wire.Token) -> Token | None:
    finish = Finish(message.finish) if message.finish else None
    odds = Odds(message.odds.logprob, _read_values(message.odds.likeliest)) if message.HasField("odds") else None
    return Token(message.id, finish, message.cached, odds, message.echo) if message.HasField("id") else None


def _write_values(pairs: Iterable[tuple[int, float]]) -> list[wire.TokenValue]:
    return [wire.TokenValue(token=token, value=value) for token, value in pairs]


def _read_values(messages: Iterable[wire.TokenValue]) -> tuple[tuple[int, float], ...]:
    return tuple((message.token, message.value) for message in messages)


def write_hop(hop: Hop) -> wire.Hop:
    step = wire.Step(
        id=hop.step.id,
        segments=[wire.Segment(**vars(segment)) for segment in hop.step.segments],
        tensors={name: wire.Tensor(**vars(tensor)) for name, tensor in hop.step.tensors.items()},
        state_ops=[wire.StateOp(**vars(op)) for op in hop.step.state_ops],
    )
    return wire.Hop(plan_id=hop.plan_id, stage=hop.stage, step=step, error=hop.error, stage_s=hop.stage_s)


def read_hop(message: wire.Hop) -> Hop:
    step = message.step
    if not {op.action for op in step.state_ops} <= set(StateAction):
        raise Failure(Kind.INVALID, "A step asks for a state operation that does not exist.")
    segments = (
        Segment(
            s.sequence, s.start, tuple(s.tokens), tuple(s.pages), s.outputs, s.adapter, s.slot, s.passing, s.stretched
        )
        for s in step.segments
    )
    tensors = {name: Tensor(t.dtype, tuple(t.shape), t.data) for name, t in step.tensors.items()}
    state_ops = (StateOp(StateAction(op.action), op.slot, op.snapshot) for op in step.state_ops)
    whole = Step(step.id, tuple(segments), tensors, tuple(state_ops))
    return Hop(message.plan_id, message.stage, whole, message.error, tuple(message.stage_s))
