"""On generated hosts, each command that `doctor` prints works, and takes nothing the host needs."""

import json
import os
import random
import re
import shlex

import pytest
from click.testing import CliRunner

from deviceplugin.cli import commands
from tests.kernel import SteppedKernel
from tests.sim.rig import Rig
from tests.support import config, resource

DISK = {"nvme/nvme0/nvme0n1/dev": "259:0", "nvme/nvme0/nvme0n1/size": 1}
KINDS = {  # class, driver, attributes, whether the host needs it
    "gpu": ("030200", "nouveau", {}, False),
    "bound gpu": ("030200", "vfio-pci", {}, False),
    "bare gpu": ("030200", None, {}, False),
    "failed bind": ("030200", None, {"driver_override": "vfio-pci"}, False),
    "audio": ("040300", "snd_hda_intel", {}, False),
    "idle nic": ("020000", "ice", {"net/eth1/flags": "0x1002"}, False),
    "boot display": ("030000", "i915", {"boot_vga": 1}, True),
    "root disk": ("010802", "nvme", DISK, True),
    "uplink": ("020000", "ice", {"net/eth0/flags": "0x1003"}, True),
    "isa bridge": ("060100", "lpc_ich", {}, True),
}


def generate(rig, chance):
    """Returns the drivers of the devices that the host needs."""
    host, needed, group = rig.host, {}, 0
    for table in "1/net/route", "swaps":
        host.write(f"proc/{table}", "")
    host.write("proc/1/mountinfo", "30 1 259:0 / / rw - ext4 /dev/root rw")
    for bus in range(1, chance.randint(2, 5)):
        group += chance.random() < 0.7
        for function in range(chance.choice([1, 1, 2])):
            pci_class, driver, attributes, is_needed = KINDS[chance.choice(list(KINDS))]
            address = host.add(
                f"0{bus}:00.{function}",
                f"1af4:{pci_class[:4]}",
                group=group,
                driver=driver,
                pci_class=pci_class,
                attributes=attributes,
            )
            if is_needed:
                needed[address] = driver
            if chance.random() < 0.1:
                run(rig, "quarantine", address, "--reason=test")
    if classes := chance.sample(["01", "02", "03", "04"], chance.randint(0, 3)):
        rig.configure(config(resource("a.io/x", {"class": classes})))
    return needed


def run(rig, *arguments):
    return CliRunner().invoke(commands, arguments, env=rig.environment, input="y\n")


def findings(rig):
    return json.loads(run(rig, "doctor", "-o", "json").stdout)["findings"]


def changes(finding):
    """The commands that a user who wants to keep the host's console would run."""
    if "if the host can do without a console" in finding["remedy"]:
        return []
    printed = re.findall(r"`vfio-device-plugin ([^`]*)`", finding["remedy"])
    return [shlex.split(each) for each in printed if not each.startswith(("list", "init"))]


@pytest.mark.parametrize("seeds", [range(start, start + 20) for start in range(0, 80, 20)], ids=str)
def test_following_doctor(seeds, monkeypatch):
    followed = 0
    for seed in seeds:
        with Rig() as rig, monkeypatch.context() as patch:
            chance = random.Random(seed)
            needed, kernel = generate(rig, chance), SteppedKernel(rig, {})
            patch.setenv("PATH", str(kernel.path), prepend=os.pathsep)
            try:
                while actionable := [each for each in findings(rig) if changes(each)]:
                    finding = chance.choice(actionable)
                    for arguments in changes(finding):
                        result = run(rig, *arguments)
                        assert result.exit_code == 0, (seed, finding, result.exception)
                    assert finding["problem"] not in [f["problem"] for f in findings(rig)], seed
                    assert {a: rig.host.driver(a) for a in needed} == needed, (seed, finding)
                    followed += 1
            finally:
                kernel.stop()
    assert followed >= len(seeds) / 4
