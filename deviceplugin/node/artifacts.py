"""The files through which others learn of our devices: CDI specs and device-info files."""

from collections.abc import Iterable, Mapping

from deviceplugin.core import reasons
from deviceplugin.core.devices.device import Device
from deviceplugin.core.devices.inventory import Inventory
from deviceplugin.core.offers import kinds
from deviceplugin.core.offers.pools import Pools
from deviceplugin.core.reasons import Reason
from deviceplugin.core.selection.resources import Api, GrantSettings, Resource
from deviceplugin.core.state.usage import Usage
from deviceplugin.host.io.paths import Paths
from deviceplugin.host.pods import cdi, devinfo
from deviceplugin.node.tasks import ProblemLog

Kept = Mapping[tuple[str, str], GrantSettings]
"""By resource and device: the grants that pods have, and that we would no longer make so."""


def kept_for(usage: Usage, pools: Pools) -> Kept:
    served = {n: p for n, p in pools.items() if p.resource.api is Api.DEVICE_PLUGIN}
    granted = [(grant.resource, i, grant.settings) for i, grant in usage.grants.items()]
    granted += [
        (name, i, owner.settings[name])
        for owner in usage.owners
        for i, name in owner.given.items()
        if not owner.claim and name in owner.settings
    ]
    return {
        (name, i): settings
        for name, i, settings in granted
        if not (
            (pool := served.get(name)) and i in pool.offers and pool.resource.cdi >= settings.cdi
        )
    }


def are_touched(pools: Pools, device_ids: Iterable[str], host: Inventory) -> bool:
    """Whether a change of these devices alone can show in the files."""
    devices = map(host.devices.get, device_ids)
    return any(p.resource.cdi for p in pools.values()) or any(
        not d or d.is_network for d in devices
    )


class Artifacts:
    """They stay when we exit, since containers restart while we are away."""

    def __init__(self, paths: Paths) -> None:
        self._paths = paths
        self._described: set[tuple[str, str]] = set()
        self._problems = ProblemLog("device-info files are written again")

    def write(self, pools: Pools, kept: Kept, inventory: Inventory) -> dict[str, Reason]:
        """Returns the resources whose containers could not be created without them."""
        network: set[tuple[str, str]] = set()
        nodes: dict[str, dict[str, tuple[str, ...]]] = {}

        def add(
            name: str, device: Device, settings: GrantSettings | Resource, usable: bool
        ) -> None:
            if device.is_network:
                network.add((name, device.id))
            if settings.cdi and usable:
                found = (kind := kinds.of(device)).nodes_for(device, inventory, settings.interface)
                if found:
                    nodes.setdefault(name, {})[kind.cdi_name(device)] = found

        for name, pool in pools.items():
            by_name = pool.resource.api is Api.DEVICE_PLUGIN  # a claim has a CDI spec of its own
            for offer in pool.offers.values():
                now = offer.reason and inventory.devices.get(offer.device.id)
                # An owner can restart with a device that we cannot read, and needs its entry.
                if now and any(member.problem for member in inventory.members(now)):
                    add(name, now, pool.resource, by_name)
                else:
                    add(name, offer.device, pool.resource, by_name and offer.reason is None)
        for (name, device_id), settings in kept.items():
            if device := inventory.devices.get(device_id):
                add(name, device, settings, device.is_passed or bool(device.problem))

        try:
            devinfo.publish(self._paths, network, self._described)
            self._described = network
            self._problems.report(None)
        except OSError as error:
            self._problems.report(reasons.unwritable(devinfo.DIRECTORY, error.strerror))
        return {
            resource: reasons.unwritable(f"the CDI spec in {cdi.DIRECTORY}", error.strerror)
            for resource, error in cdi.publish(self._paths, nodes).items()
            if resource in pools
        }
