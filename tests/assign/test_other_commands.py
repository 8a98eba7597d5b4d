"""What the other commands, the metrics and the last release make of cards on demand."""

import json

import pytest
import yaml

from tests.ondemand import (
    DEVICES,
    NIC,
    PAIR,
    Q24,
    SMALL,
    VF,
    WHOLE,
    add_l40s,
    add_nic,
    change,
    declare,
    on_demand,
)
from tests.remedies.pci import succeed
from tests.remedies.table import command
from tests.support import (
    flat,
    free_address,
    get,
    resource,
    run,
    start,
)


@pytest.mark.parametrize(
    ("declared", "said"),
    [
        (on_demand(WHOLE, {"address": NIC}, unit="function"), "`unit: function`"),
        (on_demand(VF, {"parent": NIC}, {"vfs": {"ens1f0": 2}}), "by its address or its path"),
        (on_demand(WHOLE, {"address": NIC}, fabric=True), "`fabric` or `partitions`"),
        (on_demand(WHOLE, {"address": NIC}, retainFor="a"), "cannot go with `retainFor`"),
        (on_demand(WHOLE, {"driver": "ice"}), "cannot be chosen by `driver`"),
        (on_demand(WHOLE, {"address": NIC}, {"bind": False}), "needs something to do"),
        (on_demand(SMALL, {"mdevType": "mtty-1"}), "needs something to do"),
    ],
)
def test_validate_refuses_what_cannot_go_with_on_demand(rig, declared, said):
    declare(rig, declared)
    result = command(rig, "validate", "--config", str(rig.config_file))
    assert said in flat(str(result.exception))


def test_kubevirt_and_init_know_the_resources_before_any_device_exists(rig, stepped, nic):
    add_l40s(rig, stepped)
    declare(rig)
    patch = yaml.safe_load(succeed(rig, "kubevirt").stdout)
    lists = patch["spec"]["configuration"]["permittedHostDevices"]
    assert {entry["resourceName"] for each in lists.values() for entry in each} == set(DEVICES)
    assert [entry["mdevNameSelector"] for entry in lists["mediatedDevices"]] == ["mtty-1", "mtty-2"]
    vm = succeed(rig, "kubevirt", "--vm", Q24)
    assert Q24 in vm.stdout and "Pending" not in vm.stderr
    written = yaml.safe_load(succeed(rig, "init").stdout)
    assert written["resources"] == json.loads(rig.config_file.read_text())["resources"]
    assert "# - name" not in succeed(rig, "init").stdout


def test_the_metrics_show_each_cards_use(rig, nic):
    change(rig, NIC, PAIR)
    start(rig, PAIR, f"--metrics-address={(address := free_address())}")
    text = get(address, "/metrics")[1]
    labels = f'idle="true",pci_id="8086:1592",resource="{PAIR}",state="ready",use="2 VFs"'
    assert f'vfio_dp_card_info{{address="{NIC}",assigned_by="person",{labels}}} 1.0' in text
    assert f'vfio_dp_on_demand_cards{{resource="{WHOLE}"}} 1.0' in text


def test_the_last_release_still_finds_its_own_state_beside_assignments(rig, nic, last):
    change(rig, NIC, SMALL)
    change(rig, NIC, PAIR)
    succeed(rig, "quarantine", NIC, "--reason=fan")
    declare(rig, resource(PAIR, {"parent": NIC}, prepare={"vfs": {NIC: 2}}))
    listed = json.loads(run(rig, last, "status", "-o", "json"))["devices"]
    assert [device["cause"] for device in listed if device["resource"]] == ["quarantined"] * 2
    assert b"assign" in run(rig, last, "history")
    assert run(rig, last, "prepare") == b"Nothing to do.\n"


def test_the_last_release_takes_back_a_card_of_the_hosts_unless_it_is_excluded(
    rig, host, stepped, last
):
    add_nic(rig, stepped)
    whole = resource(WHOLE, {"vendor": "8086"}, prepare=True)
    declare(rig, whole)
    succeed(rig, "prepare")
    change(rig, NIC, "--host")

    declare(rig, whole | {"exclude": [{"address": NIC}]})
    run(rig, last, "prepare")
    assert host.driver(NIC) == "ice"
    declare(rig, whole)
    run(rig, last, "prepare")
    assert host.driver(NIC) == "vfio-pci"


def test_a_snapshot_has_the_assignments(rig, nic):
    change(rig, NIC, PAIR)
    file = str(rig.directory / "node.tar.gz")
    succeed(rig, "snapshot", file)
    shown = json.loads(succeed(rig, "status", "--host-root", file, "-o", "json").stdout)
    assert shown["cards"][0]["assignedBy"] == "person" and shown["cards"][0]["devices"] == 2
