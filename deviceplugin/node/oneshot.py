"""One look at the node, for the commands. It changes nothing and needs no daemon."""

import os
import time
from collections.abc import Iterable
from typing import TypeVar

from msgspec.structs import replace

from deviceplugin.config.errors import ConfigError
from deviceplugin.core import adoption, faults, handoff, pools, reasons
from deviceplugin.core.devices import CONTROL_NODE, Inventory
from deviceplugin.core.handoff import OwnerRecords
from deviceplugin.core.hostfacts import HostFacts, PodCgroups, UsageScan
from deviceplugin.core.nodestate import NodeState, compose
from deviceplugin.core.reasons import Reason, Refused
from deviceplugin.core.resources import Config, Guard
from deviceplugin.core.usage import Assignment, Presence, Usage
from deviceplugin.host import (
    bindings,
    cgroups,
    details,
    files,
    inventory,
    kubelet,
    locks,
    mdevs,
    nvidia,
    overrides,
    pciids,
    platform,
    processes,
    rights,
    state,
)
from deviceplugin.host.paths import Paths
from deviceplugin.node import accounts
from deviceplugin.node.settings import Settings

_S = TypeVar("_S", state.Ledger, state.Quarantine, state.Bindings, state.Served, state.Prepared)


def look(
    settings: Settings, scan: UsageScan | None = None, *, as_served: bool = False
) -> HostFacts:
    """`scan` is for a copy of another host. `as_served` outlasts a broken edit like `serve`."""
    paths, broken = settings.paths, None
    try:
        config = settings.load_config()
    except ConfigError as error:
        if not as_served:
            raise
        config, broken = settings.config_in_force(error), reasons.last_good_config(error)
    host = _read_inventory(paths, config)
    scan = scan or _scan_usage(paths, config, host)
    return facts(paths, node_state(host, config, scan.usage), scan, broken)


def facts(paths: Paths, now: NodeState, scan: UsageScan, broken: Reason | None) -> HostFacts:
    host = now.inventory
    names = pciids.names(paths, (device.pci_id for device in host.devices.values()))
    return HostFacts(
        now,
        scan,
        details.reader(paths, scan.host_uses),
        {device.id: pciids.model(device, names) for device in host.devices.values()},
        platform.read(paths),
        broken,
        bindings.notes(paths),
        mdevs.room(paths, host.devices.values()),
    )


def _read_inventory(paths: Paths, config: Config) -> Inventory:
    host = inventory.read(paths, config)
    unbound = [d.id for d in host.devices.values() if not d.vfio and not d.is_bridge]
    noted = {
        i: replace(host.devices[i], override=o) for i, o in overrides.read(paths, unbound).items()
    }
    return replace(host, devices={**host.devices, **noted})


def _scan_usage(paths: Paths, config: Config, host: Inventory) -> UsageScan:
    unseen: list[Reason] = []

    def stored(kind: type[_S]) -> _S:
        try:
            found, damage = state.recover(paths, kind)
        except Refused as refusal:
            found, damage = kind(), refusal.reasons[0]
        if damage:
            unseen.append(damage)
        return found

    ledger, quarantine = stored(state.Ledger), stored(state.Quarantine)
    stored(state.Bindings)
    stored(state.Prepared)
    ours = config.by_name(host.devices.values())
    account = accounts.read_kubelet(paths, ours)
    assignments = [each for each in account.assignments if adoption.devices_of(each, host, ours)]
    pods = {owner.pod for owner in ledger.owners} | {each.pod for each in assignments}
    found = accounts.scan_pods(paths, pods, ledger.owners)
    gone = handoff.gone(ledger.owners, found)
    owners = adoption.adopt(assignments, OwnerRecords(ledger.owners, gone, found), host, ours)
    missing = {pod for pod, cgroup in found.cgroups.items() if cgroup.presence is Presence.MISSING}
    without_cgroup = sorted(missing.intersection(ledger.waiting, account.pod_names))
    seen = faults.HardwareChange(
        None, host, {}, quarantine.cleared, files.boot_id(paths), time.time()
    )
    ledger = state.Ledger(accounts.with_names(owners, account), faults.revise(ledger.faults, seen))
    has_kubelet = _may_exist(paths.kubelet_socket)
    holders = processes.scan(paths, host, {})
    serving = locks.is_taken(paths, locks.SERVE)
    served = stored(state.Served) if serving else state.Served()
    usage = accounts.usage(host, account, ledger, gone, holders, quarantine.devices)
    prepared, grants = (
        bindings.in_progress(paths),
        _grants(paths, account) if has_kubelet or account.listed is not None else [],
    )
    numbered = account.by_group_number.union(ours)
    for_vfio = {*numbered, *(name for owner in ledger.owners for name in owner.given.values())}
    for_vfio |= {a.resource for a in account.assignments if CONTROL_NODE in a.nodes}
    return UsageScan(
        replace(
            usage,
            waits=served.waits,
            draining=prepared.draining,
            pending=prepared.pending,
            not_extended=served.not_extended,
        ),
        paths.kubelet_socket,
        has_kubelet,
        (*unseen, *rights.missing(paths, [Guard.FULL])),
        None
        if grants is None
        else {i: a.pod for a in grants for i in adoption.devices_of(a, host, numbered)},
        PodCgroups(account.pod_count, len(cgroups.pods(paths) or ()), tuple(without_cgroup)),
        serving,
        state.exists(paths, state.Served) or state.exists(paths, state.Ledger),
        {i: name for i, name in served.vanished.items() if i not in host.devices},
        tuple(sorted(kubelet.served_by_kubevirt(paths, ours))),
        _host_grants(paths, (a for a in grants or () if a.resource not in for_vfio), host),
        found.boot_id,
    )


def _grants(paths: Paths, account: accounts.KubeletAccount) -> list[Assignment] | None:
    if account.listed is not None:
        return [Assignment(pod, r, frozenset([i])) for (r, i), pod in account.listed.items()]
    if account.problem:
        return None
    # The checkpoint errs toward pods that have ended. With no kubelet to make a cgroup, as before
    # its start at boot, a pod that has none is one of those.
    if rights.listener(paths.kubelet_socket) is not None or (alive := cgroups.pods(paths)) is None:
        return list(account.assignments)
    return [each for each in account.assignments if each.pod in alive]


def _host_grants(paths: Paths, grants: Iterable[Assignment], host: Inventory) -> dict[str, str]:
    on_host = [device for device in host.devices.values() if device.driver and not device.vfio]
    return {
        device.id: grant.pod
        for grant in grants
        for device in on_host
        if device.id in grant.ids or any(nvidia.is_card(paths, device, i) for i in grant.ids)
    }


def _may_exist(path: str) -> bool:
    """Kubelet's directory is closed to all but root."""
    try:
        return bool(os.stat(path))
    except OSError as error:
        return isinstance(error, PermissionError)


def node_state(host: Inventory, config: Config, usage: Usage) -> NodeState:
    assigned = pools.assign(host, config, {}, pools.pinned(usage, host))
    return compose(host, config, assigned, usage, {})
