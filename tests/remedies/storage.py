"""What the rows about drives and their data share."""

import json
import re
import shlex

import grpc

from tests import usb
from tests.nvme import plug
from tests.remedies.table import command, doctor
from tests.support import start
from tests.tenants import DRIVES, A, Tenants, declare

HBA = "1000:0097"
PORT = "1-2"


def nvme(rig, drives, serial="S1", selector=None, *, driver="vfio-pci", **settings):
    """Plugs in and declares an NVMe drive, which has a secret on it. Returns the drive."""
    plug(rig.host, A, drive := drives(serial), group=1, port="00:01.0", driver=driver)
    declare(rig, selector, **settings)
    return drive


def hba(rig, selector=None, **settings):
    """Plugs in and declares a SAS controller."""
    rig.host.add(A, HBA, group=1, pci_class="010700", under=["00:01.0"])
    declare(rig, selector or {"id": HBA}, **settings)


def usb_disk(rig, selector=None, **settings):
    """Plugs in and declares a USB disk that has no serial."""
    usb.plug(rig.host, PORT, 5, usb.STICK, kind=8)
    declare(rig, selector or {"usbId": usb.STICK}, **settings)


def served(rig, device=A):
    """Starts `serve`, and returns the tenants who take turns with that device."""
    start(rig, DRIVES, "--rescan-interval=0.5")
    return Tenants(rig, device=device)


def succeeds(rig, *arguments):
    result = command(rig, *arguments)
    assert result.exit_code == 0, (arguments, result.output, result.exception)


def run_quoted(rig, remedy, having, namespace="team-a"):
    """Runs the one command of the remedy that has these words, for that NAMESPACE."""
    quoted = re.findall(r"`vfio-device-plugin ([^`]*)`", remedy)
    (chosen,) = [each for each in quoted if having in each]
    succeeds(rig, *shlex.split(chosen.replace("NAMESPACE", namespace)))


def read_serial(rig, address=A):
    """Runs `selftest`, which on a simulated drive gets as far as the serial and no further."""
    command(rig, "selftest", address)


def reasons(rig):
    """A `look` that reads why `list` says that devices are withheld."""

    def look():
        devices = json.loads(command(rig, "list", "-o", "json").stdout)["devices"]
        return "\n".join(each["reason"] or "" for each in devices)

    return look


def gate(rig, device=A):
    """A `look` at what the admitted pod is told, and at what `doctor` then tells the operator."""

    def look():
        try:
            rig.plugin(DRIVES).pre_start([device], 2)
        except grpc.RpcError as error:
            return f"{error.details()}\n{doctor(rig)()}"
        return "the pod has started"

    return look
