"""The node's facts, built in one way for `serve` and for the commands. It needs no daemon."""

import os
import time
from collections.abc import Callable, Iterable

from msgspec.structs import replace

from deviceplugin.config.errors import ConfigError
from deviceplugin.core import reasons
from deviceplugin.core.devices import faults
from deviceplugin.core.devices.device import CONTROL_NODE
from deviceplugin.core.devices.inventory import Inventory
from deviceplugin.core.handoff import adoption, ownership
from deviceplugin.core.handoff.ownership import OwnerFacts
from deviceplugin.core.offers import pools
from deviceplugin.core.pods.scans import Assignment, Presence
from deviceplugin.core.reasons import Reason, Refused
from deviceplugin.core.retention import assessment, policies, visits
from deviceplugin.core.retention.assessment import Assessment, Situation
from deviceplugin.core.retention.policies import ReclaimRules
from deviceplugin.core.retention.visits import Users
from deviceplugin.core.selection import exclusions
from deviceplugin.core.selection.resources import Config, Guard
from deviceplugin.core.state.hostfacts import HostFacts, PodCgroups, UsageScan
from deviceplugin.core.state.nodestate import NodeState, compose
from deviceplugin.core.state.usage import Usage
from deviceplugin.host import rights
from deviceplugin.host.devices import details, enabled, inventory, nvidia
from deviceplugin.host.io import files
from deviceplugin.host.machine import Machine
from deviceplugin.host.pods import cgroups, kubelet, processes
from deviceplugin.node import accounts, retention
from deviceplugin.node.settings import Settings
from deviceplugin.store import locks, records
from deviceplugin.store import retention as retention_files
from deviceplugin.store.documents import Ledger, Served
from deviceplugin.store.retention import StoredRetention

_DETAILS_SECONDS = 300


class Builder:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._last: tuple[float, Inventory, HostFacts] | None = None

    def build(self, seen: accounts.Observation, broken: Reason | None) -> HostFacts:
        """The details cost a dozen reads for each device, so they are kept for a while."""
        scan, host = _survey(self._settings, seen), seen.state.inventory
        until, earlier, known = self._last or (0, None, None)
        if not (known and earlier is host and time.monotonic() < until):
            known = details.add_to(self._settings.machine, seen.state, scan)
            self._last = time.monotonic() + _DETAILS_SECONDS, host, known
        state = replace(seen.state, inventory=known.state.inventory)
        return replace(known, state=state, scan=scan, broken_config=broken, users=seen.users)


def look(
    settings: Settings,
    scan: UsageScan | None = None,
    *,
    as_served: bool = False,
    keep_up: bool = False,
) -> HostFacts:
    """`scan` is for a copy of another host. `as_served` outlasts a broken edit like `serve`."""
    machine, broken = settings.machine, None
    try:
        config = settings.load_config()
    except ConfigError as error:
        if not as_served:
            raise
        config, broken = settings.config_in_force(error), reasons.last_good_config(error)
    if scan is None:
        return Builder(settings).build(_observe(settings, config, keep_up), broken)
    host = inventory.read(machine, config, scan.serials, {}, hung=scan.unresponsive)
    originals = {i: replace(d, inode=scan.inodes.get(i, 0)) for i, d in host.devices.items()}
    host = replace(host, devices=originals | {each.id: each for each in scan.usb})
    config = exclusions.followed(config, scan.excluded, host)
    facts = details.add_to(machine, node_state(host, config, scan.usage), scan)
    return replace(facts, broken_config=broken)


def under(settings: Settings, config: Config) -> HostFacts:
    """As they would be with that configuration."""
    return Builder(settings).build(_observe(settings, config, False), None)


def node_state(
    host: Inventory,
    config: Config,
    usage: Usage,
    assess: Callable[[ReclaimRules], Assessment] | None = None,
) -> NodeState:
    """Without `assess`, as for a snapshot, `usage` already says whose data is where."""
    assigned = pools.assign(host, config, {}, usage.pinned(host))
    rules = policies.rules(host, config, assigned)
    if assess:
        usage = usage.with_retention(assess(rules))
    return compose(host, config, assigned, usage, {}, rules)


def _assess(settings: Settings, stored: StoredRetention | None, situation: Situation) -> Assessment:
    """What the records say, with what this look shows. It leaves the time out, so that two looks
    agree. What follows from a policy or a pod's end, it shows only once `serve` has stored that."""
    if stored is None:
        return assessment.assess(None, situation)
    node = retention.opened(stored, situation, retention.read_predecessor(settings, stored), 0)
    node = retention.with_host_use(settings, node, situation, 0)
    node = visits.with_users(node, situation.host, situation.rules, situation.users, 0)
    return assessment.assess(node, situation)


