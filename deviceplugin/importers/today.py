"""The names under which other plugins offer this host's devices today.

A plugin tells kubelet either a device's address or the number of its IOMMU group. KubeVirt's own
plugin uses numbers, and so does NVIDIA's up to v1.4.0. A number does not say which of the group's
members is meant, so the two forms are kept apart here.
"""

import os
from collections.abc import Iterable, Mapping

from msgspec import Struct

from deviceplugin.core.devices.device import Device
from deviceplugin.core.devices.inventory import Inventory
from deviceplugin.core.handoff import adoption
from deviceplugin.core.state.hostfacts import HostFacts
from deviceplugin.host.pods.kubelet import served_by_us
from deviceplugin.look import kubeletfacts
from deviceplugin.look.settings import Settings

NVIDIA_DOMAIN = "nvidia.com/"


class NamesToday(Struct, frozen=True):
    """Other plugins' resource names for this host's devices."""

    by_device: Mapping[str, str] = {}
    by_group: Mapping[int | None, frozenset[str]] = {}
    """The names under which each IOMMU group is offered by its number."""
    ours: frozenset[str] = frozenset()
    """The configured names that `serve` has taken over here, so that they are no other plugin's."""

    def of(self, device: Device) -> frozenset[str]:
        """The device's name, or else the names of its group, which may be other members'."""
        if name := self.by_device.get(device.id):
            return frozenset([name])
        return self.by_group.get(device.group, frozenset())


def read(settings: Settings, seen: HostFacts, configured: Iterable[str]) -> NamesToday:
    """Asks kubelet, unless `seen` is of a snapshot. `configured` has the file's own names."""
    host = seen.state.inventory
    if not os.path.isdir(settings.machine.host_root):
        return _of_snapshot(seen.state.usage.rival_offers, host)

    # `seen` takes every configured name for ours. But a file that `init` has written on another
    # node has names that the other plugin still serves here.
    kubelet = kubeletfacts.read(settings.machine, ours=())
    by_device: dict[str, str] = {}
    by_group: dict[int | None, frozenset[str]] = {}
    # Kubelet lists no unhealthy device as offered, though a VM may still have it.
    for name, their_id in sorted(kubelet.rival_offers | kubelet.rival_grants):
        members = host.present(adoption.aliases([their_id], host))
        if their_id in host.devices:
            by_device[their_id] = name
        elif members and (name in kubelet.by_group_number or _may_be_nvidias(name, members)):
            group = members[0].group
            by_group[group] = by_group.get(group, frozenset()) | {name}
    ours = served_by_us(settings.machine, set(configured))
    return NamesToday(by_device, by_group, frozenset(ours))


def is_bound_nvidia(device: Device) -> bool:
    """Whether the device is of the kind that NVIDIA's plugin serves."""
    return device.vfio and (device.pci_id or "").startswith("10de:")


def _may_be_nvidias(name: str, members: Iterable[Device]) -> bool:
    """Whether NVIDIA's plugin may offer this group. A restart of kubelet deletes its socket."""
    return name.startswith(NVIDIA_DOMAIN) and any(map(is_bound_nvidia, members))


def _of_snapshot(offers: Mapping[str, str], host: Inventory) -> NamesToday:
    """The names in a snapshot, which has each group's name on all of the group's members."""
    by_device = dict(offers)
    by_group: dict[int | None, frozenset[str]] = {}
    for group in host.groups.values():
        members = host.present(member for member in group.members if member in offers)
        names = frozenset(offers[member.id] for member in members)
        # No plugin that goes by addresses gives a GPU and its audio one name.
        if len(names) == 1 and len({member.pci_id for member in members}) > 1:
            by_group[members[0].group] = names
            for member in members:
                del by_device[member.id]
    return NamesToday(by_device, by_group)
