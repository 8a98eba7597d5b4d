"""What Fabric Manager's partitions mean for a node's offers and for its running pods."""

from collections.abc import Collection, Iterable, Iterator, Mapping

from msgspec.structs import replace

from deviceplugin.core.devices.inventory import Inventory
from deviceplugin.core.fabric import fabricreasons
from deviceplugin.core.fabric.board import Board, FabricReport, resolve
from deviceplugin.core.offers.pools import Pools
from deviceplugin.core.pods.owners import Owner
from deviceplugin.core.reasons import Reason
from deviceplugin.core.selection.resources import Config, Fabric
from deviceplugin.core.state.usage import Usage


def settings(config: Config, usage: Usage) -> Fabric | None:
    """The node's `fabric`, from all its resources. None if we have no business with one.

    What was granted or linked under that key keeps it, after it has left the configuration.
    """
    configured = [resource.fabric for resource in config.resources if resource.fabric]
    granted = _granted_under(usage)
    earlier = list(granted.values())
    if usage.linked:
        earlier.insert(0, usage.linked.fabric)
    if not (configured or earlier):
        return None

    modules = {pair for fabric in configured for pair in fabric.modules}
    still_needed = {*granted, *(usage.linked.gpus if usage.linked else ())}
    for address, module in (pair for fabric in earlier for pair in fabric.modules):
        is_settled = any(address == known or module == its_module for known, its_module in modules)
        if not is_settled and (address in still_needed or not configured):
            modules.add((address, module))
    first = (configured or earlier)[0]
    return replace(first, modules=tuple(sorted(modules)))


def _granted_under(usage: Usage) -> dict[str, Fabric]:
    """The GPUs that pods have or were granted under `fabric`, each with that key as it was then."""
    found = {i: grant.settings.fabric for i, grant in usage.grants.items() if grant.settings.fabric}
    for owner in usage.owners:
        for resource, granted in owner.settings.items():
            if granted.fabric:
                given = (i for i, given_as in owner.given.items() if given_as == resource)
                found.update(dict.fromkeys(given, granted.fabric))
    return found


def offered(pools: Pools) -> list[str]:
    """The GPUs of the resources that have `fabric`."""
    return [gpu for pool in pools.values() if pool.resource.fabric for gpu in pool.offers]


def our_gpus(inventory: Inventory, pools: Pools, usage: Usage) -> set[str]:
    """The GPUs whose partitions are ours to change. Off VFIO, we would not see who uses one."""
    served = {*offered(pools), *_granted_under(usage), *(usage.linked.gpus if usage.linked else ())}
    return {device.id for device in inventory.present(served) if device.vfio}


def board(inventory: Inventory, config: Config, pools: Pools, usage: Usage) -> Board | None:
    """The board by Fabric Manager's last list. None without `fabric`, or until there is a list."""
    if not usage.fabric or usage.fabric.listed is None:
        return None
    if not (fabric := settings(config, usage)):
        return None
    return resolve(usage.fabric.listed, fabric, our_gpus(inventory, pools, usage))


def withheld(pools: Pools, usage: Usage, listed: Board | None) -> dict[str, Reason]:
    """The offered GPUs for which we could activate no partition, each with the reason.

    A GPU that has an owner is not among them, since its pod has to outlast a restart of kubelet.
    """
    found = {}
    for gpu in offered(pools):
        has_owner = gpu in usage.holders.owners_by_device
        if not has_owner and (reason := _why_not_linkable(gpu, usage.fabric, listed)):
            found[gpu] = reason
    return found


def _why_not_linkable(gpu: str, report: FabricReport | None, listed: Board | None) -> Reason | None:
    if listed is None:
        return (report and report.unreachable) or fabricreasons.not_asked_yet()
    if gpu not in listed.modules:
        return fabricreasons.no_module_id(gpu)
    for partition in listed.active_on([gpu]):
        if not partition.is_ours:
            return fabricreasons.active_with_others(partition)
    if not any(partition.is_ours for partition in listed.with_gpu(gpu)):
        return fabricreasons.in_no_partition(gpu, listed.modules[gpu])
    return None


def troubles(
    inventory: Inventory, pools: Pools, usage: Usage, listed: Board | None
) -> Mapping[str, Reason]:
    """What is wrong with the partition of each GPU that a running pod has."""
    if listed is None or not usage.fabric or usage.fabric.unreachable:
        return {}  # an old list says nothing of what is active now
    ours = our_gpus(inventory, pools, usage) & listed.modules.keys()
    pods = dict(_running_pods(let_in(usage.owners, usage.waiting), inventory.boot_id))
    found = {}
    for gpu in sorted(ours & pods.keys()):
        active = listed.active_on([gpu])
        if not active:
            found[gpu] = fabricreasons.not_linked(gpu)
        elif len({pods[each] for each in active[0].gpus if each in pods}) > 1:
            found[gpu] = fabricreasons.links_two_pods(active[0])
    return found


def let_in(owners: Iterable[Owner], waiting: Collection[str]) -> tuple[Owner, ...]:
    """The owners that may have started. After our restart, a pod at the gate is adopted too.

    Two such pods would otherwise keep each other from an active partition that neither has used.
    """
    return tuple(owner for owner in owners if owner.pod not in waiting)


def _running_pods(owners: Iterable[Owner], boot_id: str) -> Iterator[tuple[str, str]]:
    """Each device with the pod that may be using it. A claim can keep a device through a reboot."""
    for owner in owners:
        if not (owner.presumed or owner.has_left(boot_id)):
            yield from ((device_id, owner.pod) for device_id in owner.given)
