"""Ownership."""

from collections.abc import Collection, Iterable, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from deviceplugin.core.devices.inventory import Inventory
from deviceplugin.core.pods.owners import Admission, Claim, Owner
from deviceplugin.core.pods.scans import PodScan, Presence
from deviceplugin.core.reasons import Reason
from deviceplugin.core.selection.resources import GrantSettings

SettingsByResource = Mapping[str, GrantSettings]


CREATION_SECONDS = 300
"""No container takes longer than this from the gate to its first process."""


class OwnerFacts(Struct, frozen=True):
    owners: tuple[Owner, ...] = ()
    gone: frozenset[str] = frozenset()
    seen: PodScan = PodScan()
    waiting: Collection[str] = ()
    """Pods that have a grant of ours, and have yet to pass."""
    unreadable: Reason | None = None
    """Set while the stored owners are unknown."""
    unstored: frozenset[str] = frozenset()
    """Adopted pods that are owners in memory only. They may be new, and would be forgotten."""


def is_gone(owner: Owner, seen: PodScan) -> bool:
    presence, admission = seen.cgroups[owner.pod].presence, owner.admission
    if presence is Presence.POPULATED or presence is Presence.UNREADABLE:
        return False
    if presence is Presence.MISSING or (admission and admission.boot_id != seen.boot_id):
        return True
    if owner.claim:  # Prepare comes before the sandbox, so only Unprepare says that none will come
        return not owner.claim.prepared
    if not (admission and admission.was_empty):
        return True  # it had a sandbox process, as on containerd, and that has ended
    # As on CRI-O: a container may be in the making, or between restarts.
    dropped = seen.checkpoint is not None and all(a.pod != owner.pod for a in seen.checkpoint)
    return dropped and (admission.ran or seen.uptime - admission.uptime >= CREATION_SECONDS)


def gone(owners: Iterable[Owner], seen: PodScan) -> frozenset[str]:
    """Those of the pods seen that are on record, and are gone by each of their records."""
    looked_at = [owner for owner in owners if owner.pod in seen.cgroups]
    return frozenset(
        {o.pod for o in looked_at} - {o.pod for o in looked_at if not is_gone(o, seen)}
    )


def is_holder(owner: Owner, gone: Collection[str]) -> bool:
    claim = owner.claim
    return owner.pod not in gone or (claim is not None and bool(claim.prepared or claim.consumers))


def applicant(
    pod: str, given: Mapping[str, str], host: Inventory, seen: PodScan, ours: SettingsByResource
) -> Owner:
    """The owner that this pod will be once it is through the gate."""
    members = {member for device_id in given for member in host.reach(device_id)}
    cgroup = seen.cgroups[pod]
    empty = cgroup.presence is not Presence.POPULATED
    return Owner(
        pod,
        given,
        tuple(sorted(members)),
        admission=Admission(seen.boot_id, seen.uptime, cgroup.path, empty),
        settings={r: ours[r] for r in given.values() if r in ours},
        instances=instances(members, host),
    )


def instances(device_ids: Iterable[str], host: Inventory) -> dict[str, str]:
    present = filter(None, map(host.devices.get, sorted(device_ids)))
    return {device.id: host.instance(device) for device in present if device.inode}


def admit(asker: Owner, owners: Sequence[Owner], gone: Collection[str]) -> tuple[Owner, ...]:
    """The records once `asker` has passed."""
    kept = []
    for owner in owners:
        is_same_claim = same_claim(owner.claim, asker.claim)
        if owner.pod == asker.pod and is_same_claim and not (owner.presumed or asker.presumed):
            asker = _merged(owner, asker)
            continue
        if is_same_claim:
            owner = replace(owner, claim=None)  # the claim has moved on; the pod may not have
        if (
            owner.pod == asker.pod
            or is_holder(owner, gone)
            or set(owner.members).isdisjoint(asker.members)
        ):
            kept.append(owner)
    return (*kept, asker)


def _merged(earlier: Owner, now: Owner) -> Owner:
    admission = now.admission
    if admission and earlier.admission and earlier.admission.was_empty:
        admission = replace(admission, was_empty=True)
    return replace(
        now,
        given={**earlier.given, **now.given},
        members=tuple(sorted({*earlier.members, *now.members})),
        name=now.name or earlier.name,
        admission=admission,
        settings={**now.settings, **earlier.settings},
        aliases={**earlier.aliases, **now.aliases},
        adopted=earlier.adopted and now.adopted,
        instances={**earlier.instances, **now.instances},
    )


def owned_by(pod: str | None, records: OwnerFacts) -> dict[str, Owner]:
    """A pod that was only adopted while it waited has never been let onto its devices."""
    own = (o for o in records.owners if o.pod == pod and pod not in records.waiting)
    return {device_id: owner for owner in own for device_id in owner.given}


def same_claim(one: Claim | None, other: Claim | None) -> bool:
    return (one and one.uid) == (other and other.uid)
