"""The hand-off rule, for both APIs: a group is free only when every holder is seen to be gone.

Kubelet calls a device free once its pod has left the API, while the pod's processes may live on.
So the gate (PreStartContainer, or DRA's Prepare) asks the host, which knows two kinds of holder:

1. The owner: the last pod through the gate, while its cgroup has a process, whether or not it has
   opened the group. Under DRA its claim holds on for it, while the claim is prepared or is reserved
   for something that is not a pod.
2. Any process that has the group open, in a pod or not.

What was not seen to be gone is there: these functions take the pods that are `gone`, never those
that are alive. A pod never waits for itself, and takes all of its groups at once or none.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence

from msgspec.structs import replace

from deviceplugin.core import reasons
from deviceplugin.core.devices import Inventory
from deviceplugin.core.reasons import Reason
from deviceplugin.core.usage import Assignment, Claim, Evidence, Owner, Process, Processes


def holds(owner: Owner, gone: Collection[str]) -> bool:
    return owner.pod not in gone or _claim_holds(owner.claim)


def _claim_holds(claim: Claim | None) -> bool:
    return claim is not None and (claim.prepared or bool(claim.consumers))


def scope(device_id: str, inventory: Inventory) -> set[str]:
    """Whoever reaches one of these has the device."""
    members = set(inventory.member_ids(device_id))
    device = inventory.devices.get(device_id)
    if device and device.parent and not device.mdev:
        members.add(device.parent)  # whoever has a PF controls the VFs made on it since
    return members


def owners_of(device_id: str, owners: Iterable[Owner], inventory: Inventory) -> list[Owner]:
    around = scope(device_id, inventory)
    return [owner for owner in owners if not around.isdisjoint(owner.reach)]


def applicant(
    pod: str, given: Mapping[str, str], inventory: Inventory, claim: Claim | None = None
) -> Owner:
    """The owner that this pod will be once it is through the gate."""
    reach = {member for device_id in given for member in inventory.member_ids(device_id)}
    return Owner(pod, given, tuple(sorted(reach)), claim=claim)


def owner_in_the_way(
    asker: Owner, owners: Sequence[Owner], gone: Collection[str], inventory: Inventory
) -> Reason | None:
    """Rule 1."""
    for device_id in asker.given:
        for owner in owners_of(device_id, owners, inventory):
            if owner.pod != asker.pod and owner.pod not in gone:
                return reasons.owned(device_id, owner)
            same_claim = owner.claim and asker.claim and owner.claim.uid == asker.claim.uid
            if owner.pod != asker.pod and _claim_holds(owner.claim) and not same_claim:
                return reasons.owned(device_id, owner)
    return None


def process_in_the_way(
    pod: str | None, device_ids: Iterable[str], processes: Processes
) -> Reason | None:
    """Rule 2. Where the asking pod is not known, no process can be taken for its own."""
    for device_id in device_ids:
        if others := [p for p in processes.get(device_id, ()) if pod is None or p.pod != pod]:
            return reasons.held(device_id, others)
    return None


def holders_among(
    openers: Sequence[Process], suspects: Sequence[Process], enabled: bool
) -> tuple[Process, ...]:
    """One group's holders. A suspect has a nameless device descriptor, or cannot be read.

    `enable` can be stale and a suspect can be innocent, so neither counts without the other.
    """
    if openers or not enabled:
        return tuple(openers)
    return tuple(sorted(suspects, key=lambda process: process.evidence is Evidence.UNREADABLE))


def outside_pods(processes: Iterable[Process], has_owner: bool) -> list[Process]:
    """The holders that make a group Unhealthy. An owner is explanation enough for `enable`."""
    outside = (process for process in processes if process.pod is None)
    return [p for p in outside if not (has_owner and p.evidence is Evidence.UNREADABLE)]


def admit(asker: Owner, owners: Sequence[Owner], gone: Collection[str]) -> tuple[Owner, ...]:
    """The records once `asker` has passed."""
    kept = []
    for owner in owners:
        same_claim = (owner.claim and owner.claim.uid) == (asker.claim and asker.claim.uid)
        if owner.pod == asker.pod and same_claim:
            asker = replace(
                asker,
                given={**owner.given, **asker.given},
                reach=tuple(sorted({*owner.reach, *asker.reach})),
                name=asker.name or owner.name,
            )
            continue
        if same_claim:
            owner = replace(owner, claim=None)  # the claim has moved on; the pod may not have
        if owner.pod == asker.pod or holds(owner, gone) or set(owner.reach).isdisjoint(asker.reach):
            kept.append(owner)
    return (*kept, asker)


def devices_of(assignment: Assignment, inventory: Inventory, ours: Collection[str]) -> set[str]:
    """The devices behind any plugin's IDs. KubeVirt's own plugin uses group numbers."""
    if found := assignment.ids & inventory.devices.keys():
        return set(found)
    numbers = {node.removeprefix("/dev/vfio/") for node in assignment.nodes}
    if assignment.resource in ours:
        numbers |= assignment.ids  # under a strange resource, "7" could be anything
    groups = (inventory.groups.get(int(n)) for n in numbers if n.isdecimal() and len(n) < 10)
    return {member for group in groups if group for member in group.members}


def adopt(
    ungated: Iterable[Assignment],
    owners: Sequence[Owner],
    gone: Collection[str],
    inventory: Inventory,
    ours: Collection[str],
) -> tuple[Owner, ...]:
    """Make owners of live pods that never met the gate, such as those of an earlier plugin.

    A group that has an owner keeps it: the pod in the checkpoint may be the one that waits.
    """
    recorded = {(owner.pod, device_id) for owner in owners for device_id in owner.given}
    # Pod by pod, so that two pods with crossed functions never end up with one group each.
    for assignment in sorted(ungated, key=lambda assignment: assignment.pod):
        if (pod := assignment.pod) in gone:
            continue
        for device_id in sorted(devices_of(assignment, inventory, ours)):
            if (pod, device_id) in recorded:
                continue
            asker = applicant(pod, {device_id: assignment.resource}, inventory)
            if not owner_in_the_way(asker, owners, gone, inventory):
                owners = admit(asker, owners, gone)
                recorded.add((pod, device_id))
    return tuple(owners)


def forget(owners: Iterable[Owner], gone: Collection[str], host: Inventory) -> tuple[Owner, ...]:
    """A record stays until the next pod replaces it, but for vanished devices none will come."""
    return tuple(o for o in owners if holds(o, gone) or not host.devices.keys().isdisjoint(o.reach))
