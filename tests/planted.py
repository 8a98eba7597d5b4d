"""Faults that `scripts/mutate` plants one at a time, each with the test that has to notice it.

They are in code that mutmut cannot reach, because its tests run the plugin as a process of its own.
Some show that the search of retention, and the random histories of cards, can fail.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from tests.support import TOP


class Fault(NamedTuple):
    name: str
    file: str
    right: str
    wrong: str
    test: str
    """A module under tests/, and after a space, an expression for pytest's -k."""


SEARCH = "decisions/retention/test_worlds.py"
CARD_HISTORIES = "test_stateful.py granted_card"
FAULTS = [
    Fault(
        "the eraser's result applies to every record",
        "core/retention/erasing.py",
        "node.with_records([record.with_part(None, change(retention))])",
        "node.with_records(r.with_part(None, change(retention)) for r in node.records)",
        "test_erase_consent.py and_no_other",
    ),
    Fault(
        "the eraser does not note that it has begun",
        "provision/erase/attempt.py",
        "            self._mark_begun(text)",
        "            pass",
        "test_erase_consent.py half_erased",
    ),
    Fault(
        "a failed erase is not stored",
        "provision/erase/attempt.py",
        "self._update(failed)",
        "pass",
        "test_erase.py a_failure_leaves",
    ),
    Fault(
        "the eraser does not compare the serial",
        "provision/erase/attempt.py",
        "if drive.about.sn != self._device.serial:",
        "if False:",
        "test_erase.py another_drive",
    ),
    Fault(
        "marks that are left are ignored",
        "provision/erase/wipe.py",
        "if left := sum(marks.survives(drive, mark) for mark in written):",
        "if left := 0:",
        "test_erase.py a_failure_leaves",
    ),
    Fault(
        "a detached namespace is passed over",
        "provision/vfio/namespaces.py",
        "found.update(_listed(drive, nvmespec.CNS_ALLOCATED_NAMESPACES))",
        "pass",
        "test_erase.py strongest",
    ),
    Fault(
        "the memory buffer is passed over",
        "provision/erase/wipe.py",
        "    _clear_memory_buffer(drive)\n",
        "",
        "test_erase.py strongest",
    ),
    Fault(
        "a failed sanitize passes",
        "provision/erase/wipe.py",
        "if _await_sanitize(drive, technique, tell, patience) not in _DONE:",
        "if not _await_sanitize(drive, technique, tell, patience):",
        "test_erase.py a_failure_leaves",
    ),
    Fault(
        "shared storage is erased",
        "provision/vfio/inspection.py",
        "return any(namespaces.other_controllers(drive, nsid) for nsid in allocated)",
        "return False",
        "test_erase.py a_failure_leaves",
    ),
    Fault(
        "a zoned namespace stays hidden",
        "provision/vfio/nvme.py",
        "configuration |= nvmespec.CC_CSS_ALL",
        "pass",
        "test_real_drives.py no_success",
    ),
    Fault(
        "a namespace in an extended format stays hidden",
        "provision/vfio/nvmespec.py",
        "lbafee = about.has_extended_formats",
        "lbafee = False",
        "test_real_drives.py erased_whole",
    ),
    Fault(
        "an NVMe 1.0 drive is asked for its list of namespaces",
        "provision/vfio/namespaces.py",
        "if drive.register(nvmespec.VS) < nvmespec.VS_1_1:",
        "if False:",
        "test_real_drives.py erased_whole",
    ),
    Fault(
        "a namespace that turns up during the erase is ignored",
        "provision/erase/wipe.py",
        "if missed := set(namespaces.allocated(drive)) - set(nsids):",
        "if missed := None:",
        "test_real_drives.py no_success",
    ),
    Fault(
        "an order for many drives reaches those under reuse",
        "fleet/bulk.py",
        'return described.get("reclaimPolicy") in (Policy.RETAIN, Policy.ERASE)',
        "return True",
        "test_fleet_bulk.py narrow_each_other",
    ),
    Fault(
        "a fatal status of the controller is ignored",
        "provision/vfio/nvme.py",
        "if self.register(nvmespec.CSTS) & nvmespec.CSTS_CFS:",
        "if False:",
        "test_erase.py a_failure_leaves",
    ),
    Fault(
        "free outlasts reuse",
        "core/retention/assessment.py",
        "    node = evidence.with_policies(node, situation.host, situation.config, now)\n",
        "",
        "test_retention_matching.py under_reuse",
    ),
    Fault(
        "a claim's end ends a loan that something else reserves",
        "node/handoff/claims.py",
        "if not (claim.devices and claim.non_pods):",
        "if True:",
        "test_erase_consent.py dra",
    ),
    Fault(
        "a stale look is stored",
        "look/retention.py",
        "        _check_comings_and_goings(settings, stored.ours, node)\n",
        "",
        "test_retention_matching.py out_of_date",
    ),
    Fault(
        "a request's version is ignored",
        "cluster/applying.py",
        'frozenset(request.version.split(","))',
        "None",
        "test_fleet_retention.py late",
    ),
    Fault(
        "a late request to clear lifts a newer hold",
        "cluster/applying.py",
        "if request.version not in (None, holds_version(holds)):",
        "if False:",
        "test_fleet_requests.py clock",
    ),
    Fault(
        "a late request hits the device that now has the address",
        "cluster/applying.py",
        "if request.path and address in host.devices:",
        "if False:",
        "test_fleet_requests.py has_taken_its_address",
    ),
    Fault(
        "applied requests are replayed",
        "cluster/requests.py",
        "elif key in remembered:",
        "elif False:",
        "test_fleet_requests.py not_applied_again",
    ),
    Fault(
        "refused requests are replayed",
        "cluster/requests.py",
        "elif key + _REFUSED in remembered:",
        "elif False:",
        "test_fleet_retention.py never_comes_back",
    ),
    Fault(
        "a departure takes a drive with a stranger's data",
        "fleet/bulk.py",
        'if namespace and described["dataOf"] != namespace:',
        "if False:",
        "test_fleet_retention.py a_stranger_has_used",
    ),
    Fault(
        "a USB stick inherits the last one's serial",
        "host/devices/usb.py",
        " and cached.inode == inode",
        "",
        "test_retention_matching.py inherit",
    ),
    Fault(
        "a guess carries consent",
        "core/retention/states.py",
        "    elif state in (ERASING, FAILED):",
        "    elif state is FAILED:",
        f"{SEARCH} promises",
    ),
    Fault(
        "a shared serial finds a record",
        "core/retention/records.py",
        " and record.identity.serial not in self.shared_serials",
        "",
        f"{SEARCH} promises",
    ),
    Fault(
        "a free drive stays free when it leaves",
        "core/retention/states.py",
        "        Trigger.POD_BORROWED: LENT,\n        Trigger.LEFT: UNKNOWN,\n",
        "        Trigger.POD_BORROWED: LENT,\n",
        f"{SEARCH} promises",
    ),
    Fault(
        "a pod with an empty cgroup has ended, whatever kubelet says",
        "core/retention/loans.py",
        "is not Presence.MISSING):\n        return False\n",
        "is not Presence.MISSING):\n        return seen.cgroups[pod].presence is Presence.EMPTY\n",
        f"{SEARCH} promises",
    ),
    Fault(
        "0.3.0 is not told of a guess that waits for its serial",
        "core/retention/export.py",
        "        return standing.needs_serial\n",
        "        return None\n",
        f"{SEARCH} 0_3_0",
    ),
    Fault(
        "a card is changed under a pod that has been granted it",
        "core/state/hostfacts.py",
        "        if reason := usage.holders.of(device.id, host).reason:\n"
        "            yield reason\n        elif granted:",
        "        if False:\n            pass\n        elif False:",
        CARD_HISTORIES,
    ),
    Fault(
        "a card goes to and fro between its last two uses for ever",
        "core/assignments/progress.py",
        "        case Stage.CHANGING if found.is_reached:\n",
        "        case Stage.CHANGING if found.is_reached and _can_be_deferred(record):\n"
        "            back = replace(record, choice=record.earlier, earlier=record.choice)\n"
        "            return _with_new_goal(back, Stage.CHANGING)\n"
        "        case Stage.CHANGING if found.is_reached:\n",
        CARD_HISTORIES,
    ),
    Fault(
        "a card that has come back from a failed change sets out again",
        "core/assignments/progress.py",
        "choice = record.choice if record.trial else record.earlier\n",
        "choice = record.choice\n",
        "assign/test_changes.py goes_back",
    ),
]


def is_noticed(fault):
    with tempfile.TemporaryDirectory() as directory:
        copy = Path(directory)
        for name in "deviceplugin", "deploy", "tests":
            shutil.copytree(TOP / name, copy / name)
        for name in ".git", "setup.cfg":
            (copy / name).symlink_to(TOP / name)
        source = copy / "deviceplugin" / fault.file
        source.write_text(source.read_text().replace(fault.right, fault.wrong))
        module, _, expression = fault.test.partition(" ")
        command = [sys.executable, "-m", "pytest", "-x", f"tests/{module}", "-k", expression]
        result = subprocess.run(command, cwd=copy, capture_output=True, text=True)
        return "1 failed" in result.stdout  # and not an error, as from a fault that cannot run


if __name__ == "__main__":
    survivors = [fault.name for fault in FAULTS if not is_noticed(fault)]
    print(*(f"not noticed: {name}" for name in survivors), sep="\n")
    print(f"{len(FAULTS) - len(survivors)} of {len(FAULTS)} planted faults were noticed")
    sys.exit(bool(survivors))
