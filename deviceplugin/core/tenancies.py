"""Whose data is on each device: which stored record applies to it, and what has happened since.

A record applies to the device with its serial, or else to the one in its place, unless that is
seen to be another or to have been away. Storage that no record covers may hold anybody's data.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from deviceplugin.core import datareasons, identity, names
from deviceplugin.core.devices import Device, Inventory
from deviceplugin.core.identity import Likeness
from deviceplugin.core.pools import Pools
from deviceplugin.core.records import NO_RECORD, Tenancy
from deviceplugin.core.resources import Api, Policy, Resource
from deviceplugin.core.units import KINDS
from deviceplugin.core.usage import Owner, Usage

_ACCOUNTED = 8


class Rule(Struct, frozen=True):
    policy: Policy
    resource: Resource
    until_reboot: bool = False


Rules = Mapping[str, Rule]


class Past(Struct, frozen=True):
    stored: Sequence[Tenancy] | None = ()
    """None while they cannot be read."""
    owners: Sequence[Owner] = ()
    """The last of each device, gone or not."""
    by_older_release: bool = False
    """Whether the owners were last stored by one that knows of no retention."""
    now: float = 0
    """Left out by a look that stores nothing, so that two such looks agree."""
    passing: frozenset[str] = frozenset()
    """The pods that the gate is just making owners."""


class Assessment(Struct, frozen=True):
    applying: dict[str, Tenancy]
    """The records of present devices, as they are to be stored."""
    aside: list[Tenancy]
    in_force: dict[str, Tenancy]
    """With all that follows from them, from the configuration, or from there being none."""

    def records(self, updates: Mapping[str, Tenancy] = {}) -> tuple[Tenancy, ...]:
        places = {each.identity.place for each in updates.values()}
        findable = (t for t in self.aside if t.identity.serial or t.identity.place not in places)
        found = (*findable, *{**self.applying, **updates}.values())
        return tuple(sorted(found, key=lambda t: (t.identity.place, t.identity.serial or "")))


def rules(host: Inventory, pools: Pools) -> Rules:
    """For the devices that keep something of one pod's for the next, or are declared to."""
    around = {member for device in host.keeping_data for member in host.member_ids(device.id)}
    found: dict[str, Rule] = {}
    for pool in pools.values():
        offers = pool.offers.keys()
        for i in offers if pool.resource.reclaim_policy else offers & around:
            if device := host.devices.get(i):
                found.update(rules_for(device, pool.resource, host))
    return found


def rules_for(device: Device, resource: Resource, host: Inventory) -> Rules:
    policy = resource.reclaim_policy
    storage = [m for m in host.members(device) if m.is_storage and (m.vfio or m.id == device.id)]
    if storage or policy:
        return {each.id: Rule(policy or Policy.RETAIN, resource) for each in storage or [device]}
    is_reset = KINDS[device.kind].is_reset(device, host)
    return {} if is_reset else {device.id: Rule(Policy.RETAIN, resource, until_reboot=True)}


def blank(device: Device, host: Inventory, **fields: object) -> Tenancy:
    return replace(Tenancy(identity.of(device, host), host.instance(device)), **fields)


def binding(device: Device, host: Inventory) -> str:
    return f"{host.boot_id}/{device.link}"


def with_pod(tenancy: Tenancy, pod: str | None, now: float) -> Tenancy:
    accounted = tuple(dict.fromkeys(filter(None, (*tenancy.accounted, pod))))[-_ACCOUNTED:]
    return replace(tenancy, pod=pod, accounted=accounted, changed=max(now, tenancy.changed + 1e-3))


