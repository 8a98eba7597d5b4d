"""`doctor`'s checks of where one tenant's drive is in another's way, or soon will be."""

import json
import shlex
from collections.abc import Iterator

from deviceplugin.core import names
from deviceplugin.core.devices.inventory import Inventory
from deviceplugin.core.offers.pools import Pool
from deviceplugin.core.retention.records import DataState
from deviceplugin.core.selection.resources import Policy
from deviceplugin.core.state import strangers
from deviceplugin.core.state.hostfacts import HostFacts
from deviceplugin.core.state.strangers import StrangerWait
from deviceplugin.doctor.findings import FAULT, WARNING, Finding
from deviceplugin.doctor.retentionchecks import lasting_selector, resource_name_for_drive

STRANGER = "stranger"
"""The code of the finding about a pod that waits at another namespace's device."""
_YAML_WORDS = "y", "n", "yes", "no", "on", "off", "true", "false", "null"


def examine(host: HostFacts) -> Iterator[Finding]:
    """The findings of every check in this module."""
    yield from _waiting_strangers(host)
    yield from _retained_in_erase_pools(host)


def _waiting_strangers(host: HostFacts) -> Iterator[Finding]:
    for stranger in strangers.waiting(host.state):
        problem = (
            f"pod {stranger.pod} can never start, since {stranger.device} is kept for the "
            f"namespace {stranger.kept_for}. While it waits, no VM of {stranger.kept_for} gets it"
        )
        if stranger.others:
            problem += f", and no other pod gets its {stranger.others_in_words}"
        remedy = _remedy_by_stopping(stranger.pod)
        if pool := host.state.pool_of(stranger.device):
            remedy += f"; {_remedy_for_next_time(stranger, pool, host.state.inventory)}"
        yield Finding(FAULT, STRANGER, problem, remedy, stranger.device)


def _remedy_by_stopping(pod: str) -> str:
    """How to be rid of a pod. KubeVirt would only replace one of its own that is deleted."""
    namespace, _, name = pod.partition("/")
    if vm := names.vm_of_launcher(name):
        return f"stop its VM with `virtctl stop {vm} -n {namespace}`"
    delete = shlex.join(["kubectl", "delete", "pod", name, "-n", namespace])
    return f"stop its VM, or whatever else would make it anew, and run `{delete}`"


def _remedy_for_next_time(stranger: StrangerWait, pool: Pool, host: Inventory) -> str:
    """The edit that keeps strangers from being scheduled for this device at all."""
    resource, device = pool.resource, pool.offers[stranger.device].device
    if resource.retain_for:
        return "the chart's admission policy refuses any new pod like it"
    line = f"retainFor: {_as_yaml(stranger.kept_for)}"
    if resource.reclaim_policy is not Policy.ERASE and len(pool.offers) == 1:
        return (
            f"to keep strangers out, write `{line}` in the resource {resource.name}, "
            "unless other nodes serve that name to other tenants"
        )
    own: dict[str, object] = {
        "name": resource_name_for_drive(resource.name, device, host),
        "selectors": [lasting_selector(device, host)],
    }
    if resource.prepare:  # or the drive would stay on the host's driver after the next boot
        own["prepare"] = True
    return (
        f"to keep strangers out, put `{json.dumps(own)}` before the resource {resource.name}, "
        f"add `{line}` to it, and have the VM of {stranger.kept_for} ask for that name"
    )


def _as_yaml(namespace: str) -> str:
    """A namespace as it has to be typed in Helm's values, where `123` and `no` are not text."""
    is_plain = namespace[0].isalpha() and namespace not in _YAML_WORDS
    return namespace if is_plain else json.dumps(namespace)


def _retained_in_erase_pools(host: HostFacts) -> Iterator[Finding]:
    """A pool is open to all tenants, but has drives that are retained, as after a change of policy.

    Kubelet is steered to the free drives. Once those are taken, a stranger gets a retained one.
    """
    for name, pool in host.state.pools.items():
        if pool.resource.reclaim_policy is not Policy.ERASE:
            continue
        command = shlex.join(["kubectl", "vfio", "release", "--resource", name, "--erase"])
        for device_id in pool.offers:
            standing = host.notes(device_id).standing
            if not (standing and standing.retention.state is DataState.RETAINED):
                continue
            if standing.is_unerasable or standing.data_of == pool.resource.retain_for:
                continue  # another check tells of the first, and the second is in nobody's way
            problem = (
                f"{name} is to be erased between tenants, but {device_id} is retained for "
                f"{standing.data_of}, so another namespace's pod would wait for it for ever"
            )
            remedy = f"if that data may be destroyed, run `{command}`"
            yield Finding(WARNING, "erase-pool", problem, remedy, device_id)
