"""The VMs that could no longer start after a patch.

KubeVirt looks at `permittedHostDevices` whenever it makes a VM's pod, and leaves a running VM
alone. So the harm would show only at a VM's next start, perhaps weeks later. A patch can do it in
three ways:

- It leaves a name unlisted. That is nearly always because it creates `permittedHostDevices`, which
  turns the check of names on.
- It takes over an entry of KubeVirt's own plugin, for devices that this plugin will not serve.
- It creates `permittedHostDevices` on KubeVirt 1.8, which then refuses `hostDevices` by claim.
"""

import json
import shlex
from collections.abc import Iterable, Iterator, Sequence

from msgspec import Struct

from deviceplugin.core.reasons import Cause, Reason
from deviceplugin.core.selection.selectors import mdev_spelling
from deviceplugin.doctor.findings import short_list
from deviceplugin.kubevirt import checks, patching, permits
from deviceplugin.kubevirt.permits import MDEV, PCI, Entry, KubeVirtSettings
from deviceplugin.kubevirt.supply import NodeSupply, Supply


class VmDevices(Struct, frozen=True):
    """The devices that one VM asks for."""

    vm: str
    """The VM, as `namespace/name`."""
    names: frozenset[str]
    """Each `deviceName` under its `gpus` and `hostDevices`."""
    has_claimed_host_device: bool = False
    node: str | None = None
    """Where the VM runs. None if it does not."""


def is_possible(before: KubeVirtSettings, after: KubeVirtSettings) -> bool:
    """Whether the patch could stop any VM at all. If not, nobody needs the right to list them."""
    if before.permitted is None:
        return after.permitted is not None
    listed = {entry["resourceName"] for entries in before.permitted.values() for entry in entries}
    return bool(_unlisted(listed, before, after) or patching.taken_over(before, after))


def reasons(
    supply: Supply, before: KubeVirtSettings, after: KubeVirtSettings, vms: Sequence[VmDevices]
) -> Iterator[Reason]:
    """A reason for each way in which the patch would stop some of these VMs."""
    taken_over = patching.taken_over(before, after)
    for name in taken_over:
        stranded = [vm for vm in vms if name in vm.names and not _goes_on(vm, name, supply, before)]
        if stranded:
            yield _loses_its_plugin(name, stranded, before)

    asked_for = {name for vm in vms for name in vm.names}.difference(taken_over)
    if unlisted := _unlisted(asked_for, before, after):
        yield _not_listed(unlisted, [vm for vm in vms if vm.names.intersection(unlisted)])

    by_claim = [vm for vm in vms if vm.has_claimed_host_device]
    if by_claim and checks.refuses_claims(after) and not checks.refuses_claims(before):
        problem = (
            f"the patch would keep {_listed(by_claim)} from starting, since KubeVirt 1.8 refuses "
            "`hostDevices` that come by a claim once permittedHostDevices exists"
        )
        yield Reason(Cause.OTHER_PLUGIN, problem, "upgrade KubeVirt to 1.9 first")


def _unlisted(names: Iterable[str], before: KubeVirtSettings, after: KubeVirtSettings) -> list[str]:
    """The names that a VM may ask for before the patch, and not after it."""
    permitted = (name for name in names if checks.is_permitted(name, before))
    return sorted(name for name in permitted if not checks.is_permitted(name, after))


def _goes_on(vm: VmDevices, name: str, supply: Supply, before: KubeVirtSettings) -> bool:
    """Whether this plugin will give the VM what KubeVirt's own gives it under that name."""
    if any(resource.needs_claim for resource in supply.resources() if resource.name == name):
        return False
    theirs = _built_in(name, before)
    if _bundles_usb(theirs):
        return False
    selectors = (_as_our_selector(kind, entry, before) for kind, entry in theirs)
    if all(_selects_all(supply, name, key, value) for key, value in selectors):
        return True

    def takes_over(node: NodeSupply) -> bool:
        devices = node.devices(name)
        has_theirs = any(before.taken_by(kind, entry, devices) for kind, entry in theirs)
        return has_theirs or (bool(devices) and name in node.offered_today)

    return any(takes_over(node) for node in supply.nodes if vm.node in (None, node.name))


def _built_in(name: str, cluster: KubeVirtSettings) -> list[tuple[str, Entry]]:
    """The entries by which KubeVirt's own plugin serves a name, each with the key of its list."""
    return [(kind, e) for kind, e in cluster.built_in_entries() if e["resourceName"] == name]


def _bundles_usb(entries: Iterable[tuple[str, Entry]]) -> bool:
    """Whether an entry gives a VM several USB devices as one, which no resource of ours can do."""
    return any(len(permits.usb_ids(entry)) > 1 for _, entry in entries)


def _as_our_selector(kind: str, entry: Entry, cluster: KubeVirtSettings) -> tuple[str, str]:
    """The key and the value by which our configuration selects the devices of an entry."""
    if kind == PCI:
        return "id", cluster.selector(kind, entry).lower()
    if kind == MDEV:
        return "mdevType", cluster.selector(kind, entry)
    return "usbId", min(permits.usb_ids(entry), default="")


def _selects_all(supply: Supply, name: str, key: str, value: str) -> bool:
    """Whether the configuration alone shows that every device with this value gets that name."""
    spelling = mdev_spelling(value) if key == "mdevType" else value
    for resource in supply.resources():
        not_narrowed = (selector for selector in resource.selectors if selector.keys() == {key})
        if not any(spelling in selector[key] for selector in not_narrowed):
            continue
        if resource.name != name:
            return False  # a device goes to the first resource that selects it
        if "*" in resource.nodes and not resource.node_selector:
            return True
    return False


def _loses_its_plugin(name: str, vms: Sequence[VmDevices], before: KubeVirtSettings) -> Reason:
    problem = (
        f"the patch would keep {_listed(vms)} from starting, since it stops KubeVirt's own plugin "
        f"for {name}, and this plugin is not known to serve those devices in its place"
    )
    remedy = "give our resource another name"
    theirs = _built_in(name, before)
    if not _bundles_usb(theirs):
        selectors = [dict([_as_our_selector(kind, entry, before)]) for kind, entry in theirs]
        resource = json.dumps({"name": name, "selectors": selectors})
        remedy += f"; or to serve those devices, make `{resource}` the first of your resources"
    return Reason(Cause.OTHER_PLUGIN, problem, remedy)


def _not_listed(names: Sequence[str], vms: Sequence[VmDevices]) -> Reason:
    problem = (
        f"the patch would keep {_listed(vms)} from starting, since KubeVirt would then refuse "
        f"{short_list(names)}, which permittedHostDevices would not list"
    )
    flags = shlex.join(f"--also={name}" for name in names)
    return Reason(Cause.OTHER_PLUGIN, problem, f"to permit those too, add `{flags}`")


def _listed(vms: Sequence[VmDevices]) -> str:
    names = sorted({vm.vm for vm in vms})
    return f"{'the VM' if len(names) == 1 else 'the VMs'} {short_list(names)}"
