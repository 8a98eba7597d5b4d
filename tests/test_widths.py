"""Every table and every `--help` fits 80 columns, and loses nothing that a user has to type."""

import re

import click
import pytest
from click.testing import CliRunner

from deviceplugin import cli
from deviceplugin.cli import history, kubectl, output
from deviceplugin.sim.rig import until
from tests import usb
from tests.support import config, flat, resource

NODE = "ip-10-120-33-107.eu-central-1.compute.internal"
POD = "virt-launcher-windows-server-2022-render-worker-04-x7k2p"
GPU, DRIVE, ABSENT, PARENT = "0000:c1:00.0", "10000:e1:00.0", "0000:e2:00.0", "0000:07:00.0"
MDEV = "f715f63c-0d00-4007-9c5a-b07b0c6c05de"
PORT = "3-10.4.2"
SERIAL = "S6EUNJ0R500123XYZ012"
GPUS = "nvidia.com/GH100_H100_SXM5_80GB_HBM3"
VGPUS = "nvidia.com/NVIDIA_RTX6000-Ada-48Q"
DRIVES = "storage.example.com/samsung-pm9a3-7680"
DONGLES = "home.example.com/zigbee-coordinator"
REASON = "the fan is failing, and the vendor's case number is 2027-000123456"
RESOURCES = (
    resource(GPUS, {"address": GPU}),
    resource(VGPUS, {"mdevType": "nvidia-1"}),
    resource(DRIVES, {"class": "0108"}),
    resource(DONGLES, {"usbId": usb.DONGLE}),
)
DEVICES = GPU, DRIVE, MDEV, PORT


def fill(rig):
    """Gives a running node one device of each kind, an owner, quarantines and an absent drive."""
    host = rig.host
    host.write("usr/share/misc/pci.ids", "10de  NVIDIA\n\t2236  " + "A very long model " * 4)
    host.add(GPU, group=114, numa=1, driver="vfio-pci")
    switches = [f"0{bus}:00.0" for bus in range(1, 7)]
    host.add(PARENT, "10de:26b1", group=7, numa=0, driver="nvidia", under=switches)
    host.add_mdev(MDEV, PARENT, "nvidia-1", "NVIDIA RTX6000-Ada-48Q", group=209)
    for group, address in enumerate([DRIVE, ABSENT], start=20):
        serial = {"nvme/nvme0/serial": SERIAL[:-1] + str(group % 10)}
        host.add(
            address, "144d:a80a", group=group, pci_class="010802", driver="nvme", attributes=serial
        )
    usb.plug(host, PORT, 5, serial="20240123456789abcdef0123456789ab")


def use(rig):
    until(lambda: rig.kubelet.health(GPUS))
    rig.kubelet.admit("uid", POD, {GPUS: [GPU]})
    rig.host.start_pod("uid")
    rig.plugin(GPUS).pre_start([GPU])
    assert rig.run("quarantine", MDEV, PORT, "--reason", REASON).returncode == 0
    retained = rig.run("retain", ABSENT, "--for=team-of-the-rendering-farm", "--yes")
    assert retained.returncode == 0, retained.stderr
    rig.host.remove(ABSENT)


def too_long(text):
    """The lines over 80 columns. One that is a single command stays whole, to be copied."""
    lines = (line for line in text.splitlines() if not re.fullmatch(" *`[^`]*`", line))
    return [line for line in lines if len(line) > 80]


def check(group, environment, expected):
    for line, whole in expected.items():
        result = CliRunner().invoke(group, line, env=environment)
        print(f"$ {line}\n{result.stdout}")
        assert too_long(result.stdout) == [], line
        assert [text for text in whole if text not in flat(result.stdout)] == [], line


def test_the_tables_on_a_node(rig):
    fill(rig)
    rig.configure(config(*RESOURCES))
    rig.kubelet.start()
    rig.serve()
    use(rig)
    until(lambda: POD in rig.run("history").stdout)
    expected = {
        "list": [*DEVICES, GPUS, VGPUS, REASON, SERIAL[:-1]],
        "list --all": [*DEVICES, PARENT],
        "list --tree": [*DEVICES, "group 209 quarantined"],
        "status": [*DEVICES, POD, REASON, SERIAL[:-1], "team-of-the-rendering-farm"],
        "history": [GPU, MDEV, PORT, POD, REASON],
        "doctor": [MDEV],
    }
    check(cli.commands, rig.environment, expected)
    wide = rig.run("list", "-o", "wide").stdout
    assert "A very long model " * 3 in wide and "..." not in wide