def _observe(settings: Settings, config: Config, keep_up: bool) -> accounts.Observation:
    """What the loops of `serve` would find."""
    machine, store = settings.machine, settings.store
    host, config, stored = records.read(store, config, keep_up=keep_up)
    try:
        ledger, damage = store.ledger()
    except Refused as refusal:
        ledger, damage = Ledger(), refusal.reasons[0]
    retained, with_retained = retention_files.follow(store)
    ours = config.by_name(host.devices.values())
    account = accounts.read_kubelet(machine, ours)
    assignments = [each for each in account.assignments if adoption.devices_of(each, host, ours)]
    pods = {owner.pod for owner in ledger.owners} | {each.pod for each in assignments}
    found = accounts.scan_pods(machine, pods, ledger.owners)
    gone = ownership.gone(ledger.owners, found)
    owners = adoption.adopt(
        assignments, OwnerFacts(ledger.owners, gone, found, ledger.waiting), host, ours
    )
    seen = faults.HardwareChange(None, host, {}, stored.cleared_at, found.boot_id, time.time())
    ledger = replace(
        ledger,
        owners=accounts.with_names(adoption.with_instances(owners, gone, host), account),
        faults=faults.revise(ledger.faults, seen),
    )
    served = store.peek(Served) if locks.is_taken(store, locks.SERVE) else Served()
    holders = processes.scan(machine, host, {})
    if Guard.PODS in config.guards:
        holders = {**enabled.scan(machine, host, host.devices), **holders}
    usage = accounts.usage(host, account, ledger, gone, holders, stored)
    usage = replace(usage, waits=served.waits, not_extended=served.not_extended)
    users = Users(ledger.owners, ledger.waiting, holders, account.pod_names)
    unread = assessment.to_be_read(host, stored.is_preparing, stored.pending)

    def assess(rules: ReclaimRules) -> Assessment:
        return _assess(settings, retained, Situation(host, config, rules, users, unread))

    return accounts.Observation(
        node_state(host, config, usage, assess),
        account,
        {i: name for i, name in served.vanished.items() if i not in host.devices},
        tuple(filter(None, (damage or store.why_full(), with_retained, *stored.problems))),
        stored,
        users,
    )


def _survey(settings: Settings, seen: accounts.Observation) -> UsageScan:
    machine, store, account = settings.machine, settings.store, seen.account
    host, usage, guards = seen.state.inventory, seen.state.usage, seen.state.config.guards
    has_kubelet = _may_exist(machine.kubelet_socket)
    grants = _grants(machine, account) if has_kubelet or account.listed is not None else []
    numbered = account.by_group_number.union(seen.state.pools)
    for_vfio = {*numbered, *(name for owner in usage.owners for name in owner.given.values())}
    for_vfio |= {a.resource for a in account.assignments if CONTROL_NODE in a.nodes}
    granted = {i: a.pod for a in grants or () for i in adoption.devices_of(a, host, numbered)}
    waiting = cgroups.look(machine, dict.fromkeys(sorted(account.pod_names.keys() & usage.waiting)))
    missing = tuple(pod for pod, each in waiting.items() if each.presence is Presence.MISSING)
    # A kubelet that is stopped starts no pod, so its silence is no cause for doubt.
    is_silent = account.unknown and rights.listener(machine.kubelet_socket) is not None
    silence = [account.unknown] if account.unknown and is_silent else []
    return UsageScan(
        usage,
        machine.kubelet_socket,
        has_kubelet,
        (*seen.state_problems, *silence, *machine.missing_rights(guards)),
        None if grants is None else granted,
        PodCgroups(account.pod_count, len(cgroups.pods(machine) or ()), missing),
        locks.is_taken(store, locks.SERVE),
        store.exists(Served) or store.exists(Ledger),
        seen.vanished,
        tuple(sorted(kubelet.served_by_kubevirt(machine, seen.state.pools))),
        _host_grants(machine, (a for a in grants or () if a.resource not in for_vfio), host),
        files.boot_id(machine),
        unguarded=() if Guard.FULL in guards else tuple(machine.missing_rights([Guard.FULL])),
        preparing=locks.is_taken(store, locks.PREPARE),
        as_root=os.geteuid() == 0,
        vgpu_types=seen.stored.vgpu_types,
        holds_unknown=seen.stored.holds_unknown,
    )


def _grants(machine: Machine, account: accounts.KubeletAccount) -> list[Assignment] | None:
    if account.listed is not None:
        return [Assignment(pod, r, frozenset([i])) for (r, i), pod in account.listed.items()]
    if account.problem:
        return None
    # The checkpoint errs toward pods that have ended. With no kubelet to make a cgroup, as before
    # its start at boot, a pod that has none is one of those.
    if (
        rights.listener(machine.kubelet_socket) is not None
        or (alive := cgroups.pods(machine)) is None
    ):
        return list(account.assignments)
    return [each for each in account.assignments if each.pod in alive]


def _host_grants(machine: Machine, grants: Iterable[Assignment], host: Inventory) -> dict[str, str]:
    on_host = [device for device in host.devices.values() if device.driver and not device.vfio]
    return {
        device.id: grant.pod
        for grant in grants
        for device in on_host
        if device.id in grant.ids or any(nvidia.is_card(machine, device, i) for i in grant.ids)
    }


def _may_exist(path: str) -> bool:
    """Kubelet's directory is closed to all but root."""
    try:
        return bool(os.stat(path))
    except OSError as error:
        return isinstance(error, PermissionError)
