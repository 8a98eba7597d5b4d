"""One log line for each change from one state to the next."""

import logging
from collections.abc import Iterable

from deviceplugin.core.reasons import Reason
from deviceplugin.core.state.nodestate import NodeState

log = logging.getLogger(__name__)


def log_changes(before: NodeState, after: NodeState) -> None:
    if after.config.undecided and not before.config.undecided:
        log.warning(
            "resources with a nodeSelector wait for this node's labels, which need --cluster"
        )
    for name in before.pools.keys() - after.pools.keys():
        log.info("%s is no longer served", name, extra={"resource": name})
    for name, pool in after.pools.items():
        if before.pools.get(name) is pool and before.withheld == after.withheld:
            continue
        earlier = before.pools[name].offers if name in before.pools else {}
        differing = [i for i, offer in pool.offers.items() if offer is not earlier.get(i)]
        ids = dict.fromkeys(
            [*differing, *before.withheld, *after.withheld, *earlier.keys() - pool.offers.keys()]
        )
        was, now = _health(before, name, ids), _health(after, name, ids)
        if name not in before.pools:
            healthy = sum(reason is None for reason in now.values())
            log.info(
                "%s has %d devices, %d healthy", name, len(now), healthy, extra={"resource": name}
            )
            was = dict.fromkeys(pool.offers)  # so that only the unhealthy ones get a line
        if was == now:
            continue
        for device_id in was.keys() - now.keys():
            _log(logging.INFO, name, device_id, "no longer advertised")
        for device_id, reason in now.items():
            if reason == was.get(device_id, ...):
                continue
            if reason and reason.is_routine_hold:
                _log(logging.INFO, name, device_id, f"withheld: {reason}")
            else:
                level = logging.WARNING if reason else logging.INFO
                _log(level, name, device_id, f"Unhealthy: {reason}" if reason else "Healthy")

    holding = {owner.pod for owner in after.usage.owners}
    for owner in before.usage.owners:
        if owner.pod not in holding:
            log.info("%s has let go of %s", owner, ", ".join(owner.given))


def _health(state: NodeState, resource: str, ids: Iterable[str]) -> dict[str, Reason | None]:
    offers = state.pools[resource].offers if resource in state.pools else {}
    return {i: offers[i].reason or state.withheld.get(i) for i in ids if i in offers}


def _log(level: int, resource: str, device_id: str, what: str) -> None:
    fields = {"resource": resource, "device": device_id}
    log.log(level, "%s: %s is %s", resource, device_id, what, extra=fields)
