"""Carries over the SR-IOV plugin's pools of VFIO devices. Its other pools stay with it."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from deviceplugin.config.errors import ConfigError
from deviceplugin.core.devices.device import Device
from deviceplugin.core.devices.inventory import Inventory
from deviceplugin.core.selection.selectors import picks
from deviceplugin.doctor.findings import some
from deviceplugin.importers.drafts import Draft, parse_selector
from deviceplugin.importers.sriovconfig import SriovResource

_KEYS = {"vendors": "vendor", "devices": "device", "drivers": "driver", "pciaddresses": "address"}
_CLASSES = {"netDevice": "02", "accelerator": "12"}
_UNSUPPORTED = ("linkTypes", "acpiIndexes", "isRdma", "needVhostNet", "ddpProfiles", "pKeys")
_Selector = dict[str, Any]


class _Stays(Exception):
    """Why a pool stays with its plugin. Two plugins cannot serve one name, so all of it does."""


def from_sriov(draft: Draft, resources: Iterable[SriovResource], host: Inventory) -> dict[str, str]:
    """Returns the name that each of the host's devices has today, as far as the file tells."""
    devices = [d for d in host.devices.values() if not d.has_vfs]
    today: dict[str, str] = {}
    for resource in resources:
        name = f"{resource.resourceprefix or 'intel.com'}/{resource.resourcename}"
        given = resource.selectors
        theirs = (given if isinstance(given, list) else [given or {}]) or [{}]
        try:
            selectors = [s for each in theirs for s in _translate(each, resource, devices)]
            pool = [d for d in _selected(name, selectors, devices) if d.id not in today]
            today |= {device.id: name for device in pool}
            _check_is_vfio(theirs, selectors, pool)
        except _Stays as why:
            draft.left_out(name, f"{why}, so it stays with the SR-IOV plugin")
        except ConfigError as error:
            draft.left_out(name, str(error).split(": ", 2)[-1])
        else:
            _carry_over(draft, name, resource, theirs, selectors, devices)
    return today


def _carry_over(
    draft: Draft,
    name: str,
    resource: SriovResource,
    theirs: Sequence[Mapping[str, Any]],
    selectors: Sequence[_Selector],
    devices: Sequence[Device],
) -> None:
    for selector in selectors:
        without = {key: value for key, value in selector.items() if key != "driver"}
        is_exact = not without.keys().isdisjoint(["address", "vfIndex"])
        if is_exact and not _on_kernel_drivers(_selected(name, [without], devices)):
            selector = without  # so that it still matches after a reboot, before the bind
        if draft.add(name, selector) and "driver" in selector:
            draft.notes.append(
                f"{name} selects by `driver`, so `prepare` cannot bind its devices, which match "
                "only once they are bound; for that, select them by `parent` and `vfIndex`"
            )
    unknown = {key: any(each.get(key.lower()) for each in theirs) for key in _UNSUPPORTED}
    unknown |= {"excludeTopology": bool(resource.excludetopology)}
    unknown |= {"additionalInfo": bool(resource.additionalinfo)}
    for key in (key for key, is_set in unknown.items() if is_set):
        draft.left_out(f"{key} of {name}", "this plugin has nothing like it, so check the result")
    if name in draft.resources:
        draft.to_stop.append(
            f"take {name} out of the SR-IOV plugin's configuration, and restart it"
        )


def _texts(theirs: Mapping[str, Any], key: str) -> list[str]:
    value = theirs.get(key) or []
    return list(map(str, value if isinstance(value, list) else [value]))


def _translate(
    theirs: Mapping[str, Any], resource: SriovResource, devices: Sequence[Device]
) -> list[_Selector]:
    if not (pci_class := _CLASSES.get(resource.devicetype or "netDevice")):
        raise _Stays(f"a device of type {resource.devicetype} is not a VFIO device")
    selector: _Selector = {
        ours: _texts(theirs, k) for k, ours in _KEYS.items() if _texts(theirs, k)
    }
    names, roots = _by_pf(_texts(theirs, "pfnames")), _by_pf(_texts(theirs, "rootdevices"))
    if not (selector or names or roots):
        raise _Stays("none of its selectors can be translated")
    parents = _in_both(names, roots, devices) if names and roots else names or roots
    return [
        {**selector, "parent": pf, **({"vfIndex": indexes} if indexes else {}), "class": pci_class}
        for pf, indexes in parents.items()
    ] or [{**selector, "class": pci_class}]


def _by_pf(entries: Sequence[str]) -> dict[str, str]:
    """Each PF's VF indexes. That plugin heeds only the first entry for a PF."""
    found: dict[str, str] = {}
    for pf, _, indexes in (entry.partition("#") for entry in entries):
        found.setdefault(pf.lower(), indexes)
    return found


def _in_both(
    names: Mapping[str, str], roots: Mapping[str, str], devices: Sequence[Device]
) -> dict[str, str]:
    """Only the host knows which interface is which address."""
    pairs = {(name.lower(), d.parent or "") for d in devices for name in d.parent_interfaces}
    both = sorted((name, root) for name, root in pairs if name in names and root in roots)
    if not both or any(names[name] and roots[root] not in ("", names[name]) for name, root in both):
        raise _Stays("this host does not show which VFs its pfNames and rootDevices both mean")
    return {name: names[name] or roots[root] for name, root in both}


def _selected(name: str, selectors: Iterable[_Selector], devices: Sequence[Device]) -> list[Device]:
    parsed = [parse_selector(name, selector) for selector in selectors]
    return [device for device in devices if any(picks(each, device) for each in parsed)]


def _on_kernel_drivers(devices: Iterable[Device]) -> list[Device]:
    return [device for device in devices if device.driver and not device.vfio]


def _check_is_vfio(
    theirs: Sequence[Mapping[str, Any]], selectors: Sequence[_Selector], pool: Sequence[Device]
) -> None:
    """The operator writes no `drivers` into its pools, so for those the host has to tell."""
    if any(each.get("vdpatype") for each in theirs):
        raise _Stays("it is for vDPA")
    if any(each.get("isrdma") for each in theirs) and not (pool and all(d.vfio for d in pool)):
        raise _Stays("it is for RDMA")
    drivers = [selector.get("driver", []) for selector in selectors]
    if kernel := _on_kernel_drivers(pool):
        on = ", ".join(sorted({device.driver or "" for device in kernel}))
        raise _Stays(f"it has devices on a kernel driver ({on}: {some([d.id for d in kernel])})")
    if any(each and "vfio" not in "".join(each) for each in drivers):
        raise _Stays("its devices are not on a VFIO driver")
    if not (pool or all(drivers)):
        raise _Stays("it names no driver, and this host has none of its devices to show one")
