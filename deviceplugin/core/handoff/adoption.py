"""Keeps the ledger's owners true away from the gate, going by their cgroups and by kubelet.

Most pods become owners at the gate. Some never meet it: the pods of the plugin that we have
replaced, and those that start while we are not registered. `adopt` makes owners of those, so that
the next pod waits for them too.
"""

from collections.abc import Collection, Iterable, Mapping

from msgspec.structs import replace

from deviceplugin.core.devices.inventory import Inventory
from deviceplugin.core.handoff import ownership
from deviceplugin.core.handoff.holders import KnownHolders
from deviceplugin.core.handoff.ownership import OwnerFacts
from deviceplugin.core.offers import kinds
from deviceplugin.core.pods.owners import OpenGrant, Owner
from deviceplugin.core.pods.scans import Assignment, PodScan, Presence
from deviceplugin.core.selection.resources import Api, Resource


def devices_of(assignment: Assignment, inventory: Inventory, ours: Collection[str]) -> set[str]:
    """Our IDs for the devices of an assignment, whichever plugin has made it.

    Under the resources in `ours`, an ID may also be the number of an IOMMU group, as KubeVirt's own
    plugin has them. Under any other resource, "7" could be anything.
    """
    found = set(assignment.ids & inventory.devices.keys())
    if assignment.resource in ours:
        found.update(aliases(assignment.ids, inventory))
    return found or inventory.members_opened_by(assignment.nodes)


def aliases(their_ids: Iterable[str], inventory: Inventory) -> dict[str, str]:
    """The members of each IOMMU group whose number is among these IDs, each with that ID."""
    return {
        member: their_id
        for their_id in their_ids
        for member in inventory.members_opened_by([f"/dev/vfio/{their_id}"])
    }


def observe(owners: Iterable[Owner], seen: PodScan) -> tuple[Owner, ...]:
    """Notes which owners have a process, and in which cgroup, so that the next look is one read."""

    def observed(owner: Owner) -> Owner:
        cgroup, admission = seen.cgroups.get(owner.pod), owner.admission
        if not (cgroup and admission and cgroup.presence is Presence.POPULATED):
            return owner
        has_run = admission.was_empty  # only a pod that passed with no process needs `ran`
        if admission.cgroup == cgroup.path and admission.ran == has_run:
            return owner
        return replace(owner, admission=replace(admission, cgroup=cgroup.path, ran=has_run))

    return tuple(map(observed, owners))


def restored(owner: Owner, uptime: float) -> Owner:
    """An owner as read from disk, treated as if it had passed the gate just now.

    It may indeed have passed again since it was stored, at a time when the disk was full.
    """
    if not (owner.admission and owner.admission.was_empty):
        return owner
    return replace(owner, admission=replace(owner.admission, uptime=uptime, ran=False))


def adopt(
    ungated: Iterable[Assignment], known: OwnerFacts, host: Inventory, ours: Mapping[str, Resource]
) -> tuple[Owner, ...]:
    """The owners, with the pods that have devices and never met the gate.

    A unit that has an owner keeps it, since the pod in the checkpoint may be the one that waits.
    """
    served = {name: r.grant_settings for name, r in ours.items() if r.api is not Api.DRA}
    owners = known.owners
    # Pod by pod, so that two pods with crossed functions never end up with one group each.
    for assignment in sorted(_not_on_record(ungated, owners, served), key=lambda each: each.pod):
        pod, resource = assignment.pod, assignment.resource
        for device_id in sorted(devices_of(assignment, host, ours)):
            found = ownership.applicant(pod, {device_id: resource}, host, known.seen, served)
            if resource in ours and (alias := _alias(device_id, assignment, host)):
                found = replace(found, aliases={device_id: alias})
            owners = _adopt_one(found, device_id, replace(known, owners=owners), host)
    return owners


def _not_on_record(
    assignments: Iterable[Assignment], owners: Iterable[Owner], served: Collection[str]
) -> list[Assignment]:
    """The assignments of which some device has no complete entry in the ledger."""
    complete = {
        (owner.pod, resource, device_id)
        for owner in owners
        for device_id, resource in owner.given.items()
        if not owner.presumed and (resource in owner.settings or resource not in served)
    }
    return [a for a in assignments if any((a.pod, a.resource, i) not in complete for i in a.ids)]


def _alias(device_id: str, assignment: Assignment, host: Inventory) -> str | None:
    """The ID by which kubelet knows the device, if an earlier plugin has given it another one."""
    if device_id not in assignment.ids and kinds.of_id(device_id).HAS_RANDOM_ALIASES:
        return min(assignment.ids)  # nothing tells which of them it is, and any will do
    return aliases(assignment.ids, host).get(device_id)


