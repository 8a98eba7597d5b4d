"""Simulated cards with several uses, and the resources that ask for those on demand."""

import json

from tests.remedies.pci import SRIOV, install_sriov_manage, succeed
from tests.support import config, flat, resource

NIC, OTHER_NIC, L40S, OTHER_L40S = (f"0000:0{bus}:00.0" for bus in (3, 4, 5, 6))
WHOLE, VF, PAIR, SMALL, LARGE = (f"a.io/{n}" for n in ("nic", "vf", "pair", "small", "large"))
GPU, Q12, Q24 = "a.io/l40s", "a.io/l40s-12q", "a.io/l40s-24q"
DEVICES = {WHOLE: 1, VF: 4, PAIR: 2, SMALL: 4, LARGE: 2, GPU: 1, Q12: 4, Q24: 2}
"""How many devices one card gives each resource."""
_NIC_ID, _L40S_ID = "8086:1592", "10de:26b9"


def on_demand(name, selector, prepare=None, **settings):
    return resource(name, selector, prepare={"onDemand": True, **(prepare or {})}, **settings)


def nic_resources(**settings):
    """The NIC's VFs have its own IDs, so a selector for either of them matches both."""
    create = {"create": {"cards": [{"id": _NIC_ID}]}}
    return [
        on_demand(WHOLE, {"id": _NIC_ID}, **settings),
        on_demand(VF, {"id": _NIC_ID}, {"vfs": {NIC: 4, OTHER_NIC: 4}}, **settings),
        on_demand(PAIR, {"id": _NIC_ID}, {"vfs": {NIC: 2, OTHER_NIC: 2}}, **settings),
        on_demand(SMALL, {"mdevType": "mtty-1"}, create, **settings),
        on_demand(LARGE, {"mdevType": "mtty-2"}, create, **settings),
    ]


def gpu_resources(**settings):
    create = {"create": {"cards": [{"id": _L40S_ID}]}}
    return [
        on_demand(Q12, {"vgpuType": "NVIDIA L40S-12Q"}, create, **settings),
        on_demand(Q24, {"vgpuType": "NVIDIA L40S-24Q"}, create, **settings),
        on_demand(GPU, {"id": _L40S_ID}, **settings),
    ]


def declare(rig, *resources):
    rig.configure(config(*(resources or [*nic_resources(), *gpu_resources()])))


def add_nic(rig, kernel, address=NIC, **more):
    """A card whose driver makes VFs, and mediated devices of two types."""
    rig.host.add(address, _NIC_ID, group=int(address[5:7]), driver="ice", attributes=SRIOV, **more)
    kernel.defaults[address] = "ice"
    kernel.mdev_parents.add(address)
    kernel.count_ports(address)


def add_l40s(rig, kernel, address=L40S):
    rig.host.add(address, _L40S_ID, group=int(address[5:7]), driver="nvidia", attributes=SRIOV)
    kernel.defaults[address] = "nvidia"
    install_sriov_manage(rig.host)


def change(rig, card, *to):
    succeed(rig, "assign", card, *to)
    succeed(rig, "prepare")


def refusal(rig, *arguments):
    result = rig.run("assign", *arguments)
    assert result.returncode == 1, result
    return flat(result.stderr)


def status(rig):
    return json.loads(rig.run("status", "-o", "json").stdout)


def cards(rig):
    return {card["id"]: card for card in status(rig)["cards"]}


def offers(rig):
    """How many Healthy devices each resource has, as a command sees it."""
    counts = {}
    for device in status(rig)["devices"]:
        if device["resource"] and device["healthy"]:
            counts[device["resource"]] = counts.get(device["resource"], 0) + 1
    return counts


def advertised(rig):
    """How many devices kubelet has been told of for each resource, Healthy or not."""
    health = {name: rig.kubelet.health(name) for name in list(rig.kubelet.plugins)}
    return {name: len(devices) for name, devices in health.items() if devices}


def healthy(rig, name):
    return sorted(i for i, is_healthy in (rig.kubelet.health(name) or {}).items() if is_healthy)
