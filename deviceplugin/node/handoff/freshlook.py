"""What the gate reads of a pod's devices for itself, since the node's state may be behind."""

from collections.abc import Collection

from msgspec import Struct

from deviceplugin.core.devices.inventory import Inventory
from deviceplugin.core.handoff import holderreasons
from deviceplugin.core.pods.processes import Processes
from deviceplugin.core.reasons import Reason
from deviceplugin.core.selection.resources import Guard
from deviceplugin.core.state.nodestate import NodeState
from deviceplugin.host.devices import enabled, inventory
from deviceplugin.host.io.failures import ReadFailed
from deviceplugin.host.machine import Machine
from deviceplugin.store.locks import Lock


class FreshLook(Struct, frozen=True):
    """The units of the starting devices, as they are just now."""

    current: Inventory
    enabled: Processes = {}
    """The units that sysfs shows to be open. Left empty if every guard is the full one."""
    failure: Reason | None = None
    """Why the devices could not be read. `current` is then the host as it was last read."""


def under_lock(
    lock: Lock,
    machine: Machine,
    state: NodeState,
    starting: Collection[str],
    scope: Collection[str],
) -> FreshLook | None:
    """Takes the units' lock and reads the starting devices. None if a command has that lock.

    `scope` has all the devices through which somebody could hold the pod's.
    """
    host = state.inventory
    sees_all_processes = state.config.guards == {Guard.FULL}
    try:
        if not lock.attempt():
            return None
        opened = {} if sees_all_processes else enabled.scan(machine, host, scope)
        return FreshLook(inventory.look_again(machine, host, starting), opened)
    except ReadFailed as error:
        return FreshLook(host, failure=holderreasons.could_not_tell(starting, error))
