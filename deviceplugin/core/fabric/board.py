"""Fabric Manager's list of partitions, and the same list in terms of our GPUs.

Fabric Manager knows a GPU by its *module ID*, the number of its socket on the board. On older
boards it gives the PCI address too. On newer ones only `fabric.modules` tells which GPU that is.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Set

from msgspec import Struct

from deviceplugin.core.reasons import Reason
from deviceplugin.core.selection.resources import Fabric


class ListedPartition(Struct, frozen=True, rename="camel"):
    """One partition, as Fabric Manager lists it."""

    id: int
    is_active: bool
    modules: tuple[int, ...]
    addresses: tuple[str | None, ...]
    """The PCI address that goes with each module ID, where Fabric Manager gives one."""


class FabricReport(Struct, frozen=True, rename="camel"):
    """What we last heard from Fabric Manager."""

    listed: tuple[ListedPartition, ...] | None = None
    """Its last list, which stays while it cannot be asked. None until there has been one."""
    unreachable: Reason | None = None
    """Why the last call has given no list, if it has not."""
    failures: tuple[Reason, ...] = ()
    """Why each idle partition that is still active could not be deactivated."""


class LinkedGpus(Struct, frozen=True, rename="camel"):
    """The GPUs of ours that may be in an active partition, as the ledger notes them.

    With this we can still deactivate their partitions once `fabric` has left the configuration.
    """

    boot_id: str
    fabric: Fabric
    gpus: tuple[str, ...]


class Partition(Struct, frozen=True):
    """One partition, with the GPUs by their addresses."""

    id: int
    is_active: bool
    size: int
    gpus: frozenset[str]
    """Those of its GPUs whose addresses are known."""
    is_ours: bool
    """Whether we serve all its GPUs. If not, we cannot see who uses it, and never change it."""


class Board(Struct, frozen=True):
    """The partitions of the node's GPUs."""

    partitions: tuple[Partition, ...]
    modules: Mapping[str, int]
    """The module ID of each GPU that has exactly one, which no other GPU has."""

    def of_exactly(self, gpus: Set[str]) -> Partition | None:
        """The partition of ours that has these GPUs, and no others."""
        return next((each for each in self.partitions if each.is_ours and each.gpus == gpus), None)

    def active_on(self, gpus: Iterable[str]) -> list[Partition]:
        """The active partitions that have any of these GPUs."""
        wanted = set(gpus)
        return [each for each in self.partitions if each.is_active and each.gpus & wanted]

    def with_gpu(self, gpu: str) -> list[Partition]:
        return [each for each in self.partitions if gpu in each.gpus]


def resolve(listed: Collection[ListedPartition], fabric: Fabric, ours: Set[str]) -> Board:
    """The board that a list describes. `ours` has the GPUs whose holders we can see."""
    modules = _module_ids(listed, fabric)
    addresses = {module: address for address, module in modules.items()}
    partitions = []
    for each in listed:
        gpus = frozenset(addresses[module] for module in each.modules if module in addresses)
        is_ours = bool(gpus) and len(gpus) == len(each.modules) and gpus <= ours
        partitions.append(Partition(each.id, each.is_active, len(each.modules), gpus, is_ours))
    return Board(tuple(partitions), modules)


def _module_ids(listed: Iterable[ListedPartition], fabric: Fabric) -> dict[str, int]:
    """Each GPU's module ID. Where the list and the configuration disagree, neither is believed."""
    pairs = set(fabric.modules)
    for each in listed:
        given = zip(each.addresses, each.modules, strict=True)
        pairs.update((address, module) for address, module in given if address)
    per_address = Counter(address for address, _ in pairs)
    per_module = Counter(module for _, module in pairs)
    return {
        address: module
        for address, module in sorted(pairs)
        if per_address[address] == 1 and per_module[module] == 1
    }
