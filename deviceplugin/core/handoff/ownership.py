"""How a pod becomes the owner of its devices, and when it stops being their holder.

An owner stays in the ledger after its pod is gone, until the next pod takes its devices. So "owner"
and "holder" differ: `is_holder` says whether an owner still stands in the next pod's way.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence, Set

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
    """The ledger's owners, together with a fresh look at the pods in question."""

    owners: tuple[Owner, ...] = ()
    gone: frozenset[str] = frozenset()
    """The owners' pods that have been seen to be gone."""
    seen: PodScan = PodScan()
    waiting: Collection[str] = ()
    """The pods that have a grant of ours, and have yet to pass the gate."""
    unreadable: Reason | None = None
    """Set while the ledger cannot be read, so that `owners` may be incomplete."""
    unstored: frozenset[str] = frozenset()
    """Adopted pods that are owners in memory only. They may be new, and would be forgotten."""

    def owned_by(self, pod: str | None) -> dict[str, Owner]:
        """For each device that the pod has been let onto, the pod's entry in the ledger.

        A pod that was only adopted while it waited at the gate has been let onto nothing.
        """
        if pod in self.waiting:
            return {}
        own = (owner for owner in self.owners if owner.pod == pod)
        return {device_id: owner for owner in own for device_id in owner.given}


def is_gone(owner: Owner, seen: PodScan) -> bool:
    """Whether the owner's pod has no process, and will start none without meeting the gate."""
    presence, admission = seen.cgroups[owner.pod].presence, owner.admission
    if presence is Presence.POPULATED or presence is Presence.UNREADABLE:
        return False
    if presence is Presence.MISSING or (admission and admission.boot_id != seen.boot_id):
        return True

    # The cgroup is there, and is empty. What that means depends on how the pod came in.
    if owner.claim:  # Prepare comes before the sandbox, so only Unprepare says that none will come
        return not owner.claim.prepared
    if not (admission and admission.was_empty):
        return True  # it had a sandbox process, as on containerd, and that has ended
    # As on CRI-O: a container may be in the making, or between restarts.
    is_dropped = seen.checkpoint is not None and all(a.pod != owner.pod for a in seen.checkpoint)
    return is_dropped and (admission.ran or seen.uptime - admission.uptime >= CREATION_SECONDS)


def gone(owners: Iterable[Owner], seen: PodScan) -> frozenset[str]:
    """The owners' pods that the scan shows to be gone, by every entry that each has."""
    looked_at = [owner for owner in owners if owner.pod in seen.cgroups]
    still_there = {owner.pod for owner in looked_at if not is_gone(owner, seen)}
    return frozenset(owner.pod for owner in looked_at) - still_there


def is_holder(owner: Owner, gone: Collection[str]) -> bool:
    """Whether the owner still has its devices. Under DRA, its claim can outlast the pod."""
    if owner.pod not in gone:
        return True
    return owner.claim is not None and bool(owner.claim.prepared or owner.claim.non_pods)


def with_gone_marked(known: OwnerFacts, device_ids: Set[str]) -> tuple[Owner, ...]:
    """The owners, with `was_gone` set on those that have let go of any of these devices."""

    def has_let_go(owner: Owner) -> bool:
        return not (is_holder(owner, known.gone) or device_ids.isdisjoint(owner.members))

    return tuple(replace(o, was_gone=True) if has_let_go(o) else o for o in known.owners)


def same_claim(one: Claim | None, other: Claim | None) -> bool:
    """Whether both are one claim, or both are None."""
    return (one and one.uid) == (other and other.uid)


def applicant(
    pod: str, given: Mapping[str, str], host: Inventory, seen: PodScan, ours: SettingsByResource
) -> Owner:
    """The owner that this pod will be once it is through the gate."""
    members = {member for device_id in given for member in host.reach(device_id)}
    cgroup = seen.cgroups[pod]
    is_empty = cgroup.presence is not Presence.POPULATED
    return Owner(
        pod,
        given,
        tuple(sorted(members)),
        admission=Admission(seen.boot_id, seen.uptime, cgroup.path, is_empty),
        settings={resource: ours[resource] for resource in given.values() if resource in ours},
        instances=instances(members, host),
    )


def instances(device_ids: Iterable[str], host: Inventory) -> dict[str, str]:
    """The `Inventory.instance` of each of these devices that is present."""
    present = host.present(sorted(device_ids))
    return {device.id: host.instance(device) for device in present if device.inode}


def admit(new: Owner, owners: Sequence[Owner], gone: Collection[str]) -> tuple[Owner, ...]:
    """The node's owners once `new` has passed. It replaces those that have let go of its units."""
    kept = []
    for owner in owners:
        is_same_pod, is_same_claim = owner.pod == new.pod, same_claim(owner.claim, new.claim)
        if is_same_pod and is_same_claim and not (owner.presumed or new.presumed):
            new = _merged(owner, new)
            continue
        if is_same_claim:
            owner = replace(owner, claim=None)  # the claim has moved on; the pod may not have
        if is_same_pod or is_holder(owner, gone) or set(owner.members).isdisjoint(new.members):
            kept.append(owner)
    return (*kept, new)


def _merged(earlier: Owner, now: Owner) -> Owner:
    """One entry for a pod that passes again, as with another container or after a restart."""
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
