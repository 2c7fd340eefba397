"""Why no plan could be made, when it is more than the planner's numbers say."""

from collections.abc import Mapping, Sequence

from api.errors import Failure, Kind
from node.cluster.decision import Demand
from node.cluster.survey import Survey, within_reach
from node.cluster.values import Holding, Node
from partitioning.plan import label


def explained(
    refusal: Failure, demand: Demand, survey: Survey, holdings: Mapping[Node, Holding], lost: Sequence[str]
) -> Failure:
    """`lost` names the nodes of the model's last plan that are gone."""
    name, kind, message = demand.model.name, refusal.kind, refusal.message
    if refusal.kind is not Kind.DOES_NOT_FIT:
        return refusal
    if resting := [f"On {node.name}: {holding.note}" for node, holding in holdings.items() if holding.resting]:
        return Failure(Kind.WORKER_LOST, f"{name} stopped. {' '.join(resting)}")
    reach = {node: within_reach(holding, holdings.values(), demand.may_fetch) for node, holding in holdings.items()}
    count, remedy = len(demand.model.digests), ""
    if None not in reach.values() and len({part for parts in reach.values() for part in parts or ()}) < count:
        kind, message = Kind.NOT_FOUND, f"{name} cannot run: no node has all of the layers that it would need."
        remedy = " Copy the files to a node, or run `node pull` on one whose --sources has `hub`."
    able = {device.id for device in survey.devices(holdings, demand.may_fetch)}
    for node, holding in holdings.items():
        if holding.note and (parts := reach[node]) is not None and len(parts) < count:
            message += f" On {node.name}: {holding.note}"
            remedy = remedy or " A node fetches what it lacks if its --sources allows that, and it is not --offline."
        elif node.id not in able:
            message += f" {node.name} {survey.why_not(node, holding)}."
    if remedy and not demand.may_fetch and any(h.from_hub or h.from_peers for h in holdings.values()):
        remedy = " A request from the node's owner, or with its API key, fetches what can be had."
    if failed := any(holding.failed for holding in holdings.values()):
        remedy = ""  # it is in the note
    if short := [label(node.name, pool) for node, status in survey.statuses.items() for pool in status.ceilings]:
        remedy += f" {' and '.join(short)} ran out of memory, and offers less for now. Close other programs there."
    if lost:
        return Failure(Kind.UNAVAILABLE, f"{' and '.join(lost)} left the cluster, and now {message}{remedy}")
    return Failure(Kind.UNAVAILABLE if failed or short or not survey.is_mesh else kind, message + remedy, refusal.param)
