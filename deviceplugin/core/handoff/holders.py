"""Holders."""

from msgspec import Struct

from deviceplugin.core.devices.inventory import Inventory
from deviceplugin.core.handoff import holderreasons
from deviceplugin.core.pods.owners import Owner
from deviceplugin.core.pods.processes import Process, Processes
from deviceplugin.core.pods.scans import RivalClaim
from deviceplugin.core.reasons import Reason
from deviceplugin.core.state.usage import Usage


class HolderScan(Struct, frozen=True):
    began: float
    inventory: Inventory
    processes: Processes


class Holders(Struct, frozen=True):
    device_id: str
    owners: tuple[Owner, ...]
    processes: tuple[Process, ...]
    rival: RivalClaim | None

    @property
    def reason(self) -> Reason | None:
        """None if the device is free."""
        if self.owners:
            return holderreasons.owned(self.device_id, self.owners[0])
        if self.rival:
            return holderreasons.claimed_elsewhere(self.device_id, self.rival)
        return (
            holderreasons.held_by_processes(self.device_id, self.processes)
            if self.processes
            else None
        )


def of(device_id: str, usage: Usage, inventory: Inventory) -> Holders:
    around = sorted(scope(device_id, inventory))
    owners = (*{id(o): o for i in around for o in usage.owners_by_device.get(i, ())}.values(),)
    processes = (*dict.fromkeys(p for i in around for p in usage.processes.get(i, ())),)
    rival = next(filter(None, map(usage.rival_claims.get, around)), None)
    return Holders(device_id, owners, processes, rival)


def scope(device_id: str, inventory: Inventory) -> set[str]:
    """Whoever reaches one of these has the device: a PF controls the VFs made on it since."""
    return {*inventory.reach(device_id), *inventory.parents(device_id)}