def assess(past: Past, host: Inventory, rules: Rules, usage: Usage) -> Assessment:
    if past.stored is None:
        unsure = {*rules, *(device.id for device in host.keeping_data if device.vfio)}
        doubt = datareasons.UNREADABLE
        return Assessment({}, [], {i: blank(host.devices[i], host, doubt=doubt) for i in unsure})
    found = _locate(past, host, rules)
    for owner in past.owners if rules or found.applying else ():
        if _has_run(owner, usage):
            _account_for(owner, found, past, host, rules)
    live = past.passing.union(owner.pod for owner in usage.owners)
    for i, stored in list(found.applying.items()):
        rule = rules.get(i)
        if past.by_older_release and stored.served and rule and rule.resource.api is Api.DRA:
            stored = stored if i in usage.owners_by_device else _doubted(stored, past.now)
        if stored.erasure:
            due = bool(stored.erasure.by or stored.erasure.progress) or stored.pod not in live
            stored = replace(stored, erasure=replace(stored.erasure, due=due))
        found.applying[i] = stored
        if stored.is_free and rule and rule.policy is Policy.REUSE:
            del found.applying[i]  # any pod may write to it from now on
        elif i not in found.in_force:
            found.in_force[i] = _in_force(stored, host.devices[i], host, rule)
    for i, rule in rules.items():
        device = host.devices[i]
        if i not in found.in_force and device.is_storage and rule.policy is not Policy.REUSE:
            found.in_force[i] = _unrecorded(device, host, rule.resource)
    for pf in _with_retained_vfs(found.aside, host):
        found.in_force[pf.id] = blank(pf, host, doubt=datareasons.RETAINED_VF)
    return found


def with_tenancies(usage: Usage, in_force: Mapping[str, Tenancy]) -> Usage:
    records = dict(usage.records)
    for i, tenancy in in_force.items():
        record, hold = records.get(i, NO_RECORD), datareasons.hold(i, tenancy)
        records[i] = replace(
            record, tenancy=tenancy, holds=record.holds + ((hold,) if hold else ())
        )
    return replace(usage, records=records) if in_force else usage


def _locate(past: Past, host: Inventory, rules: Rules) -> Assessment:
    """`in_force` gets only the doubts about which device is which."""
    found = Assessment({}, [], {})
    stored = [t for t in past.stored or () if not t.until_reboot or _is_of_this_boot(t, host)]
    shared = Counter((t.identity.serial, t.identity.model, t.identity.function) for t in stored)
    by_place = []
    for record in stored:
        known = record.identity
        is_unique = shared[known.serial, known.model, known.function] == 1
        device = identity.find(known, host) if is_unique else None
        if device and identity.compare(known, identity.of(device, host)) is Likeness.SAME_SERIAL:
            found.applying[device.id] = _renewed(record, device, host)
        else:
            by_place.append(record)
    rebooted = {}
    for record in sorted(by_place, key=lambda record: record.left):
        device = host.by_place.get(record.identity.place)
        if device and device.id not in found.applying and _may_be(record, device, host):
            found.applying[device.id] = record
            if not _is_of_this_boot(record, host) and device.is_nvme and device.serial is None:
                rebooted[device.id] = device
            elif not device.problem:
                found.applying[device.id] = _renewed(record, device, host)
        elif not record.until_reboot:  # which a replug resets
            _set_aside(record, device, found, host, rules, past.now)
    for i, device in rebooted.items():
        like = (d for d in host.keeping_data if d.pci_id == device.pci_id and d.serial is None)
        parties = {(t := found.applying.get(d.id)) and (t.namespace, t.doubt) for d in like}
        if len(parties) > 1:
            found.in_force[i] = replace(
                found.applying[i], doubt=datareasons.MAY_BE_SWAPPED, pod=None, erasure=None
            )
        else:
            found.applying[i] = _renewed(found.applying[i], device, host)
    return found


def _is_of_this_boot(record: Tenancy, host: Inventory) -> bool:
    return record.instance.rpartition("/")[0] == host.boot_id


def _may_be(record: Tenancy, device: Device, host: Inventory) -> bool:
    if device.problem:
        return not record.left
    if not identity.passes_for(record.identity, identity.of(device, host)):
        return False
    was_unseen = not (record.left or _is_of_this_boot(record, host))
    return was_unseen or record.instance == host.instance(device)


def _renewed(record: Tenancy, device: Device, host: Inventory) -> Tenancy:
    known = identity.renewed(record.identity, device, host)
    return replace(record, identity=known, instance=host.instance(device), left=False)


def _set_aside(
    record: Tenancy,
    newcomer: Device | None,
    found: Assessment,
    host: Inventory,
    rules: Rules,
    now: float,
) -> None:
    is_made = record.identity.is_vf or names.UUID.fullmatch(record.identity.place)
    if not record.left and (newcomer or (_is_of_this_boot(record, host) and not is_made)):
        record = replace(record, left=True, changed=now)
    found.aside.append(record)
    if not newcomer or newcomer.id in found.applying:
        return
    rule = rules.get(newcomer.id)
    may_be_it = identity.passes_for(record.identity, identity.of(newcomer, host))
    if (rule and rule.policy is not Policy.REUSE) or (may_be_it and not record.is_free):
        doubt = datareasons.REPLACED
        found.in_force[newcomer.id] = blank(newcomer, host, doubt=doubt, changed=record.changed)


