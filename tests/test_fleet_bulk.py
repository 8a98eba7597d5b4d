"""`kubectl vfio retain` and `release` for many drives at once, and the rights that they take."""

import re

import pytest

from deviceplugin.sim.rig import until
from tests.fleet import address
from tests.kubectl import invoke, said
from tests.nvme import plug
from tests.remedies import storage
from tests.remedies.kubectlvfio import NODE, join
from tests.support import config, flat, report, resource

POOL, LASTING, REUSED = "a.io/pool", "a.io/lasting", "a.io/reused"
DRIVES = {
    "pool-new": None,
    "pool-free": "--keep-data",
    "pool-of-a": "--for=team-a",
    "pool-of-default": "--for=default",
    "lasting-new": None,
    "lasting-of-a": "--for=team-a",
    "reused": None,
    "hosts-own": None,
}
"""Each drive's serial, with the order that has been given about it."""


@pytest.fixture
def node(fleet, rig, drives):
    def serials(prefix):
        return {"serial": [serial for serial in DRIVES if serial.startswith(prefix)]}

    rig.configure(
        config(
            resource(POOL, serials("pool"), reclaimPolicy="erase"),
            resource(LASTING, serials("lasting")),
            resource(REUSED, serials("reused"), reclaimPolicy="reuse"),
        )
    )
    for number, (serial, order) in enumerate(DRIVES.items(), start=1):
        driver = "nvme" if serial == "hosts-own" else "vfio-pci"
        plug(rig.host, address(number), drives(serial), group=number, driver=driver)
        storage.read_serial(rig, address(number))
        if order:
            command = "release" if order == "--keep-data" else "retain"
            storage.succeeds(rig, command, address(number), order)
    join(fleet, rig, devices=7)
    fleet.plane.merge(f"/api/v1/nodes/{NODE}", {"metadata": {"labels": {"rack": "a"}}})


def first_goes_to_the_host(fleet, rig):
    rig.host.bind(address(1), "nvme")
    until(lambda: fleet.status(NODE)["devices"][0].get("driver") == "nvme")


def chosen(fleet, *flags):
    """The serials that a command would be about. The answer to its question is no."""
    asked = fleet.kubectl(*flags, typed="n\n")
    return set(re.findall(r"\(([a-z-]+)[,)]", flat(asked.stdout)))


def test_the_filters_narrow_each_other_and_never_reach_the_hosts_disks_or_reuse(fleet, node):
    not_free = {"pool-new", "pool-of-a", "pool-of-default"}
    expected = {
        ("--unknown",): {"pool-new", "lasting-new"},
        ("--unknown", f"--resource={POOL}"): {"pool-new"},
        (f"--resource={POOL}",): not_free,
        (f"--resource={REUSED}",): set(),
        ("--retained-for=team-a",): {"pool-of-a", "lasting-of-a"},
        ("--retained-for=team-a", f"--resource={POOL}"): {"pool-of-a"},
        ("--retained-for=team-a", "--unknown"): set(),
        ("--unknown", "-l", "rack=a"): {"pool-new", "lasting-new"},
        ("--unknown", "-l", "rack=b"): set(),
        ("-l", "rack=a"): {*not_free, "lasting-new", "lasting-of-a"},
        (NODE, "--unknown"): {"pool-new", "lasting-new"},
    }
    assert {flags: chosen(fleet, "release", "--erase", *flags) for flags in expected} == expected
    retain = "retain", "--for=team-a", f"--resource={POOL}"
    assert chosen(fleet, *retain) == {*not_free, "pool-free"}


def test_the_cluster_and_the_node_agree_on_what_selects_each_drive(fleet, rig, node):
    first_goes_to_the_host(fleet, rig)

    def selection(devices):
        return [(each["selectedBy"], each["reclaimPolicy"]) for each in devices]

    expected = [(POOL, "erase")] * 4 + [(LASTING, "retain")] * 2 + [(REUSED, "reuse")]
    assert selection(fleet.devices()) == selection(report(rig, "status").values()) == expected


def test_a_command_that_says_too_little_or_too_much_is_refused(fleet, node):
    for flags in (
        ["--erase"],
        ["--erase", NODE],
        ["--erase", "-l", ""],
        ["--erase", "--resource=", "-l", "rack=a"],
        ["--erase", NODE, address(1), "--unknown"],
        ["--forget", "--unknown"],
        ["--keep-data", "--unknown", "--wait"],
        ["--erase", "--unknown", "-y", "-o", "json"],
    ):
        assert invoke(fleet, "release", *flags).exit_code == 2, flags


def test_a_drive_that_cannot_be_reached_is_named(fleet, rig, node):
    first_goes_to_the_host(fleet, rig)
    command = "release", "--unknown", f"--resource={POOL}", "--erase"
    assert f"{address(1)} (pool-new) on {NODE} is not on VFIO" in said(fleet, *command)
    fleet.set_ready(NODE, False)
    assert "there may be more" in flat(said(fleet, *command))


@pytest.mark.parametrize(
    "order",
    [
        ("release", NODE, address(3), "--keep-data"),
        ("retain", NODE, address(3), "--for=default"),
    ],
)
def test_whoever_may_only_quarantine_cannot_hand_data_over(fleet, node, order):
    fleet.grant("ada", "operator")
    fleet.grant("cleo", "custodian")
    assert "takes the verb `handover`" in flat(fleet.kubectl(*order, "-y", "--as=ada").stderr)
    assert fleet.devices()[2]["retainedFor"] == "team-a"
    erase = fleet.kubectl("release", NODE, address(3), "--erase", "-y", "--as=cleo")
    assert "takes the verb `erase`" in flat(erase.stderr)
    assert fleet.kubectl(*order, "-y", "--as=cleo").returncode == 0
    quarantine = "quarantine", NODE, address(3), "--reason=worn", "--as=ada"
    assert fleet.kubectl(*quarantine).returncode == 0


def test_a_node_takes_more_orders_than_its_spec_has_room_for_at_once(fleet, rig):
    cards = [rig.host.add(address(number), group=number) for number in range(1, 261)]
    rig.configure(config(resource(POOL, {"id": "10de:2236"}, reclaimPolicy="retain")))
    join(fleet, rig, devices=260)
    assert invoke(fleet, "retain", NODE, *cards, "--for=team-a").exit_code == 0
    fleet.shows(NODE, retained=260)
