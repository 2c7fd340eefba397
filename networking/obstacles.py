"""Why a node is not a member, and why an address is not the one in use, in words."""

from dataclasses import dataclass

from networking.addresses import Address
from networking.membership import NO_ANSWER, NOT_PAIRED, Membership
from networking.version import WIRE_VERSION, mismatch


@dataclass(frozen=True)
class Outsider:
    """A node that was seen, heard or named, and is not a member."""

    name: str
    address: Address
    reason: str


def outsiders(membership: Membership) -> list[Outsider]:
    found: dict[Address, Outsider] = {}
    callers = membership.unanswered_callers()
    for caller in callers.values():
        address = caller.addresses[0]
        reason = f"it reaches this node, which cannot reach it; let TCP port {address.port} in through its firewall"
        found[address] = Outsider(caller.name, address, reason)
    for seen in membership.sightings():
        problems = [membership.problems[address] for address in seen.addresses if address in membership.problems]
        if seen.wire_version != str(WIRE_VERSION):
            reason = mismatch(seen.wire_version)
        elif seen.cluster_id != membership.key.public_id:
            reason = NOT_PAIRED
        else:
            reason = min(problems, key=NO_ANSWER.__eq__, default="")
        if reason and seen.id not in membership.members and seen.id not in callers:
            found[seen.addresses[0]] = Outsider(seen.name, seen.addresses[0], reason)
    for address in membership.named:
        if address in membership.problems:
            found.setdefault(address, Outsider(str(address), address, membership.problems[address]))
    return list(found.values())


def absentees(membership: Membership) -> list[Outsider]:
    """Former members. Mostly they are just switched off."""
    return [
        Outsider(other.name, other.addresses[0], membership.problems.get(other.addresses[0], NO_ANSWER))
        for node_id, other in membership.known.items()
        if node_id not in membership.members and other.addresses
    ]


def routes(membership: Membership, node_id: str) -> dict[str, str]:
    """What has come of each of a member's addresses."""

    def state(address: Address) -> str:
        if address == membership.members[node_id].address:
            return "in use"
        if answer := membership.answers.get(address):
            return "spare" if answer.hello.id == node_id else f"it leads to {answer.hello.name}"
        return membership.problems.get(address, "no answer yet")

    if node_id not in membership.members:
        return {}
    seen = [address for sighting in membership.sightings() if sighting.id == node_id for address in sighting.addresses]
    return {str(address): state(address) for address in [*membership.known[node_id].addresses, *seen]}