def _has_run(owner: Owner, usage: Usage) -> bool:
    """A pod that kubelet merely lists may be a stranger at the gate."""
    if owner.pod in usage.waiting:
        return False
    openers = (process for i in owner.members for process in usage.processes.get(i, ()))
    return not owner.adopted or any(p.pod == owner.pod or not p.pid for p in openers)


def _account_for(
    owner: Owner, found: Assessment, past: Past, host: Inventory, rules: Rules
) -> None:
    """Takes in an owner that did not come through a gate which knew of the record."""
    for i in (i for i in owner.members if i in rules or i in found.applying):
        device, rule, record = host.devices[i], rules.get(i), found.applying.get(i)
        instance = host.instance(device)
        if i in found.in_force or owner.instances.get(i, instance) != instance:
            continue
        if not (record and record.namespace) and (not rule or rule.policy is Policy.REUSE):
            continue
        until_reboot = bool(rule and rule.until_reboot and not (record and record.namespace))
        if until_reboot and owner.admission and owner.admission.boot_id != host.boot_id:
            continue
        if any(owner.pod in t.accounted for t in ([record] if record else past.stored or ())):
            continue
        record = record or blank(device, host)
        namespace = None if owner.presumed else owner.namespace
        if namespace is None:  # kubelet may yet say
            found.in_force[i] = replace(
                record, doubt=datareasons.UNNAMED_OWNER, pod=owner.pod, erasure=None
            )
            continue
        if record.is_free:
            record = replace(
                record, namespace=namespace, by=None, since=past.now, until_reboot=until_reboot
            )
        elif namespace != record.namespace or (record.erasure and record.erasure.progress):
            record = replace(record, doubt=record.doubt or datareasons.stranger(namespace))
        found.applying[i] = with_pod(replace(record, erasure=None), owner.pod, past.now)


def _doubted(record: Tenancy, now: float) -> Tenancy:
    if record.doubt:
        return record
    return with_pod(replace(record, doubt=datareasons.UNWATCHED, erasure=None), None, now)


def _in_force(stored: Tenancy, device: Device, host: Inventory, rule: Rule | None) -> Tenancy:
    erasure, erases = stored.erasure, rule and rule.policy is Policy.ERASE
    if stored.is_free and erases and device.is_nvme and not device.parent and device.serial is None:
        return replace(stored, doubt=datareasons.NEEDS_SERIAL)
    if not erasure or erasure.failure:
        return stored
    is_firm = erasure.by or erasure.progress
    if erasure.binding != binding(device, host):
        doubt = datareasons.CUT_SHORT if is_firm else stored.doubt
        return replace(stored, erasure=None, doubt=doubt, pod=None if is_firm else stored.pod)
    return stored if is_firm or erases else replace(stored, erasure=None)


def _unrecorded(device: Device, host: Inventory, resource: Resource) -> Tenancy:
    if resource.retain_for and resource.singles_out(device):
        return blank(device, host, namespace=resource.retain_for, by="retainFor")
    return blank(device, host, doubt=datareasons.NO_RECORD)


def is_of_a_former_vf(record: Tenancy, pf: Device, host: Inventory) -> bool:
    known, own = record.identity, identity.of(pf, host)
    by_serial = known.serial and (known.serial, known.function[:1]) == (own.serial, own.function)
    is_its = by_serial or known.place.rpartition("/")[0] == own.place
    return bool(known.is_vf and is_its and not (pf.has_vfs or pf.parent))


def _with_retained_vfs(aside: Iterable[Tenancy], host: Inventory) -> Iterable[Device]:
    """Whoever has the PF can read what its VFs could."""
    for record in (each for each in aside if each.identity.is_vf and not each.is_free):
        at_place = host.by_place.get(record.identity.place.rpartition("/")[0])
        cards = filter(None, (at_place, *host.by_serial.get(record.identity.serial or "", ())))
        yield from (pf for pf in cards if is_of_a_former_vf(record, pf, host))
