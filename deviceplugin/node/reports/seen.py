"""Writes the `SeenDevices` document, by which the commands know a device that has vanished."""

import asyncio
from contextlib import suppress

from deviceplugin.core.devices import lastseen
from deviceplugin.core.reasons import Refused
from deviceplugin.core.state.nodestate import NodeState
from deviceplugin.host.io.threads import in_thread
from deviceplugin.store.directory import Store
from deviceplugin.store.documents import SeenDevices

_KUBELET_FIRST_SECONDS = 0.02
"""The thread that goes through the devices would otherwise compete with the message to kubelet."""


class SeenKeeper:
    """Knows the last device at each address. It reads its file when it is made, which can block."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self.devices = store.load_or_empty(SeenDevices).devices
        self._stored = self.devices
        self._last: NodeState | None = None

    async def keep_up(self, state: NodeState) -> None:
        """Takes in the state's devices. A write that fails is tried again with the next state."""
        last, self._last = self._last, state
        if not last or state.inventory is not last.inventory or state.config is not last.config:
            await asyncio.sleep(_KUBELET_FIRST_SECONDS)
            await in_thread(self._update, state)
        elif self._stored is not self.devices:
            await in_thread(self._save)

    def _update(self, state: NodeState) -> None:
        self.devices = lastseen.updated(self.devices, state.inventory, _of_interest(state))
        self._save()

    def _save(self) -> None:
        document = SeenDevices(devices=self.devices)
        with suppress(Refused):  # a full disk shows with the ledger
            if self.devices != self._stored or self._store.is_missing(document):
                self._store.save(document)
            self._stored = self.devices


def _of_interest(state: NodeState) -> set[str]:
    """The devices that are meant for passthrough, and all whose quarantine would cover one."""
    host = state.inventory
    found = {device.id for device in host.devices.values() if state.concerns(device)}
    found.update(*[host.parents(device_id) for device_id in found])
    return {member for device_id in found for member in host.member_ids(device_id)}
