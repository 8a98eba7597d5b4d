"""Writes a log line for each change from one state of the node to the next."""

import logging
from collections.abc import Iterable

from deviceplugin.core.reasons import Reason
from deviceplugin.core.state.nodestate import NodeState

log = logging.getLogger(__name__)

_Health = dict[str, Reason | None]
"""Why each device is Unhealthy or withheld, by its ID. None stands for Healthy."""


def log_changes(before: NodeState, after: NodeState) -> None:
    """Logs the resources that have come or gone, changes of health, and owners that have left."""
    if after.config.undecided and not before.config.undecided:
        log.warning(
            "resources with a nodeSelector wait for this node's labels, which need --cluster"
        )
    for resource in before.pools.keys() - after.pools.keys():
        log.info("%s is no longer served", resource, extra={"resource": resource})
    for resource, pool in after.pools.items():
        is_unchanged = before.pools.get(resource) is pool and before.withheld == after.withheld
        if not is_unchanged:
            _log_pool(resource, before, after)

    remaining_pods = {owner.pod for owner in after.usage.owners}
    for owner in before.usage.owners:
        if owner.pod not in remaining_pods:
            log.info("%s has let go of %s", owner, ", ".join(owner.given))


def _log_pool(resource: str, before: NodeState, after: NodeState) -> None:
    """Logs the changes among the devices of a resource that is served now."""
    device_ids = _possibly_changed(resource, before, after)
    old = _health(before, resource, device_ids)
    new = _health(after, resource, device_ids)
    if resource not in before.pools:
        healthy = sum(reason is None for reason in new.values())
        fields = {"resource": resource}
        log.info("%s has %d devices, %d healthy", resource, len(new), healthy, extra=fields)
        # As if all had been Healthy, so that only the others get a line of their own.
        old = dict.fromkeys(after.pools[resource].offers)
    if old == new:
        return
    for device_id in old.keys() - new.keys():
        _log_device(logging.INFO, resource, device_id, "no longer advertised")
    for device_id, reason in new.items():
        if device_id in old and old[device_id] == reason:
            continue
        if reason is None:
            _log_device(logging.INFO, resource, device_id, "Healthy")
        elif reason.is_routine_hold:
            _log_device(logging.INFO, resource, device_id, f"withheld: {reason}")
        else:
            _log_device(logging.WARNING, resource, device_id, f"Unhealthy: {reason}")


def _possibly_changed(resource: str, before: NodeState, after: NodeState) -> list[str]:
    """The devices whose health is worth comparing, each once. In a large pool they are few."""
    old = before.pools[resource].offers if resource in before.pools else {}
    new = after.pools[resource].offers
    replaced = [device_id for device_id, offer in new.items() if offer is not old.get(device_id)]
    removed = old.keys() - new.keys()
    return list(dict.fromkeys([*replaced, *before.withheld, *after.withheld, *removed]))


def _health(state: NodeState, resource: str, device_ids: Iterable[str]) -> _Health:
    """The health of these devices, less the ones that the resource does not offer."""
    offers = state.pools[resource].offers if resource in state.pools else {}
    return {
        device_id: offers[device_id].reason or state.withheld.get(device_id)
        for device_id in device_ids
        if device_id in offers
    }


def _log_device(level: int, resource: str, device_id: str, what: str) -> None:
    fields = {"resource": resource, "device": device_id}
    log.log(level, "%s: %s is %s", resource, device_id, what, extra=fields)