def test_the_tables_of_a_cluster(fleet):
    rig = fleet.node(NODE, 0, RESOURCES)
    rig.kill()
    fill(rig)
    fleet.serve(rig, "--rescan-interval=0.5")
    use(rig)
    until(lambda: "absent" in fleet.kubectl("list").stdout)
    until(lambda: all(text in fleet.kubectl("history").stdout for text in (POD, PORT)))
    expected = {
        "list": [NODE, *DEVICES, GPUS, VGPUS, POD, REASON, SERIAL[:-1]],
        "list --by resource": [GPUS, VGPUS, DONGLES],
        "list --by node": [NODE],
        "list --by namespace": ["default"],
        "history": [NODE, GPU, MDEV, PORT, POD, REASON],
        "doctor": [NODE],
    }
    check(kubectl.commands, {"KUBECONFIG": fleet.plane.kubeconfig}, expected)
    wide = fleet.kubectl("list", "-o", "wide").stdout.splitlines()
    assert any(all(text in line for text in (NODE, GPU, GPUS, POD)) for line in wide)


@pytest.mark.parametrize(
    ("until", "lasted"),
    [
        ("01T00:00:07", "7s"),
        ("01T00:05:07", "5m7s"),
        ("01T03:05:07", "3h5m"),
        ("13T03:05:07", "12d3h"),
    ],
)
def test_history_says_how_long_in_place_of_until(capsys, until, lasted):
    times = {"since": "2027-01-01T00:00:00Z", "until": f"2027-01-{until}Z"}
    what = {"device": GPU, "event": "owner", "pod": "a/b", "detail": "", "receipt": None}
    history.print_entries([times | what], history.Filter(), "table")
    assert capsys.readouterr().out.split()[-4:] == [lasted, GPU, "owner", "a/b"]


def test_a_table_gives_way_by_headings_then_by_lines_under_a_row(capsys):
    headers = "NODE", "DEVICE", "SERIAL", "STATE", "BY"
    rows = [
        (NODE, MDEV, None, "owned", f"pod default/{POD}"),
        ("two", GPU, "x" * 40, "free", None),
        (NODE, PORT, None, "held", "PID 7"),
    ]
    output.table(headers, rows, headings=["NODE"])
    assert capsys.readouterr().out.splitlines() == [
        "  DEVICE                                STATE  BY",
        NODE,
        f"  {MDEV}  owned",
        f"    by: pod default/{POD}",
        "  3-10.4.2                              held   PID 7",
        "two",
        "  0000:c1:00.0                          free   -",
        f"    serial: {'x' * 40}",
    ]


@pytest.mark.parametrize(
    ("group", "program"), [(cli.commands, "vfio-device-plugin"), (kubectl.commands, "kubectl vfio")]
)
def test_help_fits_and_cuts_no_summary(group, program):
    def help_of(*name):
        return CliRunner().invoke(group, [*name, "--help"], prog_name=program, terminal_width=78)

    context, overview = click.Context(group), help_of().stdout
    long_lines = too_long(overview)
    for name in group.list_commands(context):
        first_sentence = flat(group.get_command(context, name).help).partition(". ")[0]
        assert f"{name} {first_sentence}" in flat(overview)
        long_lines += too_long(help_of(name).stdout)
    assert long_lines == []


def test_a_last_column_that_fits_in_no_row_has_no_header(capsys):
    output.table(["DEVICE", "RESOURCE", "OWNER"], [[GPU, GPUS, POD], [PARENT, GPUS, None]])
    assert [line.split() for line in capsys.readouterr().out.splitlines()] == [
        ["DEVICE", "RESOURCE"],
        [GPU, GPUS],
        ["owner:", POD],
        [PARENT, GPUS],
    ]
