"""The remedies for a PCI device that is not yet ready for a VM."""

from tests.remedies.table import Trouble, commands_in_remedy, doctor, row
from tests.support import config, resource


@row(
    "core.devices.devicereasons.not_bound",
    problem="0000:01:00.0 is on driver nouveau",
    remedy="run `vfio-device-plugin bind 0000:01:00.0`",
)
def card_on_its_host_driver(rig, stepped):
    rig.host.add("0000:01:00.0", group=1, driver="nouveau")
    rig.configure(config(resource("a.io/gpu", {"id": "10de:2236"})))
    return Trouble(look=doctor(rig), follow=commands_in_remedy(rig))