def _adopt_one(
    found: Owner, device_id: str, known: OwnerFacts, host: Inventory
) -> tuple[Owner, ...]:
    """The owners once `found` has been made the owner of one device, if it may be."""
    owners = known.owners
    for owner in owners:
        if owner.pod == found.pod and device_id in owner.given:
            return _confirmed(owner, found, device_id, owners)

    if known.seen.cgroups[found.pod].presence is Presence.MISSING:
        return owners
    others = (o for o in owners if o.pod != found.pod and ownership.is_holder(o, known.gone))
    if KnownHolders(tuple(others)).of(device_id, host).owners:
        return owners
    assert found.admission
    # We did not see the pod start, so it may be without a sandbox process.
    found = replace(found, admission=replace(found.admission, was_empty=True), adopted=True)
    if not any(device.is_storage for device in host.present(found.members)):
        return ownership.admit(found, owners, known.gone)
    # A drive's last owner says whose data it holds, so that one stays even if it is gone. And a
    # pod that waits at the gate for the drive does not have it.
    return owners if found.pod in known.waiting else ownership.admit(found, owners, gone=())


def _confirmed(
    stored: Owner, found: Owner, device_id: str, owners: Iterable[Owner]
) -> tuple[Owner, ...]:
    """The owners once kubelet has named the pod of `stored` as the one that has the device."""
    # An entry of release 0.1.0 lacks the settings and the aliases.
    completed = replace(
        stored,
        settings={**found.settings, **stored.settings},
        aliases={**found.aliases, **stored.aliases},
        presumed=False,
    )

    def is_ruled_out(owner: Owner) -> bool:
        return stored.presumed and owner.presumed and device_id in owner.given

    updated = (completed if owner is stored else owner for owner in owners)
    return tuple(owner for owner in updated if not is_ruled_out(owner))


def with_instances_of_older_owners(
    owners: Iterable[Owner], gone: Collection[str], host: Inventory
) -> tuple[Owner, ...]:
    """Adds `instances` to the owners that 0.2.0 or earlier has stored with addresses alone.

    After a reboot an address may be another drive's. It then stands for no device that is here.
    """

    def completed(owner: Owner) -> Owner:
        if owner.admission:
            is_certain = owner.admission.boot_id == host.boot_id
        else:  # 0.1.0 did not note the boot
            is_certain = owner.pod not in gone or len(host.storage) == 1
        found = ownership.instances(owner.members, host)
        return replace(owner, instances=found if is_certain else dict.fromkeys(found, "unknown"))

    return tuple(owner if owner.instances else completed(owner) for owner in owners)


def forget(owners: Iterable[Owner], gone: Collection[str], host: Inventory) -> tuple[Owner, ...]:
    """The owners, less those whose pod and devices are all gone: no next pod will replace them."""
    return tuple(
        owner
        for owner in owners
        if ownership.is_holder(owner, gone) or not host.devices.keys().isdisjoint(owner.members)
    )


def still_waiting(gated: Iterable[Assignment], known: OwnerFacts) -> tuple[str, ...]:
    """The pods that have a grant of ours, and have yet to pass the gate.

    The ledger stores them, since after our restart they would look like pods that are running.
    `gated` has the assignments that this process has allocated, and for which kubelet is sure to
    call the gate. A pod stays listed until the gate lets it pass, or the checkpoint drops it.
    """
    cgroups, checkpoint = known.seen.cgroups, known.seen.checkpoint
    existing = {pod for pod, cgroup in cgroups.items() if cgroup.presence is not Presence.MISSING}
    pods = {each.pod for each in gated} & existing
    pods -= {owner.pod for owner in known.owners}
    pods.update(known.waiting)
    if checkpoint is not None:
        pods &= {each.pod for each in checkpoint}
    return tuple(sorted(pods))


def still_open(grants: Mapping[str, OpenGrant], known: OwnerFacts) -> dict[str, OpenGrant]:
    """The grants whose pods still exist and have yet to pass. With no checkpoint, all of them."""
    cgroups, checkpoint = known.seen.cgroups, known.seen.checkpoint
    if checkpoint is None or not grants:
        return dict(grants)
    missing = {pod for pod, cgroup in cgroups.items() if cgroup.presence is Presence.MISSING}
    awaited = {
        (each.resource, device_id)
        for each in checkpoint
        if each.pod not in missing and not each.ids.isdisjoint(grants)
        for device_id in each.ids - known.owned_by(each.pod).keys()
    }
    return {i: grant for i, grant in grants.items() if (grant.resource, i) in awaited}
