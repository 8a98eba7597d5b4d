"""`nodeSelector`, repeated names, `expect` and `validate`, none of which needs a cluster."""

import json

import msgspec
import pytest

from deviceplugin.core.holds import Hold, HoldKind
from deviceplugin.core.selection.resources import Config
from deviceplugin.core.state import history
from deviceplugin.core.state.devicenotes import with_holds
from deviceplugin.core.state.hostfacts import DeviceDetails, HostFacts, UsageScan
from deviceplugin.core.state.usage import Usage
from deviceplugin.fleet import nodereport
from deviceplugin.look.facts import state_with
from deviceplugin.sim.rig import until
from tests.decisions import hosts
from tests.support import GPUS, TOP, config, flat, free_address, get, helm, report, resource, start

A, B = "0000:01:00.0", "0000:02:00.0"
POOL = resource("a.io/pool", {"address": A}, nodeSelector={"pool": "vGPU"}, prepare=True)
REST = resource(GPUS, {"id": "10de:2236"})


def served(rig, *options):
    return {i: each["resource"] for i, each in report(rig, "list", *options).items()}


def test_while_the_labels_are_unknown_nobody_gets_that_resources_devices(rig, host):
    host.add(A, group=1)
    host.add(B, group=2)
    rig.configure(config(POOL, REST))
    assert served(rig) == {A: None, B: GPUS}
    assert "labels are not known" in rig.run("doctor").stdout
    assert served(rig, "--node-label=pool=vGPU", "--node-label=a=b") == {A: "a.io/pool", B: GPUS}
    assert served(rig, "--node-label=pool=vgpu") == {A: GPUS, B: GPUS}


def test_nor_is_it_prepared_or_restored(rig, host, stepped):
    host.add(A, group=1, driver="nouveau")
    rig.configure(config(POOL))
    assert rig.run("prepare").stdout == "Nothing to do.\n"
    rig.run("prepare", "--node-label=pool=vGPU")
    assert (rig.run("prepare", "--restore").stdout, host.driver(A)) == (
        "Nothing to do.\n",
        "vfio-pci",
    )
    rig.run("prepare", "--restore", "--node-label=pool=other")
    assert host.driver(A) == "nouveau"


def test_two_entries_of_one_name_are_an_error_only_on_a_node_that_both_match(rig):
    rig.configure(config({**REST, "nodes": "node-*"}, {**REST, "nodes": "*-1"}))
    assert rig.run("validate").returncode == rig.run("list", "--node-name=node-2").returncode == 0
    result = rig.run("list")
    assert result.returncode == 2 and "both match the node node-1" in result.stderr


def test_expect_counts_quarantined_devices_and_shows_a_shortfall(rig, host):
    host.add(A, group=1)
    host.add(B, group=2)
    rig.configure(config({**REST, "expect": 2}))
    start(rig, GPUS, f"--metrics-address={(metrics := free_address())}")
    rig.run("quarantine", A, "--reason=fan")
    assert rig.run("doctor").returncode == 0
    host.remove(B)
    until(lambda: f'vfio_dp_missing_devices{{resource="{GPUS}"}} 1' in get(metrics, "/metrics")[1])
    assert "has only 1 of the 2 devices expected" in flat(rig.run("doctor").stdout)


def test_validate(rig):
    assert rig.run("validate", f"{TOP}/examples/values.yaml").returncode == 0
    result = rig.run(
        "validate", "-", typed=config({**REST, "expect": "many", "nodeSelector": {"a b": 1}})
    )
    assert result.returncode == 2 and result.stderr.count("Error: -: line 1") == 2


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({}, "needs `cluster.enabled: true`"),
        (
            {"cluster": {"enabled": True}, "prepare": {"enabled": True}},
            "needs `prepare.watch: true`",
        ),
    ],
)
def test_the_chart_refuses_a_node_selector_that_could_not_work(values, cause):
    assert cause in helm({"resources": [POOL], **values}).stderr


@pytest.mark.parametrize("quarantined", [3, 4096])
def test_a_report_of_4096_devices_stays_small_and_says_what_it_leaves_out(quarantined):
    devices = [hosts.device(f"{n // 128:04x}:{n % 128:02x}:00.0", n) for n in range(4096)]
    holds = (Hold(HoldKind.QUARANTINE, d.id, f"<{d.group}>" * 70) for d in devices[:quarantined])
    usage = Usage(notes=with_holds({}, holds))
    state = state_with(hosts.inventory(*devices), Config(serve_all=True), usage)
    past = [
        history.entry_about("change", d.id, state.inventory, 1, detail="<" * 70) for d in devices
    ]
    made = nodereport.make(
        HostFacts(state, UsageScan(usage, "", True), lambda _: DeviceDetails()),
        nodereport.NodeReport(),
        history.Past(past),
    )
    as_go_writes_it = (
        msgspec.json.encode(made).decode().replace("<", "123456").replace(">", "123456")
    )
    assert len(as_go_writes_it) < 250 << 10 and made.totals.withheld == quarantined
    assert f"{4096 - quarantined} sound free devices" in made.omitted
    assert len(json.loads(bytes(made.devices))) == quarantined or "others" in made.omitted


@pytest.mark.parametrize("label", ["pool", "=x", "==x", " =x"])
def test_a_label_needs_a_key_and_a_value(rig, label):
    result = rig.run("list", f"--node-label={label}")
    assert result.returncode == 2 and "expected KEY=VALUE" in result.stderr
