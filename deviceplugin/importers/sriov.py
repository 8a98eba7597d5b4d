"""Carries over the SR-IOV plugin's pools of VFIO devices. Its other pools stay with it.

Each pool's selectors are first translated into ours. They are then tried on this host's devices,
since the file alone often does not say whether a pool's devices are on VFIO.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from deviceplugin.config.errors import ConfigError
from deviceplugin.core.devices.device import Device
from deviceplugin.core.devices.inventory import Inventory
from deviceplugin.core.selection.selectors import picks
from deviceplugin.doctor.findings import short_list
from deviceplugin.importers.drafts import Draft, parse_selector
from deviceplugin.importers.sriovconfig import SriovResource

_OUR_KEYS = {
    "vendors": "vendor",
    "devices": "device",
    "drivers": "driver",
    "pciaddresses": "address",
}
"""Our selector key for each of the SR-IOV plugin's that means the same."""
_PCI_CLASSES = {"netDevice": "02", "accelerator": "12"}
"""The PCI class that each `deviceType` stands for."""
_UNSUPPORTED = ("linkTypes", "acpiIndexes", "isRdma", "needVhostNet", "ddpProfiles", "pKeys")
"""The SR-IOV plugin's selector keys that have no counterpart here."""

_SriovSelector = Mapping[str, Any]
"""A selector of the SR-IOV plugin, with its keys in lower case."""
_OurSelector = dict[str, Any]
"""A selector as our configuration writes it."""


class _Stays(Exception):
    """Why a pool stays with its plugin. Two plugins cannot serve one name, so it stays whole."""


def from_sriov(draft: Draft, resources: Iterable[SriovResource], host: Inventory) -> dict[str, str]:
    """Adds the pools of VFIO devices to the draft.

    Returns the name that each of the host's devices has today, as far as the file tells.
    """
    devices = [device for device in host.devices.values() if not device.has_vfs]
    names_today: dict[str, str] = {}
    for resource in resources:
        name = resource.name
        draft.judged.add(name)
        if not resource.is_here:
            nodes = short_list(resource.operator_nodes)
            draft.notes.append(
                f"this run does not import {name} as {nodes} has it; if VMs use it there, "
                "run `init` on such a node too"
            )
            continue
        try:
            selectors: list[_OurSelector] = []
            for original in _selectors_of(resource):
                selectors += _translate(original, resource, devices)
            # A device belongs to the first pool that selects it.
            selected = _selected(name, selectors, devices)
            pool = [device for device in selected if device.id not in names_today]
            names_today |= {device.id: name for device in pool}
            _check_is_vfio(resource, selectors, pool)
        except _Stays as why:
            draft.left_out(name, f"{why}, so it stays with the SR-IOV plugin")
        except ConfigError as error:
            draft.left_out_as_invalid(name, error)
        else:
            _carry_over(draft, name, resource, selectors, devices)
    return names_today


def _selectors_of(resource: SriovResource) -> Sequence[_SriovSelector]:
    """A pool's selectors. The file may have one or a list, and none counts as an empty one."""
    if not resource.selectors:
        return [{}]
    return resource.selectors if isinstance(resource.selectors, list) else [resource.selectors]


def _any_selector_sets(resource: SriovResource, key: str) -> bool:
    return any(selector.get(key.lower()) for selector in _selectors_of(resource))


def _carry_over(
    draft: Draft,
    name: str,
    resource: SriovResource,
    selectors: Sequence[_OurSelector],
    devices: Sequence[Device],
) -> None:
    """Adds a pool's translated selectors to the draft, and notes what is lost on the way."""
    for translated in selectors:
        selector = _without_needless_driver(name, translated, devices)
        if draft.add(name, selector) and "driver" in selector:
            draft.notes.append(
                f"{name} selects by `driver`, so `prepare` cannot bind its devices, which match "
                "only once they are bound; for that, select them by `parent` and `vfIndex`"
            )
    for key in _unsupported_keys(resource):
        draft.left_out(f"{key} of {name}", "this plugin has nothing like it, so check the result")
    if name not in draft.resources:
        return
    if not resource.is_everywhere:
        draft.nodes[name] = resource.operator_nodes
    if resource.operator_nodes:
        # The operator writes the plugin's configuration anew from its policies.
        draft.to_stop.append(
            f"stop the VMs that have {name}, and only then delete its SriovNetworkNodePolicy, "
            "since the operator removes the VFs that it has made. To have them made again, add "
            "`prepare: {vfs: {INTERFACE: COUNT}}` to that resource"
        )
    else:
        draft.to_stop.append(
            f"take {name} out of the SR-IOV plugin's configuration, and restart it"
        )


def _without_needless_driver(
    name: str, selector: _OurSelector, devices: Sequence[Device]
) -> _OurSelector:
    """The selector less its `driver`, if it names exact devices and none is on a kernel driver.

    It then also matches after a reboot, before the devices are bound.
    """
    without = {key: value for key, value in selector.items() if key != "driver"}
    is_exact = "address" in without or "vfIndex" in without
    if is_exact and not _on_kernel_drivers(_selected(name, [without], devices)):
        return without
    return selector


