"""What to do about a request for a model, given a survey. No I/O: placement.py carries it out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache

from api.errors import Failure, Kind
from inference.pools import agreed_dtype
from node.cluster.survey import Survey
from node.cluster.values import Blueprint, Deployment, Holding, Model, Node, State, Wishes
from partitioning.plan import Device, ModelCosts, Plan
from partitioning.planner import choose_context, is_clearly_faster, make_plan, token_s, wanted_context
from partitioning.refusal import explain_refusal

# An idle model gives up its GPU rather than leave a new one to run this many times slower in what memory is left.
_WORTH_EVICTING = 3
_WORTH_FETCHING = 3  # likewise, a GPU gets the layers that a CPU already has
_USUAL_CONTEXT = 8192


@dataclass(frozen=True)
class Demand:
    model: Model
    costs: ModelCosts
    lighter: Mapping[str, ModelCosts]  # the same model at lower precisions, by name
    draft: "Demand | None" = None
    may_fetch: bool = True  # not for someone who may start no download, nor while a lost node may yet return

    def costs_with_adapters(self) -> ModelCosts:
        def added(costs: ModelCosts) -> ModelCosts:
            layers = tuple(replace(layer, weight_bytes=layer.weight_bytes + more_bytes) for layer in costs.layers)
            return replace(
                costs, layers=layers, driver_bytes=costs.driver_bytes + sum(a.driver_bytes for a in adapters)
            )

        adapters, elsewhere = self.model.adapters, self.costs.elsewhere
        more_bytes = sum(adapter.layer_bytes for adapter in adapters)
        return replace(added(self.costs), elsewhere=elsewhere and cache(lambda backend: added(elsewhere(backend))))


@dataclass(frozen=True)
class Adopt:
    blueprint: Blueprint
    final: bool  # False if a better plan waits for this one to be idle


@dataclass(frozen=True)
class Deploy:
    blueprint: Blueprint
    retire: Sequence[Deployment]


def decide(
    plan_id: str, demand: Demand, wishes: Wishes, survey: Survey, holdings: Mapping[Node, Holding], evict: bool = True
) -> Adopt | Deploy:
    """Raises BUSY where waiting will help."""
    model, costs = demand.model, demand.costs_with_adapters()
    able, holders = survey.devices(holdings, demand.may_fetch), survey.devices(holdings, fetching=False)
    current = [deployment for deployment in survey.running() if deployment.blueprint.model.key == model.key]
    for deployment in current:
        old = deployment.blueprint
        if wishes.context is None or old.plan.context >= wanted_context(costs, wishes.context):
            wishes = replace(old.wishes, context=old.wishes.context or wishes.context).spread_as(wishes)
            if not old.model.lacks(model):
                # A working model is not taken down for a download, unless its owner has said where it is to run.
                is_told = wishes.spread or wishes.switches > old.wishes.switches
                devices = survey.free_memory(able if is_told else holders, [deployment])
                return _adopt_or_improve(plan_id, deployment, demand, wishes, survey, devices)

    context = choose_context(able, costs, wishes.context)
    if context is None:
        numbers = explain_refusal(able, costs, wishes.context, demand.lighter)
        raise Failure(Kind.DOES_NOT_FIT, f"{model.name} does not fit. {numbers}", "model")

    # A plan that has just failed may still hold its leases. They are as good as free, and it is retired first.
    current += [d for d in survey.deployments() if d.state is State.FAILED and d.blueprint.model.key == model.key]

    def plan_without(leaving: Sequence[Deployment]) -> Plan | None:
        plan = make_plan(plan_id, survey.free_memory(able, leaving), costs, context, spread=wishes.spread)
        if plan and holders != able:
            no_download = make_plan(plan_id, survey.free_memory(holders, leaving), costs, context, spread=wishes.spread)
            if no_download and token_s(no_download, able, costs) <= _WORTH_FETCHING * token_s(plan, able, costs):
                # It wins a tie.
                return (max if wishes.spread else min)(
                    no_download, plan, key=lambda choice: len(choice.one_stage_a_node)
                )
        return plan

    idle = [d for d in reversed(survey.running()) if evict and d.idle and d not in current]  # least recently used first
    alone = plan_without([*current, *idle]) if idle else None
    for count in range(len(idle) + 1):
        leaving = [*current, *idle[:count]]
        if plan := plan_without(leaving):
            if alone and token_s(plan, able, costs) > _WORTH_EVICTING * token_s(alone, able, costs):
                continue
            for deployment in reversed(idle[:count]):  # spare those whose memory turned out not to be needed
                others = [other for other in leaving if other is not deployment]
                if _has_room(plan, survey.free_memory(able, others)):
                    leaving = others
            if wishes.context is None and not wishes.spread:
                plan = _with_hint(plan, survey.free_memory(able, leaving), costs)
            for node in (node for node in holdings if all(device.id != node.id for device in able)):
                plan = replace(
                    plan, reason=f"{plan.reason}; without {node.name}, which {survey.why_not(node, holdings[node])}"
                )
            return Deploy(_blueprint(demand, plan, wishes, survey), leaving)
    busy = ", ".join(d.blueprint.model.name for d in survey.running() if not d.idle) or "another model"
    raise Failure(Kind.BUSY, f"{model.name} needs memory that {busy} is using. Try again when that is idle.")


def _adopt_or_improve(
    plan_id: str, deployment: Deployment, demand: Demand, wishes: Wishes, survey: Survey, devices: Sequence[Device]
) -> Adopt | Deploy:
    """Nodes that joined since may restore a shortened context, take their share of a spread, or be much faster."""
    old, costs = deployment.blueprint, demand.costs_with_adapters()
    context = choose_context(devices, costs, wishes.context)
    plan = make_plan(plan_id, devices, costs, context, spread=wishes.spread) if context else None
    if plan is None or plan.context < old.plan.context:
        return Adopt(old, final=True)
    helps = (
        len(plan.one_stage_a_node) > len(old.plan.one_stage_a_node)
        if wishes.spread
        else is_clearly_faster(plan, old.plan, devices, costs)
    )
    if not helps and plan.context == old.plan.context and wishes.switches == old.wishes.switches:
        return Adopt(old, final=True)
    if deployment.idle:
        return Deploy(_blueprint(demand, plan, wishes, survey), [deployment])
    return Adopt(old, final=False)


def with_draft(deploy: Deploy, draft: Demand, survey: Survey, holdings: Mapping[Node, Holding]) -> Deploy:
    """A draft model takes only memory that the plan leaves spare on its driver. It never costs context or a hop."""
    plan, (first, *others) = deploy.blueprint.plan, deploy.blueprint.plan.stages
    holders = survey.free_memory(survey.devices(holdings, draft.may_fetch), deploy.retire)
    driver = next((device for device in holders if device.key == first.key and device.layers is None), None)
    costs = draft.costs.on(driver) if driver else draft.costs
    first = replace(first, memory_bytes=first.memory_bytes + costs.total_bytes(min(plan.context, costs.max_context)))
    if driver is None or driver.memory_bytes < first.memory_bytes:
        reason = f"{plan.reason}; {first.node_name} lacks the {'memory for' if driver else 'files of'} the draft model"
        return replace(deploy, blueprint=replace(deploy.blueprint, plan=replace(plan, reason=reason)))
    plan = replace(plan, stages=(first, *others))
    return replace(deploy, blueprint=replace(deploy.blueprint, plan=plan, draft=draft.model))


def _has_room(plan: Plan, devices: Sequence[Device]) -> bool:
    free = {device.key: device.memory_bytes for device in devices}
    return all(stage.memory_bytes <= free[stage.key] for stage in plan.stages)


def _with_hint(plan: Plan, devices: Sequence[Device], costs: ModelCosts) -> Plan:
    """The context comes before speed, but the owner should know what it costs."""
    if plan.context > _USUAL_CONTEXT and (short := make_plan("", devices, costs, _USUAL_CONTEXT, spread=False)):
        now_s, then_s = token_s(plan, devices, costs), token_s(short, devices, costs)
        if now_s > 1.5 * then_s:
            return replace(
                plan, reason=f"{plan.reason}; --context {_USUAL_CONTEXT} would be {now_s / then_s:.1f}× as fast"
            )
    return plan


def _blueprint(demand: Demand, plan: Plan, wishes: Wishes, survey: Survey) -> Blueprint:
    dtype = agreed_dtype(survey.pools(plan), demand.model.precision)
    return Blueprint(demand.model, _explained(plan, demand.costs, wishes), wishes, dtype=dtype)


def _explained(plan: Plan, costs: ModelCosts, wishes: Wishes) -> Plan:
    if plan.context < (wanted := wanted_context(costs, wishes.context)):
        return replace(plan, reason=f"{plan.reason}; context shortened from {wanted} to fit the cluster's memory")
    if wishes.context and plan.context < wishes.context:
        return replace(plan, reason=f"{plan.reason}; the model's own context is shorter than --context")
    return plan
