"""The hosts and the steps that the rows about PCI devices share."""

import json
import re

import yaml

from deviceplugin.sim.rig import until
from tests.remedies.table import Trouble, command, commands_in_remedy, output_of
from tests.support import config, resource

GPU, AUDIO, OTHER, CARD = "0000:01:00.0", "0000:01:00.1", "0000:02:00.0", "0000:03:00.0"
VMD, VMD_PORT, VMD_DRIVE = "0000:00:0e.0", "10000:e0:06.0", "10000:e1:00.0"
MDEV = "f715f63c-0d00-4007-9c5a-b07b0c6c05de"
SRIOV = {"sriov_totalvfs": 4, "sriov_drivers_autoprobe": 1}
DISK = {"nvme/nvme0/nvme0n1/dev": "259:0", "nvme/nvme0/nvme0n1/size": 1}
MOUNTED = "30 1 259:0 / /data rw - ext4 /dev/nvme0n1 rw"


def gpus(**settings):
    return resource("a.io/gpu", {"id": "10de:2236"}, **settings)


def vfs(count, pf=CARD):
    return resource("a.io/vf", {"parent": pf}, prepare={"vfs": {pf: count}})


def made_on_card(selector, count="max", name="a.io/vgpu", card=CARD, **prepare):
    create = {"cards": [{"address": card}], "perCard": count}
    return resource(name, selector, prepare={"create": create, **prepare})


def declare(rig, *resources):
    rig.configure(config(*resources))


def add_drive(host, address, *, group, driver="nvme", **more):
    return host.add(address, "144d:a808", group=group, driver=driver, pci_class="010802", **more)


def add_vmd(host, *, drive_on="nvme", attributes=None):
    """A VMD controller with one drive. All that is behind it is in its IOMMU group."""
    host.add(VMD, "8086:467f", group=9, driver="vmd", pci_class="010400")
    host.add(VMD_PORT, "8086:464d", group=9, driver="pcieport", pci_class="060400", under=[VMD])
    add_drive(
        host, VMD_DRIVE, group=9, driver=drive_on, under=[VMD, VMD_PORT], attributes=attributes
    )


def add_l40s(host, driver="nvidia"):
    host.add(CARD, "10de:26b9", group=3, driver=driver, attributes=SRIOV)


def install_sriov_manage(host, first_line=""):
    """NVIDIA's script, which here only writes the count of VFs."""
    script = host.root / "usr/lib/nvidia/sriov-manage"
    numvfs = f"{host.root}/sys/bus/pci/devices/$2/sriov_numvfs"
    count = 'if [ "$1" = -e ]; then echo 4; else echo 0; fi'
    host.write(script, f"#!/bin/sh\n{first_line}\n{count} | dd of={numvfs}")
    script.chmod(0o755)
    return script


def replug(host, address, *arguments, **keywords):
    """Makes the device anew, as a reboot with other settings or another slot does."""
    host.remove(address)
    host.add(address, *arguments, **keywords)


def pasted(remedy, key):
    """The piece of YAML in the remedy that begins with this key, as a parser reads it."""
    return yaml.safe_load(re.search(rf"`({{?{key}:[^`]*)`", remedy)[1])


def succeed(rig, *arguments):
    result = command(rig, *arguments)
    assert result.exit_code == 0, (result.output, result.exception)
    return result


def listed(rig):
    """The JSON of `list --all`, by device."""
    devices = json.loads(succeed(rig, "list", "--all", "-o", "json").stdout)["devices"]
    return {device["id"]: device for device in devices}


def offered(rig):
    """The devices that a pod could get."""
    return [i for i, device in listed(rig).items() if device["resource"] and device["healthy"]]


def mended_by(rig, look, step, *, offers, prepares=False):
    """A trouble that `step(remedy)` ends, after which pods can get `offers` devices.

    `prepares` runs `prepare` after the step, as the chart does after an edit or a reboot.
    """

    def follow(remedy):
        step(remedy)
        if prepares:
            succeed(rig, "prepare")
        until(lambda: len(offered(rig)) == offers, pause=0.1)

    return Trouble(look, follow)


def mended_by_command(rig, look, *, offers, prepares=False):
    return mended_by(rig, look, commands_in_remedy(rig), offers=offers, prepares=prepares)


def refusal_of_prepare(rig, step, *, offers):
    """A refusal of `prepare`, after whose remedy `prepare` makes the host as declared."""
    return mended_by(rig, output_of(rig, "prepare"), step, offers=offers, prepares=True)


def wrong_command(rig, arguments, step, *, offers):
    """A command that was the wrong thing to do. The user does `step` instead, and runs `list`."""
    looks = [output_of(rig, *arguments)]

    def follow(remedy):
        step(remedy)
        looks.append(output_of(rig, "list"))

    return mended_by(rig, lambda: looks[-1](), follow, offers=offers)
