"""Changes of health become Events on the Node, and long waits and faults Events on the pod."""

import asyncio
import time
from collections.abc import Callable, Iterator, Mapping

from deviceplugin.core.names import PROGRAM, printable, timestamp
from deviceplugin.core.reasons import Reason
from deviceplugin.core.state.nodestate import NodeState
from deviceplugin.doctor.findings import some
from deviceplugin.fleet.nodereport import FAULT_EVENT, WAIT_EVENT
from deviceplugin.kube.client import ApiClient, ClusterError, Json
from deviceplugin.node.node import Node

_SETTLE_SECONDS = 0.5
_PAUSE_SECONDS = 5
"""After any Event, so that a device that flaps cannot flood the server."""
_MAX_MESSAGE = 1000


class Events:
    def __init__(self, node: Node, api: ApiClient) -> None:
        self._node = node
        self._api = api
        self._troubles: Mapping[str, Reason] = {}
        self._waits: set[tuple[str, str]] = set()
        self._broken: set[tuple[str, Reason]] = set()

    async def run(self, worked: Callable[[], None]) -> None:
        async for _ in self._node.states.follow():
            await asyncio.sleep(_SETTLE_SECONDS)
            state, name = self._node.state, self._node.settings.node_name
            troubles, waits = (
                _troubles(state),
                [w for w in state.usage.waits if w.refused and w.name],
            )
            # Kubelet gives its name as the UID, and `kubectl describe node` looks for that.
            events = [
                ({"kind": "Node", "name": name, "uid": name}, *e)
                for e in self._changes(troubles, state)
            ]
            for wait in (each for each in waits if (each.pod, each.problem) not in self._waits):
                events.append((_pod(wait.name, wait.pod), "Warning", WAIT_EVENT, wait.told))
            broken = dict(_broken(state))
            for key in broken.keys() - self._broken:
                events.append(broken[key])
            for event in events:
                await self._send(*event)
            self._troubles, self._waits = troubles, {(wait.pod, wait.problem) for wait in waits}
            self._broken = set(broken)
            if events:
                worked()
                await asyncio.sleep(_PAUSE_SECONDS)

    def _changes(
        self, now: Mapping[str, Reason], state: NodeState
    ) -> Iterator[tuple[str, str, str]]:
        by_cause: dict[str, list[str]] = {}
        for device_id in (i for i in now if now[i] != self._troubles.get(i)):
            by_cause.setdefault(now[device_id].cause, []).append(device_id)
        for first, *others in by_cause.values():
            also = f" (the same holds for {some(others)})" if others else ""
            yield "Warning", "DeviceUnhealthy", f"{now[first]}{also}"
        if sound := [i for i in self._troubles if i not in now and state.pool_of(i)]:
            yield "Normal", "DeviceHealthy", f"healthy again: {some(sound)}"

    async def _send(self, about: Json, kind: str, reason: str, message: str) -> None:
        now = timestamp(time.time())
        event = {
            "metadata": {"generateName": f"{about['name'][:200].rstrip('.-')}-"},
            "involvedObject": {"apiVersion": "v1", **about},
            "type": kind,
            "reason": reason,
            "message": printable(message)[:_MAX_MESSAGE],
            "source": {"component": PROGRAM, "host": self._node.settings.node_name},
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        }
        try:
            await self._api.call(
                "POST", f"/api/v1/namespaces/{about.get('namespace', 'default')}/events", event
            )
        except ClusterError as error:
            # A pod's namespace may be on its way out, which must not hold the other Events up.
            if not (about["kind"] == "Pod" and error.status in (403, 404)):
                raise


def _pod(name: str | None, uid: str) -> Json:
    namespace, _, short = (name or "").partition("/")
    return {"kind": "Pod", "namespace": namespace, "name": short, "uid": uid}


def _broken(state: NodeState) -> Iterator[tuple[tuple[str, Reason], tuple[Json, str, str, str]]]:
    """What has gone wrong with a device under its pod."""
    for owner in (owner for owner in state.usage.owners if owner.name):
        for why in filter(None, (state.why_broken(i, owner) for i in owner.given)):
            told = str(why.told_to(owner.namespace))
            yield (owner.pod, why), (_pod(owner.name, owner.pod), "Warning", FAULT_EVENT, told)


def _troubles(state: NodeState) -> dict[str, Reason]:
    """A holder or an erase comes with each pod, and is no news. A tenant can read these Events."""
    offers = (offer for pool in state.pools.values() for offer in pool.offers.values())
    return {
        o.device.id: why.told_to(None)
        for o in offers
        if (why := state.reason(o)) and not (why.is_about_holder or why.is_routine_hold)
    }
