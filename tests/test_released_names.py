"""The Python names that release 0.1.0 offered, used as it used them."""

import importlib
import re

import pytest

from deviceplugin.core import faults
from deviceplugin.core.devices import Device, Inventory
from deviceplugin.core.resources import Config
from deviceplugin.core.usage import FaultKind, Usage
from deviceplugin.node import oneshot
from tests.support import TOP

OFFERED = {
    "cli": "commands",
    "config.drafts": "Draft",
    "config.errors": "ConfigError",
    "config.foreign": "kubevirt sriov",
    "config.imports": "from_kubevirt from_sriov nvidia_name",
    "config.scalars": "SELECTOR_VALUES",
    "config.schema": "load parse PREPARE_KEYS RESOURCE_KEYS",
    "core.devices": "Device Group Inventory MdevType",
    "core.faults": "Observation revise",
    "core.kubevirt": "patch",
    "core.names": "ADDRESS parse_address parse_resource_name",
    "core.placement": "Tree Wish",
    "core.pools": "Offer Pool",
    "core.reasons": "Refused",
    "core.resources": "Config Guard Resource",
    "core.usage": "FaultKind Usage",
    "host.archive": "SnapshotError unpack",
    "host.cgroups": "pod_in",
    "host.inventory": "read",
    "host.kubelet": "CheckpointError read_checkpoint",
    "host.paths": "Paths",
    "host.pciids": "read",
    "host.processes": "scan",
    "host.state": "Bindings Ledger Quarantine load save",
    "node.oneshot": "picture",
}


@pytest.mark.parametrize("module", OFFERED)
def test_each_imports_and_is_in_the_manual(module):
    found, names = importlib.import_module(f"deviceplugin.{module}"), OFFERED[module].split()
    assert [name for name in names if not hasattr(found, name)] == []
    (row,) = re.findall(rf"^\| `{module}` .*", (TOP / "docs/python.md").read_text(), re.MULTILINE)
    assert set(names) <= set(re.findall(r"\w+", row))


def test_an_old_path_leads_to_the_same_module():
    from deviceplugin.core import kubevirt as old
    from deviceplugin.report import kubevirt as new

    assert old is new and new.__spec__.name == "deviceplugin.report.kubevirt"


def test_old_calls_give_the_old_fields():
    device = Device("0000:01:00.0", vfio=True, responds=False)
    host = Inventory({device.id: device}, {})
    picture = oneshot.picture(host, Config(), Usage())
    standing = picture.standing(device)
    assert (picture.inventory, picture.pools, picture.withheld) == (host, {}, {})
    assert (standing.device, standing.owner, standing.reason.cause) == (device, None, "no-iommu")
    found = faults.revise({}, faults.Observation(None, host, {}, {}, "boot", 1.0))
    assert found[device.id].kind is FaultKind.OFF_THE_BUS
