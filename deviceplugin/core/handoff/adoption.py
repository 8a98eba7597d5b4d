"""What is learnt of the owners away from the gate: from their cgroups, and from kubelet."""

from collections.abc import Collection, Iterable, Mapping

from msgspec.structs import replace

from deviceplugin.core import names
from deviceplugin.core.devices.inventory import Inventory
from deviceplugin.core.handoff import holders, ownership
from deviceplugin.core.handoff.ownership import OwnerFacts
from deviceplugin.core.pods.owners import OpenGrant, Owner
from deviceplugin.core.pods.scans import Assignment, PodScan, Presence
from deviceplugin.core.selection.resources import Api, Resource
from deviceplugin.core.state.usage import Usage


def devices_of(assignment: Assignment, inventory: Inventory, ours: Collection[str]) -> set[str]:
    """The devices behind any plugin's IDs. KubeVirt's own plugin uses group numbers."""
    found = set(assignment.ids & inventory.devices.keys())
    if assignment.resource in ours:  # under a strange resource, "7" could be anything
        found.update(aliases(assignment.ids, inventory))
    return found or inventory.behind(assignment.nodes)


def aliases(ids: Iterable[str], inventory: Inventory) -> dict[str, str]:
    """For each member of the groups whose numbers are among these IDs, that ID."""
    return {i: their for their in ids for i in inventory.behind([f"/dev/vfio/{their}"])}


def observe(owners: Iterable[Owner], seen: PodScan) -> tuple[Owner, ...]:
    """Note who has been seen with a process, and where, so that the next look is one read."""

    def observed(owner: Owner) -> Owner:
        cgroup, admission = seen.cgroups.get(owner.pod), owner.admission
        if not (cgroup and admission and cgroup.presence is Presence.POPULATED):
            return owner
        if (admission.cgroup, admission.ran) == (cgroup.path, admission.was_empty):
            return owner
        return replace(
            owner, admission=replace(admission, cgroup=cgroup.path, ran=admission.was_empty)
        )

    return tuple(map(observed, owners))


def restored(owner: Owner, uptime: float) -> Owner:
    """A stored owner may have passed again since, when the disk was too full to say so."""
    if not (owner.admission and owner.admission.was_empty):
        return owner
    return replace(owner, admission=replace(owner.admission, uptime=uptime, ran=False))


def adopt(
    ungated: Iterable[Assignment],
    records: OwnerFacts,
    host: Inventory,
    ours: Mapping[str, Resource],
) -> tuple[Owner, ...]:
    """Make owners of the pods that never met the gate, such as those of an earlier plugin.

    A group that has an owner keeps it: the pod in the checkpoint may be the one that waits.
    """
    owners, seen = records.owners, records.seen
    served = {name: r.grant_settings for name, r in ours.items() if r.api is not Api.DRA}
    settled = {
        (owner.pod, name, device_id)
        for owner in owners
        for device_id, name in owner.given.items()
        if not owner.presumed and (name in owner.settings or name not in served)
    }
    ungated = (a for a in ungated if any((a.pod, a.resource, i) not in settled for i in a.ids))
    # Pod by pod, so that two pods with crossed functions never end up with one group each.
    for assignment in sorted(ungated, key=lambda assignment: assignment.pod):
        pod, name = assignment.pod, assignment.resource
        their_ids = aliases(assignment.ids, host) if name in ours else {}
        for device_id in sorted(devices_of(assignment, host, ours)):
            found = ownership.applicant(pod, {device_id: name}, host, seen, served)
            if (
                name in ours
                and device_id not in assignment.ids
                and names.USB_PORT.fullmatch(device_id)
            ):
                their_ids[device_id] = min(assignment.ids)  # KubeVirt's have a random part
            if device_id in their_ids:
                found = replace(found, aliases={device_id: their_ids[device_id]})
            owners = _adopt_one(found, device_id, replace(records, owners=owners), host)
    return owners


def _adopt_one(
    found: Owner, device_id: str, records: OwnerFacts, host: Inventory
) -> tuple[Owner, ...]:
    owners = records.owners
    known = next((o for o in owners if o.pod == found.pod and device_id in o.given), None)
    if known:  # A record of release 0.1.0 lacks the settings and aliases.
        settings, ids = {**found.settings, **known.settings}, {**found.aliases, **known.aliases}
        confirmed = replace(known, settings=settings, aliases=ids, presumed=False)
        owners = tuple(confirmed if owner is known else owner for owner in owners)
        # Now that kubelet has named it, the other candidates are cleared.
        return tuple(
            o for o in owners if not (known.presumed and o.presumed and device_id in o.given)
        )

    rivals = Usage(
        tuple(o for o in owners if o.pod != found.pod and ownership.is_holder(o, records.gone))
    )
    presence = records.seen.cgroups[found.pod].presence
    if presence is Presence.MISSING or holders.of(device_id, rivals, host).owners:
        return owners
    assert found.admission
    # We did not see it start, so it may be without a sandbox process.
    found = replace(found, admission=replace(found.admission, was_empty=True), adopted=True)
    if not any(device.is_storage for device in filter(None, map(host.devices.get, found.members))):
        return ownership.admit(found, owners, records.gone)
    # A drive's last owner says whose data it holds, and a pod that waits for that does not have it.
    return owners if found.pod in records.waiting else ownership.admit(found, owners, ())


def pinned_down(
    owners: Iterable[Owner], gone: Collection[str], host: Inventory
) -> tuple[Owner, ...]:
    """An owner of 0.2.0 or earlier has only addresses. This notes which devices they mean.

    After a reboot an address may be another drive's, and then it means none that is here.
    """

    def pinned(owner: Owner) -> Owner:
        if owner.admission:
            is_certain = owner.admission.boot_id == host.boot_id
        else:  # 0.1.0 did not note the boot
            is_certain = owner.pod not in gone or len(host.storage) == 1
        found = ownership.instances(owner.members, host)
        return replace(owner, instances=found if is_certain else dict.fromkeys(found, "unknown"))

    return tuple(owner if owner.instances else pinned(owner) for owner in owners)


def forget(owners: Iterable[Owner], gone: Collection[str], host: Inventory) -> tuple[Owner, ...]:
    """A record stays until the next pod replaces it, but for vanished devices none will come."""
    return tuple(
        o
        for o in owners
        if ownership.is_holder(o, gone) or not host.devices.keys().isdisjoint(o.members)
    )


def still_waiting(gated: Iterable[Assignment], records: OwnerFacts) -> tuple[str, ...]:
    """Stored, since after a restart these pods would look like ones that are running."""
    alive = {pod for pod, c in records.seen.cgroups.items() if c.presence is not Presence.MISSING}
    pods = {each.pod for each in gated} & alive - {owner.pod for owner in records.owners}
    pods.update(records.waiting)
    if records.seen.checkpoint is not None:
        pods &= {each.pod for each in records.seen.checkpoint}
    return tuple(sorted(pods))


def still_open(grants: Mapping[str, OpenGrant], records: OwnerFacts) -> dict[str, OpenGrant]:
    """Those whose pods are there, and have yet to pass. Without the checkpoint, that is all."""
    if (checkpoint := records.seen.checkpoint) is None or not grants:
        return dict(grants)
    missing = {pod for pod, c in records.seen.cgroups.items() if c.presence is Presence.MISSING}
    awaited = {
        (each.resource, i)
        for each in checkpoint
        if each.pod not in missing and not each.ids.isdisjoint(grants)
        for i in each.ids - ownership.owned_by(each.pod, records).keys()
    }
    return {i: grant for i, grant in grants.items() if (grant.resource, i) in awaited}
