"""One look at the node, for the commands. It changes nothing and needs no daemon."""

import os
import time
from typing import TypeVar

from msgspec.structs import replace

from deviceplugin import moved
from deviceplugin.core import faults, handoff, pools
from deviceplugin.core.devices import Inventory
from deviceplugin.core.hostfacts import HostFacts, UsageScan
from deviceplugin.core.nodestate import NodeState, compose
from deviceplugin.core.reasons import Reason, Refused
from deviceplugin.core.resources import Config, Guard
from deviceplugin.core.usage import Assignment, Usage
from deviceplugin.host import (
    cgroups,
    details,
    files,
    inventory,
    overrides,
    pciids,
    processes,
    rights,
    state,
)
from deviceplugin.host.paths import Paths
from deviceplugin.node import accounts
from deviceplugin.node.settings import Settings

_S = TypeVar("_S", state.Ledger, state.Quarantine, state.Bindings)


def look(settings: Settings, scan: UsageScan | None = None) -> HostFacts:
    """`scan` is for a host that is only a copy of another's files."""
    paths, config = settings.paths, settings.load_config()
    host = _read_inventory(paths, config)
    scan = scan or _scan_usage(paths, config, host)
    names = pciids.names(paths, (device.pci_id for device in host.devices.values()))
    return HostFacts(
        node_state(host, config, scan.usage),
        scan,
        details.reader(paths),
        {device.id: pciids.model(device, names) for device in host.devices.values()},
        details.vfio_pci_loaded(paths),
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
    ours = config.resource_names(host.devices.values())
    account = accounts.read_kubelet(paths, ours)
    assignments = [each for each in account.assignments if handoff.devices_of(each, host, ours)]
    gone = cgroups.gone(paths, {o.pod for o in ledger.owners} | {a.pod for a in assignments})
    owners = handoff.adopt(assignments, ledger.owners, gone, host, ours)
    seen = faults.HardwareChange(None, host, {}, quarantine.cleared, files.boot_id(), time.time())
    ledger = state.Ledger(accounts.with_names(owners, account), faults.revise(ledger.faults, seen))
    has_kubelet = _may_exist(paths.kubelet_socket)
    holders = processes.scan(paths, host, {})
    return UsageScan(
        accounts.usage(host, account, ledger, gone, holders, quarantine.devices),
        paths.kubelet_socket,
        has_kubelet,
        (*unseen, *rights.missing(paths, [Guard.FULL])),
        _granted(account, host, ours) if has_kubelet or account.listed is not None else {},
    )


def _granted(
    account: accounts.KubeletAccount, host: Inventory, ours: set[str]
) -> dict[str, str] | None:
    if account.listed is not None:
        grants = [Assignment(pod, r, frozenset([i])) for (r, i), pod in account.listed.items()]
    elif account.problem is None:
        grants = list(account.assignments)  # it errs toward pods that have ended
    else:
        return None
    numbered = ours | account.by_group_number
    return {i: each.pod for each in grants for i in handoff.devices_of(each, host, numbered)}


def _may_exist(path: str) -> bool:
    """Kubelet's directory is closed to all but root."""
    try:
        return bool(os.stat(path))
    except OSError as error:
        return isinstance(error, PermissionError)


def node_state(host: Inventory, config: Config, usage: Usage) -> NodeState:
    assigned = pools.assign(host, config, {}, pools.pinned(usage, host))
    return compose(host, config, assigned, usage, {})


moved.keep_old_names(__name__)
