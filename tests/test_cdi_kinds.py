"""Every valid resource name gets a CDI spec that the runtimes can parse."""

import re

from tests.support import cdi_specs, config, resource, run_pod, start

# What the runtimes' parser takes for a vendor or a class. It crashes on a single character.
PART = "[A-Za-z][-A-Za-z0-9_.]*[A-Za-z0-9]"
NAMES = ["example.com/k", "k/gpu", "k/k", "example.com/kk"]


def test_a_name_with_a_part_of_one_character_gets_a_kind_without_one(rig, host):
    cards = {name: host.add(f"0{n}:00.0", group=n) for n, name in enumerate(NAMES, 1)}
    resources = (resource(name, {"address": card}, cdi=True) for name, card in cards.items())
    rig.configure(config(*resources))
    start(rig, NAMES[0])
    granted = {}
    for name, card in cards.items():
        (grant,) = rig.plugin(name).allocate([card])
        granted[name] = grant.cdi_devices[0].name

    specs = cdi_specs(host)
    assert all(re.fullmatch(f"{PART}/{PART}", spec["kind"]) for spec in specs)
    written = [f"{spec['kind']}={device['name']}" for spec in specs for device in spec["devices"]]
    assert sorted(written) == sorted(granted.values())
    assert len({spec["kind"] for spec in specs}) == len(NAMES)
    assert granted["example.com/kk"] == f"example.com/kk={cards['example.com/kk']}"
    run_pod(rig, "vm", {"k/k": [cards["k/k"]]})
