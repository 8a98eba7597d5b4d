"""The files through which others learn of our devices: CDI specs and device-info files.

The files stay when we exit, since containers restart while we are away.
"""

from collections.abc import Iterable, Iterator, Mapping

from msgspec import Struct

from deviceplugin.core import reasons
from deviceplugin.core.devices.device import Device
from deviceplugin.core.devices.inventory import Inventory
from deviceplugin.core.offers import kinds
from deviceplugin.core.offers.pools import Pools, why_not_kept
from deviceplugin.core.reasons import Reason
from deviceplugin.core.selection.resources import Api, GrantSettings
from deviceplugin.core.state.usage import Usage
from deviceplugin.host.io.paths import Paths
from deviceplugin.host.io.threads import in_thread
from deviceplugin.host.pods import cdi, devinfo
from deviceplugin.logs import ProblemLog

_KeptGrants = Mapping[tuple[str, str], GrantSettings]
"""By resource and device: the grants that pods still have, and that we would no longer make so."""


class _FileEntry(Struct, frozen=True):
    """One device of one resource that the files may have to describe."""

    resource: str
    device: Device
    settings: GrantSettings
    may_be_opened: bool
    """Whether a container may be given the device by its CDI name."""


class Artifacts:
    """Keeps the files in step with the pools, and with the grants that pods still have."""

    def __init__(self, paths: Paths) -> None:
        self._paths = paths
        self._kept: _KeptGrants = {}
        self._with_device_info: set[tuple[str, str]] = set()
        self._problems = ProblemLog("device-info files are written again")
        self.unserved_resources: Mapping[str, Reason] = {}
        """The resources whose CDI spec could not be written, so that no container could start."""

    async def update(
        self, pools: Pools, usage: Usage, host: Inventory, changed: Iterable[str] | None
    ) -> None:
        """Writes what is due. `changed` has the only devices that differ, or is None if any may."""
        kept = _kept_grants(usage, pools, host)
        if changed is None or kept != self._kept or _show_in_files(changed, pools, host):
            self.unserved_resources = await in_thread(self._write, pools, kept, host)
            self._kept = kept

    def _write(self, pools: Pools, kept: _KeptGrants, host: Inventory) -> dict[str, Reason]:
        described = list(_described(pools, kept, host))
        self._write_device_info(
            {(d.resource, d.device.id) for d in described if d.device.is_network}
        )

        nodes: dict[str, dict[str, tuple[str, ...]]] = {}
        for each in described:
            if not (each.settings.cdi and each.may_be_opened):
                continue
            kind = kinds.of(each.device)
            if found := kind.nodes_for(each.device, host, each.settings.interface):
                nodes.setdefault(each.resource, {})[kind.cdi_name(each.device)] = found
        return {
            resource: reasons.unwritable(f"the CDI spec in {cdi.DIRECTORY}", error.strerror)
            for resource, error in cdi.publish(self._paths, nodes).items()
            if resource in pools
        }

    def _write_device_info(self, wanted: set[tuple[str, str]]) -> None:
        try:
            devinfo.publish(self._paths, wanted, self._with_device_info)
        except OSError as error:
            self._problems.report(reasons.unwritable(devinfo.DIRECTORY, error.strerror))
        else:
            self._with_device_info = wanted
            self._problems.report(None)


def _show_in_files(device_ids: Iterable[str], pools: Pools, host: Inventory) -> bool:
    """Whether a change of these devices alone can make a difference to the files."""
    has_cdi = any(pool.resource.cdi for pool in pools.values())
    return any(has_cdi or i not in host.devices or host.devices[i].is_network for i in device_ids)


def _kept_grants(usage: Usage, pools: Pools, host: Inventory) -> _KeptGrants:
    served = {name: pool for name, pool in pools.items() if pool.resource.api is Api.DEVICE_PLUGIN}
    granted = [(grant.resource, i, grant.settings) for i, grant in usage.grants.items()]
    granted += [
        (resource, device_id, owner.settings[resource])
        for owner in usage.owners
        for device_id, resource in owner.given.items()
        if not owner.claim and resource in owner.settings
    ]
    kept = {}
    for resource, device_id, settings in granted:
        pool = served.get(resource)
        if not pool or device_id not in pool.offers or (settings.cdi and not pool.resource.cdi):
            kept[resource, device_id] = settings
        elif pool.offers[device_id].reason:
            # If only an edit keeps the device from new pods, the gate lets its owner restart.
            is_usable_by_owner = not why_not_kept(device_id, resource, settings, pools, host)
            if is_usable_by_owner:
                kept[resource, device_id] = settings
    return kept


def _described(pools: Pools, kept: _KeptGrants, host: Inventory) -> Iterator[_FileEntry]:
    for name, pool in pools.items():
        settings = pool.resource.grant_settings
        by_name = pool.resource.api is Api.DEVICE_PLUGIN  # a claim has a CDI spec of its own
        for offer in pool.offers.values():
            now = host.devices.get(offer.device.id) if offer.reason else None
            if now and any(member.problem for member in host.members(now)):
                # An owner can restart with a device that we cannot read, and needs its entry.
                yield _FileEntry(name, now, settings, by_name)
            elif settings.cdi or offer.device.is_network:
                yield _FileEntry(name, offer.device, settings, by_name and offer.reason is None)
    for (name, device_id), settings in kept.items():
        if device := host.devices.get(device_id):
            yield _FileEntry(name, device, settings, device.can_be_opened or bool(device.problem))
