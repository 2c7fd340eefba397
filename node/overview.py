"""The answer to /cluster."""

from collections.abc import Mapping
from typing import Any

from api.errors import Failure
from node.cluster.survey import Survey
from node.cluster.values import Deployment, Node, Speed, State
from node.transport.directory import NetworkDirectory


def overview(directory: NetworkDirectory, survey: Survey, waiting: Mapping[str, Failure | None]) -> dict[str, Any]:
    """`waiting` has the models that are wanted and may have no plan, with the reason where one was refused or lost."""
    models: dict[str, dict[str, Any]] = {}
    for deployment in [*survey.running(), *survey.deployments()]:  # a plan that runs hides one that failed
        models.setdefault(deployment.blueprint.model.name, _model(deployment, survey))
    for name, refusal in waiting.items():
        if refusal and models.get(name, {}).get("state") is State.FAILED:
            models[name]["reason"] = refusal.message  # which is newer than the plan's own failure
        state, reason = (State.FAILED, refusal.message) if refusal else (State.LOADING, "getting its files and a plan")
        models.setdefault(
            name, {"id": name, "state": state, "context": 0, "reason": reason, "requests": 0, "stages": []}
        )
    return {
        "nodes": [_node(node, survey) | {"addresses": directory.routes(node.id)} for node in directory.nodes()],
        "models": list(models.values()),
        "downloads": [
            {"id": node.id, "name": node.name, **vars(transfer), "left_s": transfer.left_s}
            for node, status in survey.statuses.items()
            for transfer in status.transfers
        ],
        "nearby": [
            {"name": other.name, "address": str(other.address), "reason": other.reason}
            for other in directory.outsiders()
        ],
    }


def _node(node: Node, survey: Survey) -> dict[str, Any]:
    status = survey.statuses.get(node)
    speed, leases, ceilings = (status.speed, status.leases, status.ceilings) if status else (Speed(), (), {})
    pools = [
        {
            "id": pool.id,
            "backend": pool.backend,
            "label": pool.label,
            "memory_bytes": ceilings.get(pool.id, pool.memory_bytes),
            "leased_bytes": sum(lease.memory_bytes for lease in leases if lease.pool == pool.id),
            "memory_bytes_per_s": speed.bytes_per_s.get(pool.id),
        }
        for pool in node.pools
    ]
    return {
        "id": node.id,
        "name": node.name,
        "backend": node.pools[0].backend,
        "memory_bytes": node.memory_bytes,
        "memory_bytes_per_s": pools[0]["memory_bytes_per_s"],
        "pools": pools,
        "links": {node_id: vars(link) for node_id, link in speed.links.items()},
    }


def _model(deployment: Deployment, survey: Survey) -> dict[str, Any]:
    blueprint, plan, tally = deployment.blueprint, deployment.blueprint.plan, deployment.tally
    loaded_layers = {
        (node.id, lease.pool): lease.loaded_layers
        for node, status in survey.statuses.items()
        for lease in status.leases
        if lease.plan_id == plan.id
    }
    return {
        "id": deployment.blueprint.model.name,
        "state": deployment.state,
        "context": plan.context,
        "reason": deployment.failure.message if deployment.failure else plan.reason,
        "requests": deployment.requests,
        "adapters": [adapter.name for adapter in deployment.blueprint.model.adapters],
        "plan": plan.id,
        "spread": blueprint.wishes.spread,
        "dtype": blueprint.dtype,
        "draft": blueprint.draft.name if blueprint.draft else "auto" if blueprint.wishes.speculate else "off",
        "decode": {key: value for key, value in vars(tally).items() if key != "stage_s"},
        "stages": [
            {
                "id": s.node_id,
                "name": s.node_name,
                "pool": s.pool,
                "layers": [s.layers.start, s.layers.stop],
                "loaded_layers": loaded_layers.get(s.key, 0),
                "memory_bytes": s.memory_bytes,
                "decode_s": seconds,
            }
            for s, seconds in zip(plan.stages, tally.stage_s, strict=True)
        ],
    }