def _unsupported_keys(resource: SriovResource) -> list[str]:
    """The keys that a pool sets, and for which this plugin has nothing."""
    keys = [key for key in _UNSUPPORTED if _any_selector_sets(resource, key)]
    if resource.excludetopology:
        keys.append("excludeTopology")
    if resource.additionalinfo:
        keys.append("additionalInfo")
    return keys


def _texts(selector: _SriovSelector, key: str) -> list[str]:
    """The values under a key of a selector, which may have a list or a single value."""
    value = selector.get(key) or []
    values = value if isinstance(value, list) else [value]
    return [str(item) for item in values]


def _translate(
    original: _SriovSelector, resource: SriovResource, devices: Sequence[Device]
) -> list[_OurSelector]:
    """Our selectors for one of the SR-IOV plugin's: one for each PF that it names, or else one."""
    pci_class = _PCI_CLASSES.get(resource.devicetype or "netDevice")
    if not pci_class:
        raise _Stays(f"a device of type {resource.devicetype} is not a VFIO device")
    common: _OurSelector = {}
    for key, our_key in _OUR_KEYS.items():
        if values := _texts(original, key):
            common[our_key] = values
    parents = _parents(original, devices)
    if not (common or parents):
        raise _Stays("none of its selectors can be translated")
    if not parents:
        return [{**common, "class": pci_class}]

    selectors = []
    for pf, vf_indexes in parents.items():
        selector = {**common, "parent": pf}
        if vf_indexes:
            selector["vfIndex"] = vf_indexes
        selector["class"] = pci_class
        selectors.append(selector)
    return selectors


def _parents(selector: _SriovSelector, devices: Sequence[Device]) -> dict[str, str]:
    """The PFs that a selector names, each with its VF indexes. Empty indexes mean all VFs."""
    by_interface = _vf_indexes_by_pf(_texts(selector, "pfnames"))
    by_address = _vf_indexes_by_pf(_texts(selector, "rootdevices"))
    if by_interface and by_address:
        return _in_both(by_interface, by_address, devices)
    return by_interface or by_address


def _vf_indexes_by_pf(entries: Sequence[str]) -> dict[str, str]:
    """Splits entries such as `eth0#0,2-7`. The SR-IOV plugin heeds only the first for a PF."""
    found: dict[str, str] = {}
    for entry in entries:
        pf, _, indexes = entry.partition("#")
        found.setdefault(pf.lower(), indexes)
    return found


def _in_both(
    by_interface: Mapping[str, str], by_address: Mapping[str, str], devices: Sequence[Device]
) -> dict[str, str]:
    """The PFs that both `pfNames` and `rootDevices` name, by interface, each with its VF indexes.

    Only the host knows which interface has which address.
    """
    unclear = "this host does not show which VFs its pfNames and rootDevices both mean"
    on_host = {
        (interface.lower(), device.parent or "")
        for device in devices
        for interface in device.parent_interfaces
    }
    parents = {}
    for interface, address in sorted(on_host):
        if interface in by_interface and address in by_address:
            first, second = by_interface[interface], by_address[address]
            if first and second and first != second:
                raise _Stays(unclear)
            parents[interface] = first or second
    if not parents:
        raise _Stays(unclear)
    return parents


def _selected(
    name: str, selectors: Iterable[_OurSelector], devices: Sequence[Device]
) -> list[Device]:
    """The devices that any of the selectors picks. Raises ConfigError for an invalid selector."""
    parsed = [parse_selector(name, selector) for selector in selectors]
    return [device for device in devices if any(picks(selector, device) for selector in parsed)]


def _on_kernel_drivers(devices: Iterable[Device]) -> list[Device]:
    return [device for device in devices if device.driver and not device.vfio]


def _check_is_vfio(
    resource: SriovResource, selectors: Sequence[_OurSelector], pool: Sequence[Device]
) -> None:
    """Raises _Stays unless a pool is one of VFIO devices. `pool` has its devices on this host.

    The SR-IOV operator writes no `drivers` into its pools, so for those the host has to tell.
    """
    if _any_selector_sets(resource, "vdpaType"):
        raise _Stays("it is for vDPA")
    is_seen_on_vfio = bool(pool) and all(device.vfio for device in pool)
    if _any_selector_sets(resource, "isRdma") and not is_seen_on_vfio:
        raise _Stays("it is for RDMA")
    if on_kernel := _on_kernel_drivers(pool):
        drivers = ", ".join(sorted({device.driver or "" for device in on_kernel}))
        ids = short_list([device.id for device in on_kernel])
        raise _Stays(f"it has devices on a kernel driver ({drivers}: {ids})")
    driver_lists = [selector.get("driver", []) for selector in selectors]
    if any(named and "vfio" not in "".join(named) for named in driver_lists):
        raise _Stays("its devices are not on a VFIO driver")
    if not (pool or all(driver_lists)):
        raise _Stays("it names no driver, and this host has none of its devices to show one")
